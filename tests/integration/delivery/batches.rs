//! The size and reach of inserts.

use crate::support::{Sandbox, Scene, Side, Step};

/// The rows and the Kafka partitions of each insert, in order. Merges must have been stopped.
fn inserts(sandbox: &Sandbox) -> Vec<(u64, u64)> {
    let parts = sandbox.sql(
        "SELECT count(), uniqExact(_partition) FROM traced_events GROUP BY _part \
         ORDER BY toUInt64(splitByChar('_', _part)[2])",
    );
    let pairs = parts.lines().filter_map(|line| line.split_once('\t'));
    let parsed = pairs.map(|(rows, reach)| (rows.parse().unwrap(), reach.parse().unwrap()));
    parsed.collect()
}

fn without_merges() -> Sandbox {
    let sandbox = Sandbox::with(&["traced_events"]);
    sandbox.sql("SYSTEM STOP MERGES traced_events");
    sandbox
}

#[test]
fn a_backlog_on_32_partitions_arrives_in_large_inserts_that_span_them() {
    const RECORDS: u64 = 1_200_000;
    let sandbox = without_merges();
    let topic = sandbox.topic("events", 32);
    topic.send_events(0..RECORDS);
    let _weir = sandbox.weir_with_defaults(&topic, "traced_events").start();
    topic.wait_until_drained();

    let inserts = inserts(&sandbox);
    // The last is smaller, as is one that a second of silence from the broker has ended.
    let large = inserts.iter().filter(|it| it.0 >= 100_000 && it.1 > 1);
    let rows: u64 = large.map(|it| it.0).sum();
    assert!(rows >= RECORDS * 3 / 4, "{inserts:?}");
    sandbox.assert_ids("traced_events", 0..RECORDS);
}

#[test]
fn a_batch_keeps_to_its_row_and_byte_limits() {
    // A row holds at least the 32 bytes of its numbers and times.
    for (limit, most_rows) in [
        ("WEIR_BATCH_MAX_ROWS=1000", 1000),
        ("WEIR_BATCH_MAX_BYTES=64KiB", 2048),
    ] {
        let sandbox = without_merges();
        let topic = sandbox.topic("events", 2);
        topic.send_events(0..10_000);
        sandbox.weir(&topic, "traced_events").assign(limit).drain();
        let inserts = inserts(&sandbox);
        assert!(inserts.iter().all(|it| it.0 <= most_rows), "{inserts:?}");
        sandbox.assert_ids("traced_events", 0..10_000);
    }
}

#[test]
fn a_backfill_may_span_more_table_partitions_than_an_insert_normally_can() {
    let sandbox = Sandbox::with(&[]);
    sandbox.sql("CREATE TABLE t (id UInt64) ENGINE = MergeTree PARTITION BY id ORDER BY id");
    let topic = sandbox.topic("events", 2);
    topic.send_events(0..250);
    sandbox.weir(&topic, "t").drain();
    sandbox.assert_ids("t", 0..250);
}

#[test]
fn a_crashed_batch_over_hundreds_of_partitions_is_finished_once() {
    let scene = Scene::in_sandbox(Sandbox::with(&["events"]), "events", 300, 3000);
    scene.crash_at(Step::Insert, Side::Answer);
    scene.launch.drain();
    scene.sandbox.assert_events(0..3000);
}
