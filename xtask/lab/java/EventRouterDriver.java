import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.connect.converters.ByteArrayConverter;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.Converter;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;
import org.apache.kafka.connect.storage.StringConverter;

/** Debezium's embedded engine with its outbox event router, and Kafka Connect's converters for text and bytes. */
final class EventRouterDriver extends DebeziumEngineDriver {
    private final Converter textConverter = new StringConverter();
    private final Converter bytesConverter = new ByteArrayConverter();
    private final SimpleHeaderConverter headerConverter = new SimpleHeaderConverter();

    private EventRouterDriver(String bootstrap) {
        super(bootstrap);
    }

    static void main(String[] arguments) throws Exception {
        new EventRouterDriver(arguments[0]).serve();
    }

    @Override
    ProducerRecord<byte[], byte[]> convertRecord(SourceRecord event) {
        String topic = event.topic();
        boolean isBinary = event.valueSchema() != null && event.valueSchema().type() == Schema.Type.BYTES;
        byte[] key = textConverter.fromConnectData(topic, event.keySchema(), event.key());
        byte[] value = (isBinary ? bytesConverter : textConverter).fromConnectData(topic, event.valueSchema(), event.value());
        var record = new ProducerRecord<>(topic, event.kafkaPartition(), key, value);
        for (var header : event.headers()) {
            record.headers().add(header.key(), headerConverter.fromConnectHeader(topic, header.key(), header.schema(), header.value()));
        }
        return record;
    }

    /** Selects the table `outbox`. The argument `connector` is `postgres`, `mariadb` or `mysql`. */
    @Override
    void addConnectorSettings(Properties settings, String databaseName, Args args) {
        settings.putAll(Map.of("transforms", "outbox", "transforms.outbox.type", "io.debezium.transforms.outbox.EventRouter"));
        if (args.text("connector").equals("postgres")) {
            settings.putAll(buildPostgresSettings(databaseName));
            settings.putAll(Map.of("table.include.list", "public.outbox", "slot.drop.on.stop", "true", "publication.autocreate.mode", "filtered"));
        } else {
            String connectorClass = args.text("connector").equals("mariadb") ? "mariadb.MariaDbConnector" : "mysql.MySqlConnector";
            settings.putAll(Map.of("connector.class", "io.debezium.connector." + connectorClass, "database.user", "root", "database.password", "",
                    "database.server.id", "77", "database.include.list", databaseName, "table.include.list", databaseName + ".outbox",
                    "include.schema.changes", "false", "schema.history.internal", "io.debezium.relational.history.MemorySchemaHistory"));
        }
    }
}
