//! A snapshot and an archive in files, followed by the changelog that updates and deletes them.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::support::workloads::history::{folder_of, gzip};
use crate::support::{Launch, Sandbox, Topic, assert_mentions};

const PLACED_AT: &str = "2026-01-05T09:30:00Z";
const SNAPSHOT_MS: u64 = 1_767_605_400_000;

/// A source table, whose changes Debezium has written without schemas.
struct Source {
    /// The amount of each order, in cents.
    orders: BTreeMap<u64, u16>,
    /// Each with its key.
    changes: Vec<(u64, Value)>,
    rng: fastrand::Rng,
}

impl Source {
    fn new() -> Self {
        Self {
            orders: (0..300).map(|id| (id, 100 * id as u16)).collect(),
            changes: Vec::new(),
            rng: fastrand::Rng::with_seed(8),
        }
    }

    /// A whole amount has four digits, which could pass for base64.
    fn snapshot(&self) -> Vec<u8> {
        let row = |(id, cents): (&u64, &u16)| {
            let amount = match cents % 100 {
                0 => format!("{:04}", cents / 100),
                rest => format!("{}.{rest:02}", cents / 100),
            };
            let row = json!({"id": id, "status": "new", "amount": amount, "placed_at": PLACED_AT});
            format!("{row}\n")
        };
        self.orders.iter().map(row).collect::<String>().into()
    }

    /// One a second.
    fn change(&mut self, count: usize) {
        for _ in 0..count {
            let id = self.rng.u64(..400);
            let row = |cents: u16| {
                let amount = STANDARD.encode(cents.to_be_bytes());
                json!({"id": id, "status": "new", "amount": amount, "placed_at": PLACED_AT})
            };
            let before = self.orders.remove(&id);
            let after = (before.is_none() || self.rng.u8(..3) > 0).then(|| self.rng.u16(..30_000));
            self.orders.extend(after.map(|cents| (id, cents)));
            let op = match (before, after) {
                (None, _) => "c",
                (_, None) => "d",
                _ => "u",
            };
            let time = SNAPSHOT_MS + 1000 * self.changes.len() as u64;
            let source =
                json!({"connector": "mysql", "db": "shop", "table": "orders", "ts_ms": time});
            let change = json!({"op": op, "before": before.map(row), "after": after.map(row), "source": source});
            self.changes.push((id, change));
        }
    }

    fn produce(&self, topic: &Topic, first: usize) {
        let producer = topic.producer();
        for (id, change) in &self.changes[first..] {
            let (key, value) = (json!({"id": id}).to_string(), change.to_string());
            let record = || {
                producer
                    .record(*id as i32 % topic.partitions)
                    .key(key.as_bytes())
            };
            producer.send_record(record().payload(value.as_bytes()));
            if change["op"] == "d" {
                producer.send_record(record());
            }
        }
        producer.flush();
    }

    fn archive(&self, changes: std::ops::Range<usize>) -> Vec<u8> {
        let lines = self.changes[changes]
            .iter()
            .map(|(_, change)| format!("{change}\n"));
        gzip(lines.collect::<String>())
    }

    #[track_caller]
    fn assert_equals(&self, sandbox: &Sandbox, rows: &str) {
        let expected = self
            .orders
            .iter()
            .map(|(id, cents)| format!("{id}\t{cents}"));
        let found = sandbox.sql(&format!(
            "SELECT id, toInt64(amount * 100) FROM {rows} ORDER BY id"
        ));
        assert_eq!(Vec::from_iter(found.lines()), Vec::from_iter(expected));
    }
}

fn launch(sandbox: &Sandbox, topic: &Topic, table: &str, history: String) -> Launch {
    (sandbox.weir(topic, table).set("WEIR_HISTORY", history))
        .set("WEIR_FORMAT", "debezium")
        .set("WEIR_PRIMARY_KEY", "id")
        .set("WEIR_COLUMN_ENCODINGS", "amount=decimal:2")
        .set("WEIR_HISTORY_SPLIT_BYTES", "4KiB")
}

/// The worked example of docs/guides/history.md.
#[test]
fn a_snapshot_an_archive_and_the_topic_end_equal_to_the_source() {
    let (sandbox, mut source) = (Sandbox::with(&["order_backfill"]), Source::new());
    let snapshot = source.snapshot();
    source.change(900);
    let (_folder, path) = folder_of(&[
        ("snapshot.jsonl", snapshot),
        ("changes-9.gz", source.archive(0..300)),
        ("changes-10.gz", source.archive(300..600)),
    ]);
    let topic = sandbox.topic("orders", 2);
    source.produce(&topic, 300);
    let history = format!("{path}/snapshot.jsonl,{path}/changes-*.gz");
    let launch =
        launch(&sandbox, &topic, "orders", history).set("WEIR_HISTORY_TIME_FIELD", "source.ts_ms");
    let mixed = launch.set("WEIR_HISTORY", &path).run().expect_code(2);
    assert_mentions(&mixed.log, &["as two entries"]);
    launch.drain();
    source.assert_equals(&sandbox, "orders FINAL");
    assert_eq!(sandbox.count("order_origins"), 2);
}

/// The topic's very first offset beats the snapshot's last line, and sums cancel its rows.
#[test]
fn a_changelog_updates_and_deletes_the_rows_of_a_snapshot() {
    let mut source = Source::new();
    let (_folder, path) = folder_of(&[("snapshot.jsonl", source.snapshot())]);
    source.change(200);
    let sandbox = Sandbox::with(&[]);
    let topic = sandbox.topic("orders", 2);
    source.produce(&topic, 0);
    let run = |table: &str, rest: &str| {
        sandbox.sql(&format!(
            "CREATE TABLE {table} (id Int64, amount Decimal(12, 2), {rest}"
        ));
        let launch = launch(&sandbox, &topic, table, path.clone());
        let launch = launch.set("WEIR_GROUP", format!("{}_{table}", sandbox.name));
        launch.set("WEIR_SWITCH_AT", "0:0,1:0").run_to_end()
    };
    let replacing =
        "_version UInt64, _deleted UInt8) ENGINE = ReplacingMergeTree(_version, _deleted)";
    run("state", &format!("{replacing} ORDER BY id")).expect_code(0);
    source.assert_equals(&sandbox, "state FINAL");
    run(
        "sums",
        "_sign Int8) ENGINE = CollapsingMergeTree(_sign) ORDER BY id",
    )
    .expect_code(0);
    let summed =
        "(SELECT id, sum(amount * _sign) AS amount FROM sums GROUP BY id HAVING sum(_sign) = 1)";
    source.assert_equals(&sandbox, summed);

    // Its highest offset is that of a row which is left, so a later delete would count again.
    let row = br#"{"id":1,"amount":"1.00","_partition":0,"_offset":0}"#;
    let (_folder, placed) = folder_of(&[("snapshot.jsonl", row.into())]);
    let by_offsets = launch(&sandbox, &topic, "sums", placed).set("WEIR_START", "earliest");
    assert_mentions(&by_offsets.run().expect_code(2).log, &["keeps sums"]);

    // All rows of the snapshot would share the key '', and no change would find them.
    let by_key = run(
        "by_key",
        &format!("_key String, {replacing} ORDER BY (id, _key)"),
    );
    assert_mentions(&by_key.expect_code(3).log, &["the line does not tell _key"]);
}

#[test]
fn changes_out_of_order_at_the_cut_leave_the_newest_row() {
    let sandbox = Sandbox::with(&[]);
    sandbox.sql(
        "CREATE TABLE state (id Int64, status String, _version UInt256, _deleted UInt8) \
         ENGINE = ReplacingMergeTree(_version, _deleted) ORDER BY id",
    );
    let change = |op: &str, id: u64, status: &str, second: u64| {
        let source = json!({"connector": "mysql", "file": "log.1", "pos": second, "row": 0, "ts_ms": second});
        let row = json!({"id": id, "status": status});
        let (before, after) = if op == "d" {
            (row, Value::Null)
        } else {
            (Value::Null, row)
        };
        (
            id,
            json!({"op": op, "before": before, "after": after, "source": source}),
        )
    };
    let mut source = Source::new();
    source.changes = vec![
        change("c", 3, "old", 90),
        change("u", 3, "new", 91),
        change("c", 3, "old", 90),
        change("c", 4, "live", 101),
        // Its tombstone has no time, and must not outlast the row that the files bring after it.
        change("d", 2, "gone", 98),
        change("c", 2, "back", 99),
    ];
    let topic = sandbox.topic("orders", 1);
    source.produce(&topic, 0);
    let (_folder, path) = folder_of(&[("changes.gz", source.archive(0..6))]);
    (launch(&sandbox, &topic, "state", path).set("WEIR_VERSION_SOURCE", "source-position"))
        .set("WEIR_HISTORY_TIME_FIELD", "source.ts_ms")
        .set("WEIR_SWITCH_AT", "1970-01-01T00:01:40Z")
        .drain();
    let rows = sandbox.sql("SELECT id, status FROM state FINAL ORDER BY id");
    assert_eq!(rows, "2\tback\n3\tnew\n4\tlive");
}
