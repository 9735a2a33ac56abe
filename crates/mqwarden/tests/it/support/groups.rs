use super::*;

/// Kafka groups named `TOPIC-0.`, `TOPIC-1.` and so on, with commits on one topic of ten messages.
pub struct GroupSetFixture {
    pub broker: BrokerFixture,
    pub names: Vec<String>,
}

impl GroupSetFixture {
    pub fn new(count: usize) -> Self {
        let mut broker = BrokerFixture::connect_shared("kafka");
        broker.call("create", json!({}));
        broker.call("send", json!({"count": 10}));
        let mut fixture = Self { names: (0..count).map(|index| format!("{}-{index}.", broker.name)).collect(), broker };
        fixture.commit_offsets(0..count, 10);
        fixture
    }

    pub fn commit_offsets(&mut self, index_range: std::ops::Range<usize>, offset: i64) {
        let groups = Value::from_iter(
            self.names[index_range].iter().map(|name| (name.clone(), json!({&self.broker.name: [offset]}))),
        );
        mqwarden_lab::retry_until_ok("commits", 30, || {
            self.broker.client.try_call("commit", json!({"groups": groups}))
        })
        .unwrap();
    }

    /// Returns a config with `sections`, in which any lag of these groups opens an incident. `rule` extends their rule.
    pub fn format_config(&self, sections: &str, rule: &str) -> String {
        let rules = format_isolation_rules(&self.broker.name).replace("\"5s\"", "\"1h\"");
        format!(
            "{}{sections}{rules}max_lag = 0\nresolve_after = \"0s\"\n{rule}\n",
            self.broker.target.format_section("trade")
        )
    }

    pub fn count_mentioned_groups(&self, texts: &[String]) -> usize {
        self.names.iter().filter(|name| texts.iter().any(|text| text.contains(*name))).count()
    }
}

impl Drop for GroupSetFixture {
    fn drop(&mut self) {
        self.broker.client.try_call("delete_group", json!({"group": self.names})).ok();
    }
}
