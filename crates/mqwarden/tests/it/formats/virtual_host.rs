//! A private RabbitMQ virtual host. Stored hashes include the topic, so fixtures need exchanges with fixed names.

use mqwarden_lab::rabbitmq::call_management_api;

use crate::support::*;

/// Has the exchanges `orders` and `refunds`, both bound to the queue `delivered`, and the empty queue `fruit`.
pub struct VirtualHost {
    name: String,
}

fn call_api(method: &str, path: &str, body: Value) -> Value {
    call_management_api(get_lab().management, method, path, body).unwrap()
}

impl VirtualHost {
    pub fn create() -> Self {
        let name = make_unique_name("released");
        call_api("PUT", &format!("vhosts/{name}"), Value::Null);
        call_api("PUT", &format!("permissions/{name}/guest"), json!({"configure": ".*", "write": ".*", "read": ".*"}));
        for queue in ["delivered", "fruit"] {
            call_api("PUT", &format!("queues/{name}/{queue}"), json!({"durable": true}));
        }
        for exchange in ["orders", "refunds"] {
            call_api("PUT", &format!("exchanges/{name}/{exchange}"), json!({"type": "fanout", "durable": true}));
            call_api("POST", &format!("bindings/{name}/e/{exchange}/q/delivered"), json!({}));
        }
        Self { name }
    }

    /// Replaces `{management_port}`, `{amqp_port}` and `{virtual_host}` in `config`.
    pub fn substitute_addresses(&self, config: &str) -> String {
        config
            .replace("{management_port}", &get_lab().management.to_string())
            .replace("{amqp_port}", &get_lab().amqp.to_string())
            .replace("{virtual_host}", &self.name)
    }

    /// Consumes the queue `delivered` until it has yielded at least `min_count` messages, and returns them in order.
    pub fn consume_messages(&self, min_count: usize) -> Vec<Value> {
        let mut messages = Vec::new();
        let consume_batch = || {
            let request = json!({"count": 100, "ackmode": "ack_requeue_false", "encoding": "auto"});
            let batch = call_api("POST", &format!("queues/{}/delivered/get", self.name), request);
            messages.extend(batch.as_array().unwrap().iter().cloned());
            messages.clone()
        };
        wait_until(consume_batch, |messages| messages.len() >= min_count)
    }
}

impl Drop for VirtualHost {
    fn drop(&mut self) {
        call_management_api(get_lab().management, "DELETE", &format!("vhosts/{}", self.name), Value::Null).ok();
    }
}
