import java.nio.charset.StandardCharsets;
import java.util.Properties;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.source.SourceRecord;

/** Debezium's embedded engine as an outbox relay from PostgreSQL to Kafka, with no converters. */
final class DebeziumDriver extends DebeziumEngineDriver {
    private DebeziumDriver(String bootstrap) {
        super(bootstrap);
    }

    static void main(String[] arguments) throws Exception {
        new DebeziumDriver(arguments[0]).serve();
    }

    @Override
    ProducerRecord<byte[], byte[]> convertRecord(SourceRecord event) {
        Struct row = ((Struct) event.value()).getStruct("after");
        byte[] key = row.getString("message_key").getBytes(StandardCharsets.UTF_8);
        return new ProducerRecord<>(row.getString("topic"), key, row.getBytes("payload"));
    }

    /** The replication slot and the publication must already exist. */
    @Override
    void addConnectorSettings(Properties settings, String databaseName, Args args) {
        settings.putAll(buildPostgresSettings(databaseName));
        settings.put("snapshot.mode", "no_data");
    }
}
