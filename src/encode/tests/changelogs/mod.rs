mod captures;
mod column_map;
mod corpus;
mod engines;
mod formats;
mod histories;
mod mutation;
mod traps;
mod values;

use std::sync::Arc;

use serde_json::{Value, json};

use super::server::Database;
use crate::changelog::Format;
use crate::encode::{BadRecord, ChangelogOptions, Encoder, Options, Plan, Rows, UnknownFields};
use crate::source::Record;

/// A record's key and value.
type Message = (Option<String>, Option<String>);

fn options(format: Format) -> Options {
    Options {
        format,
        ..super::OPTIONS
    }
}

fn options_with(format: Format, change: impl FnOnce(&mut ChangelogOptions)) -> Options {
    let mut options = options(format);
    change(&mut options.changelog);
    options
}

fn encodings(format: Format, list: &str) -> Options {
    let entries = list.split(',').map(|entry| entry.parse().unwrap());
    options_with(format, |it| it.column_encodings = entries.collect())
}

fn keyed_by(format: Format, column: &str) -> Options {
    options_with(format, |it| it.primary_key = vec![column.to_owned()])
}

fn state(columns: &str, key: &str) -> String {
    format!(
        "({columns}, _version UInt64, _deleted UInt8) ENGINE ReplacingMergeTree(_version, _deleted) ORDER BY {key}"
    )
}

fn sums(columns: &str, key: &str) -> String {
    format!("({columns}, _sign Int8) ENGINE CollapsingMergeTree(_sign) ORDER BY {key}")
}

fn history(columns: &str) -> String {
    format!("({columns}, _op String, _version UInt64) ENGINE MergeTree ORDER BY _version")
}

fn message(key: Value, value: Value) -> Message {
    let text = |json: Value| (!json.is_null()).then(|| json.to_string());
    (text(key), text(value))
}

/// A change from PostgreSQL, keyed by `id`.
fn debezium(op: &str, before: Value, after: Value) -> Message {
    let id = if after.is_null() {
        &before["id"]
    } else {
        &after["id"]
    };
    let key = if id.is_null() {
        Value::Null
    } else {
        json!({"id": id})
    };
    let source = json!({"connector": "postgresql", "db": "shop", "table": "things", "ts_ms": 1_700_000_000_000_u64});
    message(
        key,
        json!({"before": before, "after": after, "source": source, "op": op}),
    )
}

fn insert(row: Value) -> Message {
    debezium("c", Value::Null, row)
}

fn delete(row: Value) -> Message {
    debezium("d", row, Value::Null)
}

fn truncate() -> Message {
    debezium("t", Value::Null, Value::Null)
}

fn tombstone(id: u32) -> Message {
    message(json!({"id": id}), Value::Null)
}

/// Sets a field of the envelope's `source`.
fn from_source((key, value): Message, name: &str, fact: Value) -> Message {
    let mut value: Value = serde_json::from_str(&value.unwrap()).unwrap();
    value["source"][name] = fact;
    (key, Some(value.to_string()))
}

/// Adds Kafka Connect's wrapper, with these schemas for the fields beside `id`.
fn wrapped((key, value): Message, fields: Value) -> Message {
    let row = |name| json!({"type": "struct", "field": name, "fields": fields});
    let schema = json!({"type": "struct", "fields": [row("before"), row("after")]});
    (
        key,
        value.map(|payload| format!(r#"{{"schema":{schema},"payload":{payload}}}"#)),
    )
}

fn fixture(name: &str) -> Vec<Message> {
    let path = format!(
        "{}/tests/fixtures/changelogs/{name}.jsonl",
        env!("CARGO_MANIFEST_DIR")
    );
    let read = |line: &str| {
        let line: Value = serde_json::from_str(line).unwrap();
        let text = |part: &str| line[part].as_str().map(str::to_owned);
        (text("key"), text("value"))
    };
    std::fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(read)
        .collect()
}

fn record_of((key, value): &Message) -> Record<'_> {
    Record {
        key: key.as_deref().map(str::as_bytes),
        value: value.as_deref().map(str::as_bytes),
        ..super::record("")
    }
}

/// A topic's way into a table `t` on the real server.
struct Pipe {
    database: Database,
    encoder: Encoder,
    rows: Rows,
    partition: i32,
    offset: i64,
}

impl Pipe {
    fn new(definition: &str, options: Options) -> Self {
        let database = Database::new();
        database.sql(&format!("CREATE TABLE t {definition}"));
        let plan = Plan::new(Arc::new(database.describe()), &options).unwrap();
        Self {
            database,
            rows: Rows::new(&plan),
            encoder: Encoder::new(Arc::new(plan)),
            partition: 0,
            offset: 0,
        }
    }

    /// As after a restart with other settings.
    fn restart(&mut self, options: Options) {
        self.flush();
        let plan = Plan::new(Arc::new(self.database.describe()), &options).unwrap();
        self.rows = Rows::new(&plan);
        self.encoder = Encoder::new(Arc::new(plan));
    }

    fn try_send(&mut self, message: &Message) -> Result<usize, Box<BadRecord>> {
        let (partition, offset) = (self.partition, self.offset);
        self.offset += 1;
        let record = Record {
            partition,
            offset,
            ..record_of(message)
        };
        self.encoder.encode(&record, &mut self.rows)
    }

    #[track_caller]
    fn send(&mut self, messages: &[Message]) -> &mut Self {
        for message in messages {
            if let Err(bad) = self.try_send(message) {
                panic!("{bad}\n{message:?}");
            }
        }
        self
    }

    /// Requires a refusal whose cause and cure have these words.
    #[track_caller]
    fn refuse(&mut self, message: &Message, cause: &str, cure: &str) -> Box<BadRecord> {
        let bad = self.try_send(message).expect_err(cause);
        assert!(
            bad.to_string().contains(cause) && bad.cure().contains(cure),
            "{bad}. {}",
            bad.cure()
        );
        bad
    }

    fn flush(&mut self) {
        let plan = self.encoder.plan();
        let rows = std::mem::replace(&mut self.rows, Rows::new(plan));
        if !rows.is_empty() {
            self.database
                .insert(plan, &plan.seal(vec![rows]), "")
                .unwrap();
        }
    }

    fn lines(&mut self, select: &str) -> Vec<String> {
        self.flush();
        self.database.lines(select)
    }

    /// These columns of the live rows, in order.
    fn live(&mut self, columns: &str) -> Vec<String> {
        self.lines(&format!("SELECT {columns} FROM t FINAL ORDER BY ALL"))
    }

    /// These columns of a history's rows, in order.
    fn changes(&mut self, columns: &str) -> Vec<String> {
        self.lines(&format!("SELECT {columns} FROM t ORDER BY _version"))
    }
}
