//! Setting bad records aside.

use rdkafka::message::{Header, OwnedHeaders};

use crate::support::{
    Launch, Network, Sandbox, Side, Step, Topic, assert_mentions, workloads::events,
};

const BAD: &str = r#"{"id":"gg"}"#;
const OFFSETS: &str =
    "SELECT groupArray(offset) FROM (SELECT * FROM weir_dead_letters ORDER BY offset)";

fn with_dead_letters(sandbox: &Sandbox, topic: &Topic, table: &str) -> Launch {
    let launch = sandbox.weir(topic, table);
    launch.set("WEIR_ON_ERROR", "dead-letter")
}

/// Events 0 to 9, with a bad record at offset 5.
fn topic_with_a_bad_record(sandbox: &Sandbox) -> Topic {
    let topic = sandbox.topic("events", 1);
    topic.send_events(0..5);
    topic.send(0, &[BAD]);
    topic.send_events(5..10);
    topic
}

#[test]
fn a_dead_letter_keeps_the_raw_record_and_the_error() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = topic_with_a_bad_record(&sandbox);
    let header = Header {
        key: "source",
        value: Some("shop"),
    };
    let producer = topic.producer();
    let record = producer.record(0).payload(b"\xff\x00{").key(b"\xfe\x01");
    producer.send_record(record.headers(OwnedHeaders::new().insert(header)));
    producer.flush();

    let mut weir = with_dead_letters(&sandbox, &topic, "events").start();
    topic.wait_until_drained();
    weir.wait_for_metric("weir_dead_letters_total", &[("topic", &topic.name)], 2);
    sandbox.assert_events(0..10);
    assert_eq!(sandbox.sql(OFFSETS), "[5,11]");

    let read = |columns: &str, offset: i64| {
        sandbox.sql(&format!(
            "SELECT {columns} FROM weir_dead_letters WHERE offset = {offset}"
        ))
    };
    let (name, database) = (&topic.name, &sandbox.name);
    assert_eq!(
        read("topic, partition, value, target, consumer_group", 5),
        format!("{name}\t0\t{BAD}\t{database}.events\t{database}")
    );
    assert_mentions(&read("error", 5), &["id", "gg", "UInt64"]);
    assert_eq!(read("hex(key), hex(value)", 11), "FE01\tFF007B");
    assert_mentions(&read("headers", 11), &["source", "shop"]);
}

#[test]
fn no_dead_letter_table_is_made_until_one_is_needed_and_it_can_be_named() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 1);
    topic.send_events(0..5);
    let launch = with_dead_letters(&sandbox, &topic, "events");
    let launch = launch.set("WEIR_DEAD_LETTER_TABLE", "set aside");
    launch.drain();
    assert_eq!(sandbox.number("EXISTS `set aside`"), 0);

    topic.send(0, &[BAD]);
    launch.drain();
    assert_eq!(sandbox.sql("SELECT value FROM `set aside`"), BAD);
}

#[test]
fn a_record_with_one_bad_row_is_set_aside_whole() {
    let sandbox = Sandbox::with(&["events"]);
    sandbox.sql("ALTER TABLE events ADD CONSTRAINT lucky CHECK id % 100 != 13");
    let topic = sandbox.topic("events", 1);
    topic.send_events(0..20);
    let [good, unlucky] = [112, 113].map(events::record);
    topic.send(
        0,
        &[format!("[{good},{BAD}]"), format!("[{good},{unlucky}]")],
    );

    with_dead_letters(&sandbox, &topic, "events").drain();
    sandbox.assert_events((0..20).filter(|id| *id != 13));
    assert_eq!(sandbox.sql(OFFSETS), "[13,20,21]");
    assert_eq!(
        sandbox.count("weir_dead_letters WHERE error LIKE '%lucky%'"),
        2
    );
}

#[test]
fn a_crash_after_either_insert_leaves_each_row_and_each_dead_letter_once() {
    for finished in 0..2 {
        let sandbox = Sandbox::with(&["events"]);
        // The constraint's dead letter has to come out the same when the batch is rebuilt.
        sandbox.sql("ALTER TABLE events ADD CONSTRAINT lucky CHECK id != 7");
        let topic = topic_with_a_bad_record(&sandbox);
        let launch = with_dead_letters(&sandbox, &topic, "events");
        let network = Network::new(&sandbox);
        let answers = [(); 2].map(|()| network.hold(Step::Insert, Side::Answer));
        answers[..finished].iter().for_each(|it| it.release());
        let mut weir = launch.through(&network).start();
        answers[finished].wait();
        weir.kill();

        launch.drain();
        sandbox.assert_events((0..10).filter(|id| *id != 7));
        assert_eq!(sandbox.sql(OFFSETS), "[5,8]");
    }
}

#[test]
fn a_schema_mistake_blocks_instead_of_draining_the_topic() {
    let sandbox = Sandbox::with(&["traced_events"]);
    sandbox.sql("ALTER TABLE traced_events DROP COLUMN amount");
    sandbox.sql("ALTER TABLE traced_events ADD COLUMN amount UUID");
    let topic = sandbox.topic("events", 1);
    topic.send_events(0..1000);
    let launch = with_dead_letters(&sandbox, &topic, "traced_events");
    let mut weir = launch.set("WEIR_DEAD_LETTER_MAX_COUNT", 5).start();

    let blocked = weir.wait_until_blocked(&topic, 0, "dead_letter_limit");
    assert_mentions(&blocked.message, &["WEIR_DEAD_LETTER_MAX", "UUID"]);
    topic.wait_for_committed(&[5]);
    assert_eq!(sandbox.sql(OFFSETS), "[0,1,2,3,4]");

    sandbox.sql("DROP TABLE traced_events");
    sandbox.load("traced_events");
    topic.wait_until_drained();
    sandbox.assert_ids("traced_events", 5..1000);
    assert_eq!(sandbox.count("weir_dead_letters"), 5);
}

#[test]
fn bad_records_above_the_count_block_only_above_the_share_too() {
    for (share, code) in [("1%", 0), ("0.1%", 3)] {
        let sandbox = Sandbox::with(&["events"]);
        let topic = sandbox.topic("events", 1);
        let producer = topic.producer();
        for first in (0..5000).step_by(500) {
            producer.send_events(first..first + 500);
            producer.send(0, BAD);
        }
        producer.flush();
        with_dead_letters(&sandbox, &topic, "events")
            .set("WEIR_DEAD_LETTER_MAX_COUNT", 2)
            .set("WEIR_DEAD_LETTER_MAX_SHARE", share)
            .run_to_end()
            .expect_code(code);
        let accounted = sandbox.count("events") + sandbox.count("weir_dead_letters");
        assert_eq!(topic.committed(), [accounted as i64]);
    }
}

#[test]
fn a_dead_letter_table_that_cannot_be_made_is_named_and_nothing_unwritten_is_committed() {
    let sandbox = Sandbox::with(&["traced_events"]);
    sandbox.set_window("traced_events", 1000);
    let topic = topic_with_a_bad_record(&sandbox);
    let launch = with_dead_letters(&sandbox, &topic, "traced_events");
    let exit = launch.as_reader_writer().run_to_end().expect_code(3);
    assert_mentions(&exit.log, &["weir_dead_letters"]);
    assert!(topic.committed()[0] <= 5);

    launch.drain();
    sandbox.assert_ids("traced_events", 0..10);
    assert_eq!(sandbox.sql(OFFSETS), "[5]");
}

#[test]
fn skip_sets_aside_the_named_records_and_no_other() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = topic_with_a_bad_record(&sandbox);
    topic.send(0, &[BAD]);
    let (launch, name) = (sandbox.weir(&topic, "events"), &topic.name);

    let one = launch.set("WEIR_SKIP", format!("{name}/0/5,{name}/1/11"));
    one.run_to_end().expect_code(3);
    assert_eq!(topic.committed(), [11]);
    assert_eq!(sandbox.sql(OFFSETS), "[5]");

    let both = launch.set("WEIR_SKIP", format!("{name}/0/5,{name}/0/11"));
    both.drain();
    assert_eq!(sandbox.sql(OFFSETS), "[5,11]");
    sandbox.assert_events(0..10);
}

#[test]
fn a_record_on_which_a_constraint_throws_is_found() {
    let sandbox = Sandbox::with(&["messages"]);
    sandbox.sql("ALTER TABLE messages ADD CONSTRAINT numeric CHECK toUInt32(message) >= 0");
    let topic = sandbox.topic("messages", 2);
    let record = |number: u32| match number {
        37 => r#"{"message":"x"}"#.to_owned(),
        _ => format!(r#"{{"message":"{number}"}}"#),
    };
    topic.send(0, &Vec::from_iter((0..50).map(record)));
    topic.send(1, &Vec::from_iter((50..100).map(record)));

    sandbox.weir(&topic, "messages").run_to_end().expect_code(3);
    assert_eq!(topic.committed(), [37, 50]);
    with_dead_letters(&sandbox, &topic, "messages").drain();
    assert_eq!(sandbox.sql(OFFSETS), "[37]");
    let stored = sandbox.sql("SELECT count(), uniqExact(message) FROM messages");
    assert_eq!(stored, "99\t99");
}

#[test]
fn skip_sets_aside_a_record_that_only_the_server_would_refuse() {
    let sandbox = Sandbox::with(&["messages"]);
    sandbox.sql("ALTER TABLE messages ADD COLUMN id UInt64 MATERIALIZED toUInt64(message)");
    let topic = sandbox.topic("messages", 1);
    topic.send(
        0,
        &["0", "x", "1"].map(|it| format!(r#"{{"message":"{it}"}}"#)),
    );
    let launch = sandbox.weir(&topic, "messages");
    launch
        .set("WEIR_SKIP", format!("{}/0/1", topic.name))
        .drain();
    sandbox.assert_ids("messages", 0..2);
    assert_eq!(sandbox.sql(OFFSETS), "[1]");
}
