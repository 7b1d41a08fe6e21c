//! Debezium's records for the source table of `sql/orders.sql`.

use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::message::{Header, OwnedHeaders};
use serde_json::{Value, json};

use crate::support::Producer;

/// How long before its record each change is said to have been made.
pub const SOURCE_LEAD_SECONDS: i64 = 100;

pub fn now_ms() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.expect("a clock past 1970").as_millis() as i64
}

pub struct Change {
    key: String,
    pub value: Value,
    /// In the header `id`.
    identity: String,
}

impl Change {
    /// `op` is Debezium's. No change has its old row.
    pub fn new(op: &str, id: u64) -> Self {
        let row = json!({
            "id": id, "status": op, "amount": 5, "placed_at": "2026-01-01T00:00:00Z",
        });
        let time = now_ms() - SOURCE_LEAD_SECONDS * 1000;
        let source = json!({"connector": "mysql", "db": "shop", "table": "orders", "ts_ms": time});
        Self {
            key: json!({"id": id}).to_string(),
            value: json!({
                "op": op, "before": null, "after": (op != "d").then_some(row), "source": source,
            }),
            identity: fastrand::u64(..).to_string(),
        }
    }

    /// Queues it, and gives the size of its key and value.
    pub fn send(&self, producer: &Producer, partition: i32) -> usize {
        let value = self.value.to_string();
        let headers = OwnedHeaders::new().insert(Header {
            key: "id",
            value: Some(&self.identity),
        });
        let record = producer.record(partition).headers(headers);
        producer.send_record(record.key(self.key.as_bytes()).payload(value.as_bytes()));
        self.key.len() + value.len()
    }
}
