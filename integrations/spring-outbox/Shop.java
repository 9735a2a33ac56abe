import java.nio.charset.StandardCharsets;
import javax.sql.DataSource;
import org.springframework.amqp.core.ExchangeTypes;
import org.springframework.amqp.rabbit.annotation.*;
import org.springframework.amqp.rabbit.config.SimpleRabbitListenerContainerFactory;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.connection.ConnectionFactory;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.context.annotation.*;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.datasource.DriverManagerDataSource;
import org.springframework.jdbc.support.JdbcTransactionManager;
import org.springframework.transaction.annotation.EnableTransactionManagement;
import org.springframework.transaction.annotation.Transactional;

/**
 * A service that sends through an outbox, and a listener that receives from RabbitMQ. Neither depends on mqwarden.
 * Under Spring Boot, only `Orders` and `Shipping` are needed.
 *
 * <p>Run it with a JDBC URL and an AMQP URL. The outbox needs `content_type = "text/plain"`, or the listener receives
 * the payload as a list of decimal byte values.
 */
@Configuration
@EnableRabbit
@EnableTransactionManagement
@Import({Shop.Orders.class, Shop.Shipping.class})
public class Shop {
    public static class Orders {
        private final JdbcTemplate jdbc;

        public Orders(DataSource dataSource) {
            jdbc = new JdbcTemplate(dataSource);
        }

        /** Inserts the order and its outbox message in one transaction. */
        @Transactional
        public void placeOrder(long id, String item, int quantity) {
            jdbc.update("INSERT INTO orders (id, item) VALUES (?, ?)", id, item);
            jdbc.update("INSERT INTO mqwarden_outbox (topic, tag, message_key, payload) VALUES (?, ?, ?, ?)",
                    "orders", "order.placed", Long.toString(id), (quantity + " " + item).getBytes(StandardCharsets.UTF_8));
            if (quantity > 10) {
                throw new IllegalArgumentException("quantity " + quantity + " exceeds the stock of 10");
            }
        }
    }

    public static class Shipping {
        @RabbitListener(bindings = @QueueBinding(
                value = @Queue("shipping"), exchange = @Exchange(value = "orders", type = ExchangeTypes.TOPIC), key = "order.*"))
        public void shipOrder(String order) {
            System.out.println("shipping " + order);
        }
    }

    @Bean
    DataSource database() {
        return new DriverManagerDataSource(System.getProperty("jdbc"));
    }

    @Bean
    JdbcTransactionManager transactionManager(DataSource dataSource) {
        return new JdbcTransactionManager(dataSource);
    }

    @Bean
    ConnectionFactory rabbit() {
        return new CachingConnectionFactory(java.net.URI.create(System.getProperty("amqp")));
    }

    @Bean
    RabbitAdmin admin(ConnectionFactory connectionFactory) {
        return new RabbitAdmin(connectionFactory);
    }

    @Bean
    SimpleRabbitListenerContainerFactory rabbitListenerContainerFactory(ConnectionFactory connectionFactory) {
        var factory = new SimpleRabbitListenerContainerFactory();
        factory.setConnectionFactory(connectionFactory);
        return factory;
    }

    public static void main(String[] arguments) {
        System.setProperty("jdbc", arguments[0]);
        System.setProperty("amqp", arguments[1]);
        Orders orders = new AnnotationConfigApplicationContext(Shop.class).getBean(Orders.class);
        try {
            orders.placeOrder(1, "durians", 99);
        } catch (IllegalArgumentException error) {
            System.out.println("rolled back: " + error.getMessage());
        }
        orders.placeOrder(2, "荔枝", 3);
    }
}
