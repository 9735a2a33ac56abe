import com.alibaba.datax.common.spi.Hook;
import com.alibaba.datax.common.util.Configuration;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.ServiceLoader;
import java.util.regex.Pattern;

/**
 * Loads and invokes the hook as DataX does after the job `clean.json`: through a separate class loader that contains
 * only the hook's jar. Arguments: JOB_FILE TOKEN SECRET.
 */
final class Replay {
    public static void main(String[] arguments) throws Exception {
        String jobJson = Files.readString(Path.of(arguments[0])).replace("${token}", arguments[1]).replace("${secret}", arguments[2]);
        Configuration job = new Configuration() {
            @Override
            public String getString(String path) {
                var matcher = Pattern.compile('"' + path.replace("job.dingTalkReporter.", "") + "\": \"(.*?)\"").matcher(jobJson);
                return matcher.find() ? matcher.group(1) : null;
            }
        };
        Map<String, Number> counters = Map.of("readSucceedRecords", 3000L, "readSucceedBytes", 18000L, "writeReceivedRecords", 3003L,
                "writeSucceedRecords", 3003L, "waitReaderTime", 31_000_000L, "percentage", 1.0);
        URL[] jars = {Path.of("home/hook/mqwarden/mqwarden-hook.jar").toUri().toURL()};
        try (var loader = new URLClassLoader(jars, Replay.class.getClassLoader())) {
            ServiceLoader.load(Hook.class, loader).iterator().next().invoke(job, counters);
        }
    }
}
