//! A source table's truncate, on its way through `weir run`.

use crate::support::{Launch, Network, Sandbox, Side, Step, Topic, assert_mentions};

const TRUNCATE: &str = r#"{"before":null,"after":null,"op":"t","source":{"db":"d","table":"t"}}"#;
const REPLACING: &str = "(id UInt64, v UInt64, gone UInt8) ENGINE = ReplacingMergeTree(v, gone)";
const COLLAPSING: &str = "(id UInt64, sign Int8) ENGINE = CollapsingMergeTree(sign)";
const LIVE_IDS: &str = "SELECT arraySort(groupArray(id)) FROM t FINAL";

fn insert(id: u64) -> String {
    format!(r#"{{"before":null,"after":{{"id":{id}}},"op":"c","source":{{"db":"d","table":"t"}}}}"#)
}

/// Inserts 1, truncates and inserts 2.
fn scene(table: &str, partitions: i32) -> (Sandbox, Topic, Launch) {
    let sandbox = Sandbox::with(&[]);
    sandbox.sql(&format!("CREATE TABLE t {table} ORDER BY id"));
    let topic = sandbox.topic("t", partitions);
    topic.send(0, &[insert(1), TRUNCATE.into(), insert(2)]);
    let launch = (sandbox.weir(&topic, "t"))
        .set("WEIR_FORMAT", "debezium")
        .set("WEIR_PRIMARY_KEY", "id")
        .set("WEIR_TRUNCATE", "apply");
    (sandbox, topic, launch)
}

#[test]
fn it_is_applied_in_order_and_survives_a_crash_before_its_commit() {
    let (sandbox, topic, launch) = scene(REPLACING, 1);
    let network = Network::new(&sandbox);
    let advances = [(); 2].map(|()| network.hold(Step::Advance, Side::Request));
    topic.commit(0, 0, "");
    advances[0].release();
    let mut weir = launch.through(&network).start();
    advances[1].wait();
    weir.kill();
    assert_eq!((topic.committed(), sandbox.count("t")), (vec![1], 0));

    launch.drain();
    assert_eq!(sandbox.sql(LIVE_IDS), "[2]");
    assert_eq!(topic.committed(), [3]);
}

#[test]
fn it_blocks_by_default_even_with_dead_letters_and_can_be_ignored() {
    let (sandbox, topic, launch) = scene(REPLACING, 1);
    let by_default = launch
        .unset("WEIR_TRUNCATE")
        .set("WEIR_ON_ERROR", "dead-letter");
    assert_mentions(
        &by_default.run_to_end().expect_code(3).log,
        &["WEIR_TRUNCATE"],
    );
    assert_eq!(topic.committed(), [1]);

    let mut weir = launch.set("WEIR_TRUNCATE", "ignore").start();
    weir.wait_for_metric(
        "weir_passed_records_total",
        &[("kind", "truncate_ignored")],
        1,
    );
    topic.wait_until_drained();
    assert_eq!(sandbox.sql(LIVE_IDS), "[1,2]");
}

#[test]
fn it_blocks_where_its_order_is_not_certain() {
    let (sandbox, topic, launch) = scene(REPLACING, 2);
    let blocked = launch.start().wait_until_blocked(&topic, 0, "truncate");
    assert_mentions(&blocked.message, &["2 partitions"]);
    assert_eq!(sandbox.sql(LIVE_IDS), "[1]");

    launch.assign(blocked.setting("WEIR_SKIP")).drain();
    assert_eq!(sandbox.sql(LIVE_IDS), "[1,2]");
}

#[test]
fn it_waits_for_a_column_that_tells_older_rows_and_for_views_to_go() {
    let (sandbox, topic, launch) = scene(COLLAPSING, 1);
    sandbox.sql("CREATE MATERIALIZED VIEW ids ENGINE = MergeTree ORDER BY id AS SELECT id FROM t");
    let mut weir = launch.start();
    assert_mentions(
        &weir.wait_until_blocked(&topic, 0, "truncate").message,
        &["_offset"],
    );
    sandbox.sql("ALTER TABLE t ADD COLUMN _offset UInt64");
    weir.wait_for_log("would keep the old rows");
    sandbox.sql("DROP VIEW ids");
    topic.wait_until_drained();
    assert_eq!(sandbox.sql(LIVE_IDS), "[2]");
}
