import com.google.gson.Gson;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.sql.DriverManager;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Arrays;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.locks.LockSupport;

/**
 * Runs a broker's official client: reads one JSON command per line of stdin and writes one JSON response per line of
 * stdout. If the system property `lab.consume` is set, runs only the consumer that it describes, until the process is
 * terminated.
 */
abstract class Driver {
    /** The message body that blocks a consumer until the `release` command. */
    static final String HANG = "hang";
    /** The message body that blocks only the first consumer that receives it. Requires the argument `folder`. */
    static final String HANG_ONCE = "once";
    /** The message body that halts the first three consumers that receive it. Requires the argument `folder`. */
    static final String CRASH = "crash";

    /** One command's arguments. */
    record Args(JsonObject json) {
        boolean has(String name) {
            return json.has(name) && !json.get(name).isJsonNull();
        }

        String text(String name) {
            return json.get(name).getAsString();
        }

        String text(String name, String defaultValue) {
            return has(name) ? text(name) : defaultValue;
        }

        int getInt(String name, int defaultValue) {
            return has(name) ? json.get(name).getAsInt() : defaultValue;
        }

        long wide(String name) {
            return json.get(name).getAsLong();
        }

        boolean getBoolean(String name) {
            return has(name) && json.get(name).getAsBoolean();
        }

        /** Returns the array argument `name`, or its scalar value as a one-element list. */
        List<JsonElement> getList(String name) {
            return json.get(name).isJsonArray() ? json.getAsJsonArray(name).asList() : List.of(json.get(name));
        }

        List<String> getStrings(String name) {
            return getList(name).stream().map(JsonElement::getAsString).toList();
        }

        Map<String, JsonElement> map(String name) {
            return has(name) ? json.getAsJsonObject(name).asMap() : Map.of();
        }

        /** Returns the argument `body`, with each `#` replaced by `index`, padded to `size` bytes. */
        byte[] buildBody(int index) {
            String text = text("body", "secret-body").replace("#", "" + index);
            return (text + " ".repeat(Math.max(0, getInt("size", 0) - text.length()))).getBytes(StandardCharsets.UTF_8);
        }
    }

    /** The broker-independent message handler of one consumer. */
    static final class Work {
        final CountDownLatch releaseLatch = new CountDownLatch(1);
        private final Args args;
        /** The workers of the argument `pool`, or null. */
        private final ExecutorService pool;
        private volatile boolean hasHungOnce;
        private volatile long lastCompletionNanos = System.nanoTime();

        Work(Args args) {
            this.args = args;
            pool = args.has("pool") ? Executors.newFixedThreadPool(args.getInt("pool", 1)) : null;
        }

        /** Appends `line` to `fileName` in the directory `folder`. Returns false if `CREATE_NEW` finds the file. */
        private boolean appendLine(String fileName, String line, StandardOpenOption mode) {
            try {
                Files.writeString(Path.of(args.text("folder"), fileName), line + "\n", mode, StandardOpenOption.APPEND);
                return true;
            } catch (FileAlreadyExistsException _) {
                return false;
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }

        private boolean tryCreateMarker(String fileName) {
            return appendLine(fileName, args.text("id", ""), StandardOpenOption.CREATE_NEW);
        }

        /**
         * Runs an idle watchdog, the conventional hang detector, on a thread separate from the consumer's. Instead of
         * exiting after `quiet_ms` without a completed message, it appends the consumer's `id` to the file `quiet`.
         */
        void runIdleWatchdog() {
            while (true) {
                LockSupport.parkNanos(100_000_000);
                if (System.nanoTime() - lastCompletionNanos > args.wide("quiet_ms") * 1_000_000) {
                    appendLine("quiet", args.text("id", ""), StandardOpenOption.CREATE);
                    lastCompletionNanos = System.nanoTime();
                }
            }
        }

        boolean shouldHang(byte[] body) {
            String text = new String(body, StandardCharsets.UTF_8);
            if (HANG_ONCE.equals(text) && (hasHungOnce || tryCreateMarker("hung"))) {
                hasHungOnce = true;
                return true;
            }
            return releaseLatch.getCount() > 0 && (args.getBoolean("hangs") || HANG.equals(text));
        }

        /** Returns whether the message succeeded. With `pool`, it succeeds as soon as it is queued for a worker. */
        boolean handleMessage(byte[] body) {
            if (pool == null) {
                return processMessage(body);
            }
            pool.execute(() -> processMessage(body));
            return true;
        }

        /** Blocks while the file `outage_file` exists, as a handler does while its database is down. */
        private boolean processMessage(byte[] body) {
            try {
                while (args.has("outage_file") && Files.exists(Path.of(args.text("outage_file")))) {
                    Thread.sleep(100);
                }
                if (shouldHang(body)) {
                    releaseLatch.await();
                }
                Thread.sleep(args.getInt("delay_ms", 0));
            } catch (InterruptedException _) {
                return false;
            }
            String text = new String(body, StandardCharsets.UTF_8);
            if (CRASH.equals(text) && (tryCreateMarker("crash-1") || tryCreateMarker("crash-2") || tryCreateMarker("crash-3"))) {
                Runtime.getRuntime().halt(1);
            }
            if (args.has("folder")) {
                appendLine("done", text, StandardOpenOption.CREATE);
            }
            lastCompletionNanos = System.nanoTime();
            return !args.getBoolean("fails") || releaseLatch.getCount() == 0;
        }
    }

    /** A broker-independent message, as passed to a producer or received by a consumer. */
    record LabMessage(String topic, String key, String tag, Map<String, String> properties, byte[] body) {
        /**
         * Returns the first word of the body, the message id, the sequence number and the current time in microseconds.
         */
        String formatSummary() {
            String firstWord = new String(body, 0, Math.min(body.length, 60), StandardCharsets.UTF_8).split(" ")[0];
            long nowMicros = ChronoUnit.MICROS.between(Instant.EPOCH, Instant.now());
            return firstWord + " " + properties.get("mqwarden-id") + " " + properties.get("mqwarden-sequence") + " " + nowMicros;
        }

        Object toResponse(Args args, Object partition) {
            if (args.getBoolean("brief")) {
                return formatSummary();
            }
            Map<String, Object> fields = new HashMap<>(Map.of("properties", properties, "place", partition, "size", body.length));
            fields.put("key", key);
            fields.put("tag", tag);
            fields.put("body", new String(body, 0, Math.min(body.length, 200), StandardCharsets.UTF_8));
            fields.put("hex", HexFormat.of().formatHex(body, 0, Math.min(body.length, 300)));
            return fields;
        }
    }

    /** A producer configured for maximum throughput that still checks the broker's acknowledgement of each message. */
    interface Sink {
        void send(LabMessage labMessage) throws Exception;

        /** Blocks until the broker has acknowledged every message sent so far. */
        void flush() throws Exception;
    }

    Sink createSink(Args args) throws Exception {
        throw new UnsupportedOperationException();
    }

    /** Returns all messages of `topic`, waiting up to 60 seconds until there are at least `count`. */
    List<Object> readMessages(Args args) throws Exception {
        throw new UnsupportedOperationException();
    }

    /** Returns the number of messages that have been produced to `topic`. */
    long countMessages(String topic) throws Exception {
        throw new UnsupportedOperationException();
    }

    private void waitForMessageCount(Args args) throws Exception {
        for (long deadline = System.nanoTime() + 300_000_000_000L; countMessages(args.text("topic")) < args.wide("count"); Thread.sleep(25)) {
            if (System.nanoTime() > deadline) {
                throw new IllegalStateException("topic " + args.text("topic") + " has fewer than " + args.wide("count") + " messages after 300 s");
            }
        }
    }

    /**
     * Sends `messages`, and `count` generated messages that start at index `from` and use `keys` distinct keys. Returns
     * the elapsed seconds.
     */
    private double publishMessages(Args args) throws Exception {
        Sink sink = createSink(args);
        long startNanos = System.nanoTime();
        for (JsonElement element : args.has("messages") ? args.getList("messages") : List.<JsonElement>of()) {
            Args message = new Args(element.getAsJsonObject());
            Map<String, String> properties = new HashMap<>();
            message.map("properties").forEach((name, value) -> properties.put(name, value.getAsString()));
            sink.send(new LabMessage(args.text("topic"), message.text("key", null), message.text("tag", null), properties, message.buildBody(0)));
        }
        int keyCount = args.getInt("keys", 1);
        int firstIndex = args.getInt("from", 0);
        for (int index = firstIndex; index < firstIndex + args.getInt("count", 0); index++) {
            byte[] label = ("k" + index % keyCount + "-" + index / keyCount + " ").getBytes(StandardCharsets.UTF_8);
            byte[] body = Arrays.copyOf(label, Math.max(label.length, args.getInt("size", 0)));
            Map<String, String> properties = Map.of("origin", index % 3 == 0 ? "mainland" : "island");
            sink.send(new LabMessage(args.text("topic"), "k" + index % keyCount, null, properties, body));
            if (index % 2000 == 1999) {
                sink.flush();
            }
        }
        sink.flush();
        return (System.nanoTime() - startNanos) / 1e9;
    }

    /** Runs the baseline outbox relay, which confirms and deletes one row at a time. Returns the elapsed seconds. */
    private double relayOneByOne(Args args) throws Exception {
        Sink sink = createSink(args);
        long startNanos = System.nanoTime();
        try (var connection = DriverManager.getConnection(args.text("jdbc"));
                var selectPage = connection.prepareStatement("SELECT id, topic, message_key, tag, payload FROM mqwarden_outbox ORDER BY id LIMIT 500");
                var delete = connection.prepareStatement("DELETE FROM mqwarden_outbox WHERE id = ?")) {
            for (boolean hasMoreRows = true; hasMoreRows; ) {
                hasMoreRows = false;
                for (var rows = selectPage.executeQuery(); rows.next(); hasMoreRows = true) {
                    sink.send(new LabMessage(rows.getString(2), rows.getString(3), rows.getString(4), Map.of(), rows.getBytes(5)));
                    sink.flush();
                    delete.setLong(1, rows.getLong(1));
                    delete.executeUpdate();
                }
            }
        }
        return (System.nanoTime() - startNanos) / 1e9;
    }

    private final Map<String, Work> handlers = new ConcurrentHashMap<>();
    private final Map<String, AutoCloseable> consumers = new ConcurrentHashMap<>();

    abstract Object run(String operation, Args args) throws Exception;

    /** Starts a consumer, and returns a handle whose `close` stops it. */
    AutoCloseable consume(Args args, Work work) throws Exception {
        throw new UnsupportedOperationException();
    }

    static Thread background(Runnable task) {
        Thread thread = new Thread(task);
        thread.setDaemon(true);
        thread.start();
        return thread;
    }

    private Object dispatchCommand(Args args) throws Exception {
        String id = args.text("id", "");
        switch (args.text("op")) {
            case "consume" -> {
                handlers.put(id, new Work(args));
                consumers.put(id, consume(args, handlers.get(id)));
            }
            case "publish" -> {
                return publishMessages(args);
            }
            case "read" -> {
                return readMessages(args);
            }
            case "relay_one_by_one" -> {
                return relayOneByOne(args);
            }
            case "filled" -> waitForMessageCount(args);
            case "release" -> handlers.get(id).releaseLatch.countDown();
            case "close" -> consumers.remove(id).close();
            default -> {
                return run(args.text("op"), args);
            }
        }
        return true;
    }

    private void runStandaloneConsumer(Args args) throws Exception {
        Work work = new Work(args);
        AutoCloseable consumer = consume(args, work);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                Thread.sleep(args.getBoolean("ignores_term") ? Long.MAX_VALUE : 0);
                consumer.close();
            } catch (Exception error) {
                error.printStackTrace();
            }
        }));
        if (args.has("quiet_ms")) {
            work.runIdleWatchdog();
        }
        Thread.sleep(Long.MAX_VALUE);
    }

    final void serve() throws Exception {
        if (System.getProperty("lab.consume") != null) {
            runStandaloneConsumer(new Args(JsonParser.parseString(System.getProperty("lab.consume")).getAsJsonObject()));
        }
        PrintStream responses = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line; (line = commands.readLine()) != null; ) {
            try {
                responses.println(new Gson().toJson(Map.of("ok", dispatchCommand(new Args(JsonParser.parseString(line).getAsJsonObject())))));
            } catch (Exception error) {
                error.printStackTrace();
                responses.println(new Gson().toJson(Map.of("error", error.toString())));
            }
        }
        Runtime.getRuntime().halt(0);
    }
}
