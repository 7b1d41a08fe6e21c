//! A database, a group and topics that belong to one test.

use std::ops::Deref;

use super::clients::clickhouse::ClickHouse;
use super::clients::kafka::Topic;
use super::weir::Launch;
use super::workloads::events::{self, Audit, Tally};

/// Dereferences to its database, which is dropped with it.
pub struct Sandbox {
    /// Names the database and the group, and begins the name of each topic.
    pub name: String,
    pub brokers: String,
    clickhouse: ClickHouse,
}

fn address(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| {
        panic!("{variable} is not set: use `make test`, or `make up` and export target/stack/env")
    })
}

impl Sandbox {
    /// A sandbox on the shared servers, with the tables of these files in `sql/`.
    pub fn with(examples: &[&str]) -> Self {
        Self::on_clickhouse(&address("WEIR_CLICKHOUSE_URL"), examples)
    }

    /// A sandbox on the shared Kafka and a private ClickHouse.
    pub fn on_clickhouse(url: &str, examples: &[&str]) -> Self {
        Self::on(&address("WEIR_KAFKA_BROKERS"), url, examples)
    }

    pub fn on(brokers: &str, url: &str, examples: &[&str]) -> Self {
        let name = format!("test_{:012x}", fastrand::u64(..1 << 48));
        ClickHouse::new(url, "system").sql(&format!("CREATE DATABASE {name}"));
        let sandbox = Self {
            clickhouse: ClickHouse::new(url, &name),
            brokers: brokers.to_owned(),
            name,
        };
        for example in examples {
            sandbox.load(example);
        }
        sandbox
    }

    /// Creates the topic `<name>_<suffix>`.
    pub fn topic(&self, suffix: &str, partitions: i32) -> Topic {
        self.topic_with(suffix, partitions, &[])
    }

    pub fn topic_with(&self, suffix: &str, partitions: i32, settings: &[(&str, &str)]) -> Topic {
        let name = format!("{}_{suffix}", self.name);
        Topic::create(&self.brokers, &self.name, name, partitions, settings)
    }

    /// Settings that move `topic` into `table`, with timers short enough for a test.
    pub fn weir(&self, topic: &Topic, table: &str) -> Launch {
        self.weir_with_defaults(topic, table)
            .set("WEIR_BATCH_MAX_WAIT", "200ms")
            .set("WEIR_KAFKA_OPT_SESSION_TIMEOUT_MS", "3000")
            .set("WEIR_KAFKA_OPT_HEARTBEAT_INTERVAL_MS", "300")
            .set("WEIR_KAFKA_OPT_TOPIC_METADATA_REFRESH_INTERVAL_MS", "1000")
    }

    pub fn weir_with_defaults(&self, topic: &Topic, table: &str) -> Launch {
        Launch::bare()
            .set("WEIR_KAFKA_BROKERS", &self.brokers)
            .set("WEIR_GROUP", &self.name)
            .set("WEIR_TOPICS", &topic.name)
            .set("WEIR_CLICKHOUSE_URL", &self.url)
            .set("WEIR_CLICKHOUSE_DATABASE", &self.name)
            .set("WEIR_TABLE", table)
    }

    /// Writes events straight into the table, as another writer would.
    #[track_caller]
    pub fn insert_events(&self, ids: impl IntoIterator<Item = u64>) {
        let rows: String = ids.into_iter().map(events::record).collect();
        self.sql(&format!("INSERT INTO events FORMAT JSONEachRow {rows}"));
    }

    /// Asserts that the table and the view of `sql/events.sql` hold exactly these events.
    #[track_caller]
    pub fn assert_events(&self, ids: impl IntoIterator<Item = u64>) {
        let ids = Vec::from_iter(ids);
        assert_eq!(events::audit(self, &ids), Audit::default());
    }

    /// Asserts that the `id` column of `table` holds exactly these ids.
    #[track_caller]
    pub fn assert_ids(&self, table: &str, ids: impl IntoIterator<Item = u64>) {
        let ids = Vec::from_iter(ids);
        assert_eq!(events::audit_table(self, table, &ids), Tally::default());
    }
}

impl Deref for Sandbox {
    type Target = ClickHouse;

    fn deref(&self) -> &ClickHouse {
        &self.clickhouse
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // A private server may be gone already.
        let _ = self.try_bytes(&format!("DROP DATABASE {} SYNC", self.name));
    }
}
