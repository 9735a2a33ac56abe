import com.rabbitmq.client.Channel;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Future;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;

/**
 * Redrives dead letters with each broker's stock client. Each loop stops at the end that it saw at its start, and
 * records its progress after the broker has acknowledged a batch.
 */
final class RedriveDriver extends Driver {
    private static final int BATCH_COUNT = 2000;
    private static final int MAX_ROCKETMQ_REQUESTS = 256;

    static void main() throws Exception {
        new RedriveDriver().serve();
    }

    /** Redrives `source` at `address` on the broker that `operation` names, and returns the elapsed seconds. */
    @Override
    Object run(String operation, Args args) throws Exception {
        long startNanos = System.nanoTime();
        switch (operation) {
            case "kafka" -> redriveKafka(args.text("address"), args.text("source"));
            case "rocketmq" -> redriveRocketMq(args.text("address"), args.text("source"));
            case "rabbitmq" -> redriveRabbitMq(args.getInt("port", 0), args.text("source"));
            default -> throw new IllegalArgumentException(operation);
        }
        return (System.nanoTime() - startNanos) / 1e9;
    }

    private static void redriveKafka(String address, String source) throws Exception {
        Map<String, Object> consumerSettings = Map.of("bootstrap.servers", address, "group.id", "redrive-" + source,
                "enable.auto.commit", "false", "isolation.level", "read_committed", "max.poll.records", BATCH_COUNT, "fetch.max.wait.ms", 10);
        Map<String, Object> producerSettings = Map.of("bootstrap.servers", address, "batch.size", 262_144);
        try (var consumer = new KafkaConsumer<>(consumerSettings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
                var producer = new KafkaProducer<>(producerSettings, new ByteArraySerializer(), new ByteArraySerializer())) {
            var partitions = consumer.partitionsFor(source).stream().map(info -> new TopicPartition(source, info.partition())).toList();
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var endOffsets = consumer.endOffsets(partitions);
            while (partitions.stream().anyMatch(partition -> consumer.position(partition) < endOffsets.get(partition))) {
                List<Future<RecordMetadata>> sends = new ArrayList<>();
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    String topic = new String(record.headers().lastHeader("kafka_dlt-original-topic").value(), StandardCharsets.UTF_8);
                    int partition = ByteBuffer.wrap(record.headers().lastHeader("kafka_dlt-original-partition").value()).getInt();
                    var copy = new ProducerRecord<>(topic, partition, record.timestamp(), record.key(), record.value());
                    record.headers().forEach(header -> {
                        if (!header.key().startsWith("kafka_dlt-")) {
                            copy.headers().add(header);
                        }
                    });
                    sends.add(producer.send(copy));
                }
                producer.flush();
                for (var send : sends) {
                    send.get();
                }
                consumer.commitAsync();
            }
            consumer.commitSync();
        }
    }

    /** A retry topic accepts no batch, so the messages are sent asynchronously. */
    @SuppressWarnings("deprecation")
    private static void redriveRocketMq(String address, String source) throws Exception {
        var consumer = new org.apache.rocketmq.client.consumer.DefaultMQPullConsumer("redrive-" + UUID.randomUUID());
        var producer = new DefaultMQProducer("redrive");
        for (var client : List.<org.apache.rocketmq.client.ClientConfig>of(consumer, producer)) {
            client.setNamesrvAddr(address);
            client.setClientIP("127.0.0.1");
        }
        producer.setSendMsgTimeout(20_000);
        consumer.start();
        producer.start();
        Semaphore permits = new Semaphore(MAX_ROCKETMQ_REQUESTS);
        AtomicReference<Object> failure = new AtomicReference<>();
        SendCallback callback = new SendCallback() {
            @Override
            public void onSuccess(SendResult result) {
                if (result.getSendStatus() != SendStatus.SEND_OK) {
                    failure.set(result);
                }
                permits.release();
            }

            @Override
            public void onException(Throwable error) {
                failure.set(error);
                permits.release();
            }
        };
        for (MessageQueue queue : consumer.fetchSubscribeMessageQueues(source)) {
            for (long nextOffset = 0, endOffset = consumer.maxOffset(queue); nextOffset < endOffset; ) {
                for (long batchEnd = Math.min(nextOffset + BATCH_COUNT, endOffset); nextOffset < batchEnd; ) {
                    var pullResult = consumer.pull(queue, "*", nextOffset, (int) (batchEnd - nextOffset));
                    nextOffset = pullResult.getNextBeginOffset();
                    for (MessageExt message : pullResult.getMsgFoundList()) {
                        Message copy = new Message(source.replace("%DLQ%", "%RETRY%"), message.getTags(), message.getKeys(), message.getBody());
                        MessageAccessor.putProperty(copy, "RETRY_TOPIC", message.getProperty("RETRY_TOPIC"));
                        permits.acquire();
                        producer.send(copy, callback);
                    }
                }
                permits.acquire(MAX_ROCKETMQ_REQUESTS);
                permits.release(MAX_ROCKETMQ_REQUESTS);
                if (failure.get() != null) {
                    throw new IllegalStateException("a send failed: " + failure.get());
                }
                consumer.updateConsumeOffset(queue, nextOffset);
            }
        }
        consumer.shutdown();
        producer.shutdown();
    }

    private static void redriveRabbitMq(int port, String source) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setHost("127.0.0.1");
        factory.setPort(port);
        try (var consumerConnection = factory.newConnection(); var publisherConnection = factory.newConnection()) {
            Channel consumer = consumerConnection.createChannel();
            Channel publisher = publisherConnection.createChannel();
            publisher.confirmSelect();
            AtomicReference<String> returnReason = new AtomicReference<>();
            publisher.addReturnListener(returned -> returnReason.set(returned.getReplyText()));
            long messageCount = consumer.messageCount(source);
            BlockingQueue<Delivery> deliveries = new LinkedBlockingQueue<>();
            consumer.basicQos(BATCH_COUNT);
            consumer.basicConsume(source, false, (_, delivery) -> deliveries.add(delivery), _ -> { });
            for (long count = 1; count <= messageCount; count++) {
                Delivery delivery = deliveries.take();
                Map<String, Object> headers = new HashMap<>(delivery.getProperties().getHeaders());
                String queue = headers.get("x-first-death-queue").toString();
                headers.keySet().removeIf(name -> name.contains("death"));
                publisher.basicPublish("", queue, true, delivery.getProperties().builder().headers(headers).build(), delivery.getBody());
                if (count % (BATCH_COUNT / 2) == 0 || count == messageCount) {
                    publisher.waitForConfirmsOrDie(60_000);
                    if (returnReason.get() != null) {
                        throw new IllegalStateException("a message was returned: " + returnReason.get());
                    }
                    consumer.basicAck(delivery.getEnvelope().getDeliveryTag(), true);
                }
            }
        }
    }
}
