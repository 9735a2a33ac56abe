import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Instant;
import java.util.Date;
import java.util.StringJoiner;
import java.util.TimeZone;
import org.quartz.CronExpression;

/** For each expression in a file, prints Quartz's next fire times. Arguments: FILE START COUNT. */
final class QuartzTimes {
    public static void main(String[] arguments) throws Exception {
        for (String line : Files.readAllLines(Path.of(arguments[0]))) {
            CronExpression expression = new CronExpression(line);
            expression.setTimeZone(TimeZone.getTimeZone("Asia/Shanghai"));
            StringJoiner times = new StringJoiner(" ");
            Date time = Date.from(Instant.parse(arguments[1]));
            for (int index = 0; index < Integer.parseInt(arguments[2]) && (time = expression.getNextValidTimeAfter(time)) != null; index++) {
                times.add(time.toInstant().toString());
            }
            System.out.println(times);
        }
    }
}
