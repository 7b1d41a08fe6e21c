//! One small source table, whose changes can be written in each changelog format.

use rdkafka::message::{Header, OwnedHeaders};
use serde_json::{Value, json};

use crate::support::Topic;

const TIME_MS: u64 = 1_767_225_600_000;

/// A change of the row with this id, from one amount to another.
#[derive(Clone, Copy)]
pub struct Change {
    /// Its place in the source's log. A duplicate has that of the first copy.
    pub position: u64,
    pub id: u64,
    pub old: Option<u64>,
    pub new: Option<u64>,
}

pub const fn change(position: u64, id: u64, old: Option<u64>, new: Option<u64>) -> Change {
    Change {
        position,
        id,
        old,
        new,
    }
}

impl Change {
    /// The key is called `_id`, because MongoDB allows no other name.
    fn row(self, amount: Option<u64>) -> Value {
        json!(amount.map(|amount| json!({
            "_id": self.id, "amount": amount, "placed": "2026-07-01 12:00:00",
            "address": {"city": format!("city {}", self.id)},
        })))
    }

    /// One of three words, for an insert, an update or a delete.
    fn op(self, [insert, update, delete]: [&'static str; 3]) -> &'static str {
        match (self.old, self.new) {
            (None, _) => insert,
            (_, None) => delete,
            _ => update,
        }
    }

    /// The record's key and value. A tombstone's value is null.
    pub fn record(self, format: &str) -> (Value, Value) {
        let (old, new) = (self.row(self.old), self.row(self.new));
        let last = self.row(self.new.or(self.old));
        let (key, op) = (json!({"_id": self.id}), self.op(["c", "u", "d"]));
        let (position, table) = (self.position, "things");
        let value = match format {
            "debezium" => json!({"op": op, "before": old, "after": new, "source": {
                "connector": "mysql", "db": "shop", "table": table, "ts_ms": TIME_MS + position,
                "file": "binlog.000002", "pos": position, "row": 0,
            }}),
            "debezium-flat" => {
                let mut row = last;
                row["__op"] = json!(op);
                row["__deleted"] = json!(self.new.is_none().to_string());
                row
            }
            "upsert" => new,
            "mongodb" => json!({
                "_id": {"_data": format!("82{position:04}")},
                "operationType": self.op(["insert", "replace", "delete"]),
                "clusterTime": {"$timestamp": {"t": TIME_MS / 1000, "i": position}},
                "ns": {"db": "shop", "coll": table}, "documentKey": key, "fullDocument": new,
            }),
            "debezium-mongodb" => {
                let after = self.new.map(|_| new.to_string());
                let source = json!({"connector": "mongodb", "db": "shop", "collection": table});
                let value = json!({"op": op, "before": null, "after": after, "source": source});
                return (json!({"id": self.id.to_string()}), value);
            }
            "canal" => json!({
                "database": "shop", "table": table, "type": self.op(["INSERT", "UPDATE", "DELETE"]),
                "isDdl": false, "pkNames": ["_id"], "es": TIME_MS, "data": [last],
                "old": (op == "u").then(|| json!([{"amount": self.old}])),
            }),
            "maxwell" => json!({
                "database": "shop", "table": table, "type": self.op(["insert", "update", "delete"]),
                "ts": TIME_MS / 1000, "position": format!("binlog.000002:{position}"), "data": last,
                "old": (op == "u").then(|| json!({"amount": self.old})),
            }),
            _ => panic!("no records are written for {format}"),
        };
        (key, value)
    }
}

/// Writes each change to the partition of its id, with its position in the header `position`.
pub fn send(topic: &Topic, format: &str, changes: &[Change]) {
    let producer = topic.producer();
    for change in changes {
        let (key, value) = change.record(format);
        let (key, position) = (key.to_string(), change.position.to_string());
        let value = (!value.is_null()).then(|| value.to_string());
        let headers = OwnedHeaders::new().insert(Header {
            key: "position",
            value: Some(&position),
        });
        let mut record = (producer.record(change.id as i32 % topic.partitions))
            .key(key.as_bytes())
            .headers(headers)
            .timestamp((TIME_MS + change.position) as i64);
        record.payload = value.as_deref().map(str::as_bytes);
        producer.send_record(record);
    }
    producer.flush();
}
