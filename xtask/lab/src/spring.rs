//! Spring listeners whose failures become dead letters.

use crate::Program;

/// Takes the bootstrap address as its argument.
pub const KAFKA_LISTENER: Program = Program {
    class: "SpringKafkaDriver",
    source: include_str!("../java/SpringKafkaDriver.java"),
    artifacts: &["org.slf4j:slf4j-simple:2.0.20", "org.springframework.kafka:spring-kafka:4.2.0"],
};

/// Takes the AMQP port as its argument.
pub const RABBITMQ_LISTENER: Program = Program {
    class: "SpringRabbitDriver",
    source: include_str!("../java/SpringRabbitDriver.java"),
    artifacts: &["org.slf4j:slf4j-simple:2.0.20", "org.springframework.amqp:spring-rabbit:4.2.1"],
};
