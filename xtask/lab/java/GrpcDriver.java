import java.time.Duration;
import java.util.Map;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageView;

/** Runs RocketMQ's official gRPC consumer, which pops through a proxy. With `fails`, it never acknowledges. */
final class GrpcDriver extends Driver {
    private final String proxyAddress;

    private GrpcDriver(String proxyAddress) {
        this.proxyAddress = proxyAddress;
    }

    static void main(String[] arguments) throws Exception {
        new GrpcDriver(arguments[0]).serve();
    }

    @Override
    Object run(String operation, Args args) {
        throw new IllegalArgumentException(operation);
    }

    @Override
    AutoCloseable consume(Args args, Work work) throws Exception {
        SimpleConsumer consumer = ClientServiceProvider.loadService().newSimpleConsumerBuilder()
                .setClientConfiguration(ClientConfiguration.newBuilder().setEndpoints(proxyAddress).enableSsl(false).setRequestTimeout(Duration.ofSeconds(20)).build())
                .setConsumerGroup(args.text("group"))
                .setAwaitDuration(Duration.ofSeconds(5))
                .setSubscriptionExpressions(Map.of(args.text("topic"), FilterExpression.SUB_ALL))
                .build();
        background(() -> {
            while (true) {
                try {
                    for (MessageView message : consumer.receive(16, Duration.ofSeconds(2))) {
                        if (work.handleMessage(new byte[0])) {
                            consumer.ack(message);
                        }
                    }
                } catch (ClientException transientError) {
                    transientError.printStackTrace();
                }
            }
        });
        return consumer;
    }
}
