import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.DefaultConsumer;
import com.rabbitmq.client.Delivery;
import com.rabbitmq.client.Envelope;
import com.rabbitmq.client.GetResponse;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** Runs RabbitMQ's official Java client. The argument `topic` names a queue. */
final class RabbitDriver extends Driver {
    private final int port;
    private final Map<String, Channel> channelsByVhost = new HashMap<>();
    private final Map<String, List<Object>> consumedByQueue = new HashMap<>();

    private RabbitDriver(int port) {
        this.port = port;
    }

    static void main(String[] arguments) throws Exception {
        new RabbitDriver(Integer.parseInt(arguments[0])).serve();
    }

    private Connection openConnection(Args args) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setHost("127.0.0.1");
        factory.setPort(port);
        factory.setVirtualHost(args.text("vhost", "/"));
        factory.setNetworkRecoveryInterval(args.getInt("recovery_ms", 500));
        return factory.newConnection();
    }

    private static Map<String, Object> buildArguments(Args args) {
        Map<String, Object> arguments = new HashMap<>();
        args.map("arguments").forEach((name, value) ->
                arguments.put(name, value.getAsJsonPrimitive().isNumber() ? (Object) value.getAsInt()
                        : value.getAsJsonPrimitive().isBoolean() ? (Object) value.getAsBoolean() : value.getAsString()));
        return arguments;
    }

    private Channel getChannel(Args args) throws Exception {
        Channel channel = channelsByVhost.get(args.text("vhost", "/"));
        if (channel == null || !channel.isOpen()) {
            channel = openConnection(args).createChannel();
            channel.confirmSelect();
            channelsByVhost.put(args.text("vhost", "/"), channel);
        }
        return channel;
    }

    /** Returns a sink that treats each message's topic as a queue name, or with `to_exchange` as an exchange name. */
    @Override
    Sink createSink(Args args) throws Exception {
        Channel channel = getChannel(args);
        return new Sink() {
            @Override
            public void send(LabMessage labMessage) throws Exception {
                Map<String, Object> headers = new HashMap<>(labMessage.properties());
                if (labMessage.key() != null) {
                    headers.put("mqwarden-key", labMessage.key());
                }
                var properties = new AMQP.BasicProperties.Builder().deliveryMode(2).headers(headers).build();
                boolean isToExchange = args.getBoolean("to_exchange");
                channel.basicPublish(isToExchange ? labMessage.topic() : "", isToExchange ? Objects.toString(labMessage.tag(), "") : labMessage.topic(), true, properties, labMessage.body());
            }

            @Override
            public void flush() throws Exception {
                channel.waitForConfirmsOrDie(60_000);
            }
        };
    }

    /** Drains the queue `topic`, and returns its messages appended to those of earlier calls. */
    @Override
    List<Object> readMessages(Args args) throws Exception {
        List<Object> messages = consumedByQueue.computeIfAbsent(args.text("topic"), queue -> Collections.synchronizedList(new ArrayList<>()));
        try (Connection connection = openConnection(args)) {
            Channel channel = connection.createChannel();
            long minMessageCount = messages.size() + channel.messageCount(args.text("topic"));
            long deadline = System.currentTimeMillis() + 60_000;
            CountDownLatch cancelled = new CountDownLatch(1);
            String tag = channel.basicConsume(args.text("topic"), true, new DefaultConsumer(channel) {
                @Override
                public void handleDelivery(String tag, Envelope envelope, AMQP.BasicProperties properties, byte[] body) {
                    Map<String, String> headers = new HashMap<>();
                    Objects.requireNonNullElse(properties.getHeaders(), Map.<String, Object>of()).forEach((name, value) -> headers.put(name, "" + value));
                    headers.put("content-type", properties.getContentType());
                    headers.put("(properties)", properties.getDeliveryMode() + " " + properties.getMessageId());
                    messages.add(new LabMessage(envelope.getExchange(), headers.get("mqwarden-key"), envelope.getRoutingKey(), headers, body).toResponse(args, 0));
                }

                @Override
                public void handleCancelOk(String tag) {
                    cancelled.countDown();
                }
            });
            while (messages.size() < minMessageCount || messages.size() < args.getInt("count", 0) && System.currentTimeMillis() < deadline) {
                Thread.sleep(20);
            }
            channel.basicCancel(tag);
            cancelled.await();
        }
        return messages;
    }

    /** Returns properties with a header of every field type, and `text` in each string that a publisher chooses. */
    private static AMQP.BasicProperties buildTypedProperties(String text) {
        Map<String, Object> headers = new HashMap<>(Map.of("byte", (byte) -1, "short", (short) 300, "int", 2, "long", 1L << 60,
                "float", 0.1f, "double", 0.1, "decimal", new BigDecimal("1.50"), "date", new Date(86_400_000), "boolean", true));
        headers.putAll(Map.of("bytes", new byte[] {'a'}, "array", List.of(1, text), "table", Map.of(text, 1L), "name-" + text, text,
                "string", text, "amqp-type", "header"));
        headers.put("void", null);
        return new AMQP.BasicProperties.Builder().deliveryMode(2).headers(headers).priority(7).expiration("3600000")
                .timestamp(new Date(1_700_000_000_000L)).messageId(text).correlationId(text).replyTo(text).type(text).appId(text)
                .contentType(text).contentEncoding(text).build();
    }

    private static String describeValue(Object value) {
        return switch (value) {
            case null -> "void";
            case byte[] bytes -> "bytes " + Arrays.toString(bytes);
            case List<?> list -> list.stream().map(RabbitDriver::describeValue).toList().toString();
            case Map<?, ?> table -> {
                Map<String, String> sorted = new TreeMap<>();
                table.forEach((name, field) -> sorted.put(name.toString(), describeValue(field)));
                sorted.remove("mqwarden-id");
                sorted.remove("mqwarden-passes");
                yield sorted.toString();
            }
            default -> value.getClass().getSimpleName() + " " + value;
        };
    }

    /** Empties `queue`, and returns each message's routing key, properties and typed headers except those that a route adds. */
    private static List<Object> readTypedMessages(Channel channel, String queue) throws Exception {
        List<Object> messages = new ArrayList<>();
        for (GetResponse response; (response = channel.basicGet(queue, true)) != null; ) {
            messages.add(Map.of("routing_key", response.getEnvelope().getRoutingKey(),
                    "properties", response.getProps().builder().headers(null).build().toString(),
                    "headers", describeValue(response.getProps().getHeaders())));
        }
        return messages;
    }

    @Override
    Object run(String operation, Args args) throws Exception {
        Channel channel = getChannel(args);
        if (operation.equals("read_typed")) {
            return readTypedMessages(channel, args.text("topic"));
        }
        for (String queue : args.getStrings("topic")) {
            switch (operation) {
                case "create" -> channel.queueDeclare(queue, true, false, args.getBoolean("auto_delete"), buildArguments(args));
                case "delete_topic" -> channel.queueDelete(queue);
                case "bind" -> {
                    channel.exchangeDeclare(args.text("exchange"), "direct", true);
                    channel.queueBind(queue, args.text("exchange"), args.text("key"));
                }
                case "fan" -> {
                    channel.exchangeDeclare(queue, "fanout", true);
                    channel.queueBind(queue, queue, "");
                }
                case "unfan" -> channel.queueUnbind(queue, queue, "");
                case "send" -> {
                    Date timestamp = args.has("age_ms") ? new Date(System.currentTimeMillis() - args.wide("age_ms")) : null;
                    for (int index = 0; index < args.getInt("count", 1); index++) {
                        var properties = new AMQP.BasicProperties.Builder().deliveryMode(2).timestamp(timestamp)
                                .expiration(args.text("expiration_ms", null)).priority(args.has("priority") ? Integer.valueOf(args.getInt("priority", 0)) : null);
                        channel.basicPublish("", queue, properties.build(), args.buildBody(index));
                    }
                }
                case "get" -> {
                    for (int index = 0; index < args.getInt("count", 1); index++) {
                        long deliveryTag = channel.basicGet(queue, false).getEnvelope().getDeliveryTag();
                        if (args.getBoolean("requeues")) {
                            channel.basicReject(deliveryTag, true);
                        } else {
                            channel.basicAck(deliveryTag, false);
                        }
                    }
                }
                case "send_typed" -> {
                    for (int index = 0; index < args.getInt("count", 1); index++) {
                        channel.basicPublish(queue, args.text("text"), buildTypedProperties(args.text("text")), args.buildBody(index));
                    }
                }
                default -> throw new IllegalArgumentException(operation);
            }
        }
        channel.waitForConfirmsOrDie(60_000);
        return true;
    }

    /** Handles `deliveries`, and acknowledges them together once none has arrived for 500 ms. */
    private static void acknowledgeBatches(Channel channel, LinkedBlockingQueue<Delivery> deliveries, Work work) {
        try {
            while (true) {
                long lastTag = 0;
                for (Delivery delivery = deliveries.take(); delivery != null; delivery = deliveries.poll(500, TimeUnit.MILLISECONDS)) {
                    work.handleMessage(delivery.getBody());
                    lastTag = delivery.getEnvelope().getDeliveryTag();
                }
                channel.basicAck(lastTag, true);
            }
        } catch (InterruptedException | IOException error) {
            throw new IllegalStateException(error);
        }
    }

    /** Starts a consumer. With `fails` it requeues each message, or dead-letters it if `rejects` is also set. */
    @Override
    AutoCloseable consume(Args args, Work work) throws Exception {
        Connection connection = openConnection(args);
        Channel channel = connection.createChannel();
        channel.basicQos(args.getInt("prefetch", args.getInt("batch", 1)));
        if (args.has("batch")) {
            var deliveries = new LinkedBlockingQueue<Delivery>();
            channel.basicConsume(args.text("topic"), false, args.text("id", "consumer"), (tag, delivery) -> deliveries.add(delivery), tag -> { });
            background(() -> acknowledgeBatches(channel, deliveries, work));
            return () -> connection.abort(1000);
        }
        boolean isAutoAck = args.getBoolean("auto_ack");
        channel.basicConsume(args.text("topic"), isAutoAck, args.text("id", "consumer"), false, false, buildArguments(args), (tag, delivery) -> {
            boolean isHandled = work.handleMessage(delivery.getBody());
            if (!isAutoAck && isHandled) {
                channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
            } else if (!isAutoAck) {
                channel.basicNack(delivery.getEnvelope().getDeliveryTag(), false, !args.getBoolean("rejects"));
            }
        }, tag -> { });
        return () -> connection.abort(1000);
    }
}
