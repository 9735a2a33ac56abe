import java.nio.charset.StandardCharsets;
import java.util.Map;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.MapPropertySource;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaAdmin;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.scheduling.concurrent.ThreadPoolTaskScheduler;
import org.springframework.util.backoff.FixedBackOff;

/** Runs a spring-kafka listener that tries a message twice, and then publishes it to `TOPIC-dlt`. */
final class SpringKafkaDriver extends Driver {
    private final String bootstrapServers;

    private SpringKafkaDriver(String bootstrapServers) {
        this.bootstrapServers = bootstrapServers;
    }

    static void main(String[] arguments) throws Exception {
        new SpringKafkaDriver(arguments[0]).serve();
    }

    @EnableKafka
    @Configuration(proxyBeanMethods = false)
    static class KafkaConfiguration {
    }

    private static void handleOrder(Work work, byte[] body) {
        if (!work.handleMessage(body)) {
            throw new IllegalStateException("order " + new String(body, StandardCharsets.UTF_8) + " is invalid");
        }
    }

    record BlockingListener(Work work) {
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void onMessage(byte[] body) {
            handleOrder(work, body);
        }
    }

    record RetryTopicListener(Work work) {
        @RetryableTopic(attempts = "2", autoStartDltHandler = "false", replicationFactor = "1", kafkaTemplate = "kafkaTemplate")
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void onMessage(byte[] body) {
            handleOrder(work, body);
        }
    }

    @Override
    Object run(String operation, Args args) {
        throw new IllegalArgumentException(operation);
    }

    /** With `retry_topics`, the second attempt goes through a retry topic. */
    @Override
    AutoCloseable consume(Args args, Work work) {
        Map<String, Object> address = Map.of("bootstrap.servers", bootstrapServers);
        Map<String, Object> consumerSettings = Map.of("bootstrap.servers", bootstrapServers, "auto.offset.reset", "earliest");
        var template = new KafkaTemplate<>(new DefaultKafkaProducerFactory<>(address, new ByteArraySerializer(), new ByteArraySerializer()));
        var factory = new ConcurrentKafkaListenerContainerFactory<byte[], byte[]>();
        factory.setConsumerFactory(new DefaultKafkaConsumerFactory<>(consumerSettings, new ByteArrayDeserializer(), new ByteArrayDeserializer()));

        var context = new AnnotationConfigApplicationContext();
        Map<String, Object> names = Map.of("topic", args.text("topic"), "group", args.text("group"));
        context.getEnvironment().getPropertySources().addFirst(new MapPropertySource("names", names));
        context.register(KafkaConfiguration.class);
        context.getBeanFactory().registerSingleton("kafkaTemplate", template);
        context.registerBean("kafkaListenerContainerFactory", ConcurrentKafkaListenerContainerFactory.class, () -> factory);
        if (args.getBoolean("retry_topics")) {
            context.registerBean("kafkaAdmin", KafkaAdmin.class, () -> new KafkaAdmin(address));
            context.registerBean("taskScheduler", ThreadPoolTaskScheduler.class, () -> new ThreadPoolTaskScheduler());
            context.registerBean("listener", RetryTopicListener.class, () -> new RetryTopicListener(work));
        } else {
            factory.getContainerProperties().setDeliveryAttemptHeader(true);
            factory.setCommonErrorHandler(new DefaultErrorHandler(new DeadLetterPublishingRecoverer(template), new FixedBackOff(0, 1)));
            context.registerBean("listener", BlockingListener.class, () -> new BlockingListener(work));
        }
        context.refresh();
        return context;
    }
}
