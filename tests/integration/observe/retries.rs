//! Which system the retry metrics blame for a failed step.

use std::fs;

use crate::support::workloads::history::{folder_of, lines};
use crate::support::{Network, Sandbox, Scene, Side, Step, Weir, wait_until};

#[track_caller]
fn wait_for_retry(weir: &mut Weir, cause: &str, error: &str) {
    let labels = [("cause", cause), ("error", error)];
    wait_until("the retry to count", || {
        weir.metric("weir_retry_errors_total", &labels) > 0.
    });
}

#[track_caller]
fn assert_not_blamed(weir: &mut Weir, cause: &str) {
    assert_eq!(weir.metric("weir_retries_total", &[("cause", cause)]), 0.);
}

#[test]
fn a_table_that_changes_during_a_rebuild_is_not_blamed_on_kafka() {
    let scene = Scene::new("events", 1);
    scene.crash_at(Step::Insert, Side::Request);
    // A rebuild inspects the table before it fetches the records, and again after.
    let (mut weir, fetch, _network) = scene.start_and_hold(Step::Fetch, Side::Answer);
    scene
        .sandbox
        .sql("ALTER TABLE events ADD COLUMN note String");
    fetch.release();
    wait_for_retry(&mut weir, "clickhouse", "table");
    assert_eq!(
        weir.metric("weir_retry_errors_total", &[("error", "reread")]),
        0.
    );
}

#[test]
fn a_file_that_a_rebuild_cannot_read_is_not_blamed_on_clickhouse() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 1);
    let (_folder, path) = folder_of(&[("old.jsonl", lines(0..30).into())]);
    let launch = (sandbox.weir(&topic, "events"))
        .set("WEIR_HISTORY", format!("rows:{path}/*.jsonl"))
        .set("WEIR_SWITCH_AT", "0:0");
    let network = Network::new(&sandbox);
    let announce = network.hold(Step::Announce, Side::Answer);
    let mut weir = launch.through(&network).start();
    announce.wait();
    weir.kill();

    fs::remove_file(format!("{path}/old.jsonl")).unwrap();
    let mut weir = launch.start();
    wait_for_retry(&mut weir, "files", "unreadable");
    assert_not_blamed(&mut weir, "clickhouse");
}

#[test]
fn kafka_failing_during_a_truncate_is_not_blamed_on_clickhouse() {
    let sandbox = Sandbox::with(&[]);
    sandbox.sql(
        "CREATE TABLE t (id UInt64, v UInt64, gone UInt8) \
         ENGINE = ReplacingMergeTree(v, gone) ORDER BY id",
    );
    let topic = sandbox.topic("t", 1);
    let source = r#""source":{"db":"d","table":"t"}"#;
    let insert = format!(r#"{{"after":{{"id":1}},"op":"c",{source}}}"#);
    topic.send(0, &[insert, format!(r#"{{"op":"t",{source}}}"#)]);
    topic.commit_everywhere(0);
    let network = Network::new(&sandbox);
    let advance = network.hold(Step::Advance, Side::Answer);
    let mut weir = (sandbox.weir(&topic, "t").through(&network))
        .set("WEIR_FORMAT", "debezium")
        .set("WEIR_PRIMARY_KEY", "id")
        .set("WEIR_TRUNCATE", "apply")
        .start();

    // Both records are fetched by now, and the truncate begins once the row is committed.
    advance.wait();
    let outage = [(); 32].map(|()| network.hold(Step::Discover, Side::Request));
    advance.release();
    weir.wait_for_log(&format!("the truncate at {}/0/1 waits", topic.name));
    wait_for_retry(&mut weir, "kafka", "survey");
    assert_not_blamed(&mut weir, "clickhouse");

    drop(outage);
    topic.wait_until_drained();
    assert_eq!(sandbox.count("t"), 0);
}
