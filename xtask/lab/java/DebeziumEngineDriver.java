import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.source.SourceRecord;

/** Runs Debezium's embedded engine, and sends its events to Kafka. */
abstract class DebeziumEngineDriver extends Driver {
    private static final long RELAY_TIMEOUT_NANOS = 300_000_000_000L;

    private final KafkaProducer<byte[], byte[]> producer;
    private final AtomicLong relayedCount = new AtomicLong();
    private volatile long firstBatchNanos;
    private volatile long lastAckNanos;
    private volatile Throwable engineError;

    DebeziumEngineDriver(String bootstrap) {
        producer = new KafkaProducer<>(Map.of("bootstrap.servers", bootstrap, "batch.size", "262144", "linger.ms", "5"),
                new ByteArraySerializer(), new ByteArraySerializer());
    }

    abstract ProducerRecord<byte[], byte[]> convertRecord(SourceRecord event);

    /** Adds the connector's settings for the database `databaseName` to `settings`. */
    abstract void addConnectorSettings(Properties settings, String databaseName, Args args);

    /** Waits until Kafka has acknowledged `count` rows. Returns the seconds from the first batch to the last. */
    @Override
    Object run(String operation, Args args) throws Exception {
        for (long deadline = System.nanoTime() + RELAY_TIMEOUT_NANOS; relayedCount.get() < args.wide("count"); Thread.sleep(20)) {
            if (engineError != null || System.nanoTime() > deadline) {
                throw new IllegalStateException("relayed " + relayedCount + " rows, expected " + args.wide("count"), engineError);
            }
        }
        return (lastAckNanos - firstBatchNanos) / 1e9;
    }

    private void relayBatch(List<ChangeEvent<SourceRecord, SourceRecord>> events,
            DebeziumEngine.RecordCommitter<ChangeEvent<SourceRecord, SourceRecord>> committer) throws InterruptedException {
        firstBatchNanos = relayedCount.get() == 0 ? System.nanoTime() : firstBatchNanos;
        List<Future<RecordMetadata>> sendFutures = new ArrayList<>();
        events.forEach(event -> sendFutures.add(producer.send(convertRecord(event.value()))));
        producer.flush();
        for (int index = 0; index < sendFutures.size(); index++) {
            try {
                sendFutures.get(index).get();
            } catch (ExecutionException error) {
                throw new IllegalStateException(error);
            }
            committer.markProcessed(events.get(index));
        }
        committer.markBatchFinished();
        lastAckNanos = System.nanoTime();
        relayedCount.addAndGet(sendFutures.size());
    }

    /** Starts the engine on `database` at `port`. The argument `settings` overrides the engine's settings. */
    @Override
    AutoCloseable consume(Args args, Work work) {
        Properties settings = new Properties();
        String databaseName = args.text("database");
        settings.putAll(Map.of("name", databaseName, "topic.prefix", databaseName, "database.hostname", "127.0.0.1", "database.port", args.text("port"),
                "offset.storage", "org.apache.kafka.connect.storage.FileOffsetBackingStore", "offset.storage.file.filename", databaseName));
        addConnectorSettings(settings, databaseName, args);
        args.map("settings").forEach((setting, value) -> settings.put(setting, value.getAsString()));
        relayedCount.set(0);
        engineError = null;
        var engine = DebeziumEngine.create(Connect.class).using(settings).notifying(this::relayBatch)
                .using((DebeziumEngine.CompletionCallback) (_, _, error) -> engineError = error).build();
        background(engine);
        return engine;
    }

    /** Returns the settings for PostgreSQL, with a replication slot and a publication that are named `databaseName`. */
    static Map<String, String> buildPostgresSettings(String databaseName) {
        return Map.of("connector.class", "io.debezium.connector.postgresql.PostgresConnector", "plugin.name", "pgoutput",
                "database.user", "lab", "database.dbname", databaseName, "slot.name", databaseName, "publication.name", databaseName);
    }
}
