//! Events that a producer sends more than once.

use std::ops::Range;

use rdkafka::message::{Header, OwnedHeaders};
use serde_json::{Value, json};

use crate::support::{
    Network, Sandbox, Side, Step, Topic, assert_mentions, wait_until, wait_until_equal,
    workloads::events,
};

const DROPPED: &str = "weir_duplicates_dropped_total";

/// With the id in the key and in a header too, to partition `id % partitions`.
fn send(topic: &Topic, ids: Range<u64>, value_of: impl Fn(u64) -> String) {
    let producer = topic.producer();
    for id in ids {
        let (name, value) = (id.to_string(), value_of(id));
        let header = Header {
            key: "id",
            value: Some(&name),
        };
        let record = producer.record((id % topic.partitions as u64) as i32);
        let record = record.key(name.as_bytes()).payload(value.as_bytes());
        producer.send_record(record.headers(OwnedHeaders::new().insert(header)));
    }
    producer.flush();
}

/// Each step needs a window that the process at work has not filled by delivering.
fn survives_a_kill_and_a_rebalance(
    by: &str,
    table: &str,
    format: &str,
    value_of: fn(u64) -> String,
) {
    let sandbox = Sandbox::with(&[table]);
    let topic = sandbox.topic("events", 2);
    let launch = (sandbox.weir(&topic, table))
        .set("WEIR_FORMAT", format)
        .set("WEIR_DEDUP_BY", by)
        .set("WEIR_DEDUP_WINDOW", 50);
    send(&topic, 0..200, value_of);
    launch.drain();

    // The successor rebuilds a batch whose duplicates repeat records from before it.
    send(&topic, 160..220, value_of);
    let network = Network::new(&sandbox);
    let stored = network.hold(Step::Insert, Side::Answer);
    let mut weir = launch
        .through(&network)
        .set("WEIR_BATCH_MAX_WAIT", "1s")
        .start();
    stored.wait();
    weir.kill();
    let mut first = launch.start();
    topic.wait_until_drained();
    first.wait_for_metric(DROPPED, &[("topic", &topic.name)], 40);

    let mut second = launch.start();
    wait_until_equal("an even share", [1, 1], || {
        [&mut first, &mut second].map(|it| it.partitions().len())
    });
    send(&topic, 200..240, value_of);
    second.wait_for_metric(DROPPED, &[], 10);
    first.wait_for_metric(DROPPED, &[], 50);
    topic.wait_until_drained();
    sandbox.assert_ids(table, 0..240);
}

fn change(op: &str, lsn: u64, id: u64) -> String {
    let source = json!({"connector": "postgresql", "lsn": lsn, "txId": 9});
    let row = if op == "d" { "before" } else { "after" };
    json!({"op": op, row: {"id": id}, "source": source, "ts_ms": fastrand::u32(..)}).to_string()
}

#[test]
fn by_key() {
    survives_a_kill_and_a_rebalance("key", "events", "json", events::record);
}

#[test]
fn by_field() {
    survives_a_kill_and_a_rebalance("field:id", "events", "json", events::record);
}

#[test]
fn by_source_position() {
    let copied = |id| change("c", id / 7, id);
    survives_a_kill_and_a_rebalance("source-position", "order_history", "debezium", copied);
}

/// As Debezium's EventRouter writes it, with and without the wrapper.
fn outbox_event(id: u64) -> String {
    let payload = json!({"order": id, "total": 1.5, "customer": {"city": "Oslo"}}).to_string();
    let schema = json!({"type": "string", "optional": true, "name": "io.debezium.data.Json"});
    match id % 3 {
        0 => Value::from(payload).to_string(),
        _ => format!(
            r#"{{"schema":{schema},"payload":{}}}"#,
            Value::from(payload)
        ),
    }
}

#[test]
fn by_header() {
    let in_string = |id| Value::from(events::record(id)).to_string();
    survives_a_kill_and_a_rebalance("header:id", "events", "json", in_string);
}

#[test]
fn the_outbox_example_counts_each_event_once_and_needs_its_header() {
    let sandbox = Sandbox::with(&["outbox"]);
    sandbox.sql("ALTER TABLE order_events ADD COLUMN _topic String, ADD COLUMN _partition Int32, ADD COLUMN _offset Int64");
    let topic = sandbox.topic("outbox", 1);
    let launch = (sandbox.weir(&topic, "order_events"))
        .set("WEIR_DEDUP_BY", "header:id")
        .set("WEIR_DEDUP_WINDOW", 10)
        .set("WEIR_COLUMN_MAP", "order_id=order,city=customer.city");
    send(&topic, 0..20, outbox_event);
    send(&topic, 10..20, outbox_event);
    topic.send(0, &[outbox_event(99)]);
    let mut weir = launch.start();
    let blocked = weir.wait_until_blocked(&topic, 0, "bad_record");
    assert_mentions(&blocked.message, &["offset 30", "WEIR_DEDUP_BY=header:id"]);
    weir.wait_for_metric(DROPPED, &[], 10);
    weir.stop();
    let check = launch.args(&["check"]).run();
    assert_mentions(&check.stdout, &["WEIR_DEDUP_BY=header:id"]);

    // Retention cuts into the next window, and 12 is then new again.
    topic.delete_before(0, 23);
    send(&topic, 19..21, outbox_event);
    send(&topic, 12..13, outbox_event);
    launch.assign(blocked.setting("WEIR_SKIP")).drain();
    let events = "SELECT count(), uniqExact(order_id), countIf(event_id = toString(order_id)) FROM order_events";
    assert_eq!(sandbox.sql(events), "22\t21\t22");
    assert_eq!(
        sandbox.sql("SELECT city, sum(total) FROM totals_by_city GROUP BY city"),
        "Oslo\t33"
    );
    launch.args(&["verify"]).run().expect_code(0);

    // Retention that passes the committed offset is a gap, whatever the warm-up finds.
    send(&topic, 30..35, outbox_event);
    topic.delete_before(0, 36);
    let gap = launch.start().wait_until_blocked(&topic, 0, "gap");
    assert_eq!(gap.offset, Some(34));
}

#[test]
fn a_resent_tombstone_or_truncate_removes_nothing_that_came_after_it() {
    let sandbox = Sandbox::with(&["orders"]);
    let topic = sandbox.topic("orders", 1);
    let log = [
        (1, Some(change("c", 1, 1))),
        (0, Some(change("t", 2, 0))),
        (2, Some(change("c", 3, 2))),
        (2, Some(change("d", 4, 2))),
        (2, None),
        (2, Some(change("c", 5, 2))),
    ];
    let producer = topic.producer();
    for (id, value) in [&log[..], &log[4..], &log[1..]].concat() {
        let key = json!({"id": id}).to_string();
        let mut record = producer.record(0).key(key.as_bytes());
        record.payload = value.as_deref().map(str::as_bytes);
        producer.send_record(record);
    }
    producer.flush();
    (sandbox.weir(&topic, "orders"))
        .set("WEIR_FORMAT", "debezium")
        .set("WEIR_TRUNCATE", "apply")
        .set("WEIR_DEDUP_BY", "source-position")
        .drain();
    assert_eq!(sandbox.sql("SELECT id FROM orders FINAL"), "2");
}

#[test]
fn windows_that_outgrow_their_memory_block() {
    let sandbox = Sandbox::with(&[]);
    sandbox.sql("CREATE TABLE ids (id UInt64) ENGINE MergeTree ORDER BY id");
    let topic = sandbox.topic("ids", 2);
    let launch = (sandbox.weir(&topic, "ids"))
        .set("WEIR_MEMORY_LIMIT", "64MiB")
        .set("WEIR_DEDUP_BY", "field:id");
    let refusal = launch
        .set("WEIR_DEDUP_WINDOW", 400_000)
        .run()
        .expect_code(2);
    assert_mentions(&refusal.log, &["WEIR_DEDUP_WINDOW", "WEIR_MEMORY_LIMIT"]);
    for (by, format) in [("source-position", "canal"), ("key", "debezium")] {
        let unfit = launch.set("WEIR_DEDUP_BY", by).set("WEIR_FORMAT", format);
        assert_mentions(&unfit.run().expect_code(2).log, &["WEIR_DEDUP_BY", format]);
    }

    let ids = Vec::from_iter((0..140_000).map(|id| format!(r#"{{"id":{id}}}"#)));
    (0..2).for_each(|partition| topic.send(partition, &ids));
    let mut weir = launch.set("WEIR_DEDUP_WINDOW", 200_000).start();
    wait_until("a window to be full", || {
        let mut stops = (0..2).filter_map(|partition| weir.blocked(&topic, partition));
        stops.any(|it| it.reason == "dedup_memory" && it.message.contains("WEIR_DEDUP_WINDOW"))
    });
    assert!(weir.metric("weir_memory_used_bytes", &[]) > 7e6);
    weir.stop();
    launch.set("WEIR_DEDUP_WINDOW", 1000).drain();
    assert_eq!(sandbox.count("ids"), 280_000);
}
