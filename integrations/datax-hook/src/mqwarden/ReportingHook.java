package mqwarden;

import com.alibaba.datax.common.spi.Hook;
import com.alibaba.datax.common.util.Configuration;
import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.lang.management.ManagementFactory;
import java.lang.management.RuntimeMXBean;
import java.net.HttpURLConnection;
import java.net.Proxy;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.Map;
import java.util.Properties;
import java.util.StringJoiner;
import java.util.UUID;

/** Reports a finished DataX run to mqwarden, which formats, signs and sends the notification. */
public final class ReportingHook implements Hook {
    private static final int REPORT_TIMEOUT_MS = 9000;
    private static final int CONNECT_TIMEOUT_MS = 1500;
    private final Properties fileProperties = new Properties();

    @Override
    public String getName() {
        return "mqwarden";
    }

    /**
     * Reports the run on a daemon thread, with a timeout. An exception from a hook would fail a job whose data is
     * already written, and a blocked hook would keep the job from exiting.
     */
    @Override
    public void invoke(Configuration job, Map<String, Number> counters) {
        try {
            Thread thread = new Thread(() -> {
                try {
                    submitReport(job, counters);
                } catch (Throwable error) {
                    logError("the run was not reported: " + error);
                }
            }, "mqwarden-hook");
            thread.setDaemon(true);
            thread.start();
            thread.join(REPORT_TIMEOUT_MS);
            if (thread.isAlive()) {
                logError("reporting timed out after " + REPORT_TIMEOUT_MS + " ms; the run may not have been reported");
            }
        } catch (InterruptedException error) {
            Thread.currentThread().interrupt();
        } catch (Throwable error) {
            logError("the run was not reported: " + error);
        }
    }

    private static void logError(String message) {
        System.err.println("mqwarden hook: " + message);
    }

    private void submitReport(Configuration job, Map<String, Number> counters) throws Exception {
        Path jarDirectory = Paths.get(ReportingHook.class.getProtectionDomain().getCodeSource().getLocation().toURI()).getParent();
        Path propertiesPath = jarDirectory.resolve("mqwarden.properties");
        if (Files.exists(propertiesPath)) {
            fileProperties.load(new java.io.StringReader(new String(Files.readAllBytes(propertiesPath), StandardCharsets.UTF_8).replace("\ufeff", "")));
        }
        byte[] report = buildReport(job, counters).getBytes(StandardCharsets.UTF_8);
        String handoverVariable = System.getenv("MQWARDEN_JOB_HANDOVER");
        if (handoverVariable != null) {
            Path handoverPath = Paths.get(handoverVariable);
            if (!Files.exists(handoverPath)) {
                Files.write(Files.createFile(handoverPath, PosixFilePermissions.asFileAttribute(PosixFilePermissions.fromString("rw-------"))), report);
            }
            return;
        }
        // Prefer the binary: it can also post to a server, and it saves the reports that it cannot send.
        File siblingBinary = jarDirectory.resolve("mqwarden").toFile();
        ProcessBuilder processBuilder = new ProcessBuilder(getSetting("BINARY", siblingBinary.isFile() ? siblingBinary.getPath() : "mqwarden"), "datax-hook");
        fileProperties.stringPropertyNames().forEach(name -> processBuilder.environment().putIfAbsent(name, fileProperties.getProperty(name).trim()));
        Process process;
        try {
            process = processBuilder.redirectOutput(ProcessBuilder.Redirect.INHERIT).redirectError(ProcessBuilder.Redirect.INHERIT).start();
        } catch (IOException startError) {
            if (getSetting("SERVER", null) == null) {
                throw new IOException("put the mqwarden binary on PATH or in " + jarDirectory + ", or set MQWARDEN_SERVER", startError);
            }
            postReport(report);
            return;
        }
        try (OutputStream input = process.getOutputStream()) {
            input.write(report);
        }
        process.waitFor();
    }

    private void postReport(byte[] report) throws IOException {
        URI uri = URI.create(getSetting("SERVER", "").replaceAll("/+$", "") + "/api/v1/job-reports/datax");
        HttpURLConnection connection = (HttpURLConnection) uri.toURL().openConnection(Proxy.NO_PROXY);
        connection.setConnectTimeout(CONNECT_TIMEOUT_MS);
        connection.setReadTimeout(CONNECT_TIMEOUT_MS * 2);
        connection.setInstanceFollowRedirects(false);
        connection.setRequestProperty("Content-Type", "application/json");
        connection.setRequestProperty("Authorization", "Bearer " + getSetting("TOKEN", "").replaceAll("\\s", ""));
        connection.setDoOutput(true);
        try (OutputStream body = connection.getOutputStream()) {
            body.write(report);
        }
        if (connection.getResponseCode() != 200) {
            throw new IOException("the server returned HTTP status " + connection.getResponseCode() + "; check MQWARDEN_SERVER and MQWARDEN_TOKEN");
        }
    }

    private String getSetting(String name, String defaultValue) {
        String value = System.getenv().getOrDefault("MQWARDEN_" + name, fileProperties.getProperty("MQWARDEN_" + name, "")).trim();
        return value.isEmpty() ? defaultValue : value;
    }

    private String buildReport(Configuration job, Map<String, Number> counters) {
        StringJoiner robotJson = new StringJoiner(",", "{", "}").setEmptyValue("null");
        StringJoiner countersJson = new StringJoiner(",", "{", "}");
        for (String key : new String[] {"accessToken", "secret", "title"}) {
            String value = job.getString("job.dingTalkReporter." + key);
            if (value != null) {
                robotJson.add(quoteJson(key) + ":" + quoteJson(value));
            }
        }
        counters.forEach((name, count) -> countersJson.add(quoteJson(name) + ":" + count.longValue()));
        RuntimeMXBean runtime = ManagementFactory.getRuntimeMXBean();
        return "{\"id\":" + quoteJson(UUID.randomUUID().toString()) + ",\"name\":" + quoteJson(getSetting("JOB_NAME", null))
                + ",\"host\":" + quoteJson(runtime.getName().replaceFirst(".*@", "")) + ",\"millis\":" + runtime.getUptime()
                + ",\"robot\":" + robotJson + ",\"counters\":" + countersJson + "}";
    }

    private static String quoteJson(String text) {
        if (text == null) {
            return "null";
        }
        StringBuilder json = new StringBuilder("\"");
        for (char character : text.toCharArray()) {
            json.append(character < ' ' || character == '"' || character == '\\' ? String.format("\\u%04x", (int) character) : character);
        }
        return json.append('"').toString();
    }
}
