import java.nio.charset.StandardCharsets;
import org.springframework.amqp.rabbit.config.RetryInterceptorBuilder;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.SimpleMessageListenerContainer;
import org.springframework.amqp.rabbit.retry.RepublishMessageRecoverer;

/** Runs a spring-amqp listener that rejects a failed message, or republishes it to the queue `republish_to`. */
final class SpringRabbitDriver extends Driver {
    private final int port;

    private SpringRabbitDriver(int port) {
        this.port = port;
    }

    static void main(String[] arguments) throws Exception {
        new SpringRabbitDriver(Integer.parseInt(arguments[0])).serve();
    }

    @Override
    Object run(String operation, Args args) {
        throw new IllegalArgumentException(operation);
    }

    @Override
    AutoCloseable consume(Args args, Work work) {
        var connectionFactory = new CachingConnectionFactory("127.0.0.1", port);
        var container = new SimpleMessageListenerContainer(connectionFactory);
        container.setQueueNames(args.text("topic"));
        container.setDefaultRequeueRejected(false);
        container.setMessageListener(message -> {
            if (!work.handleMessage(message.getBody())) {
                throw new IllegalStateException("order " + new String(message.getBody(), StandardCharsets.UTF_8) + " is invalid");
            }
        });
        if (args.has("republish_to")) {
            var recoverer = new RepublishMessageRecoverer(new RabbitTemplate(connectionFactory), "", args.text("republish_to")).includeStackTrace(true);
            container.setAdviceChain(RetryInterceptorBuilder.stateless().maxRetries(0).recoverer(recoverer).build());
        }
        container.afterPropertiesSet();
        container.start();
        return () -> {
            container.stop();
            connectionFactory.destroy();
        };
    }
}
