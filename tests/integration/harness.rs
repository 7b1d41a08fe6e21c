//! The other tests' instruments can see what they are there to see.

use std::process::Command;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::support::process::Process;
use crate::support::workloads::events::{self, Audit, Tally};
use crate::support::{
    ClickHouse, Fault, Network, Sandbox, Server, Side, Step, wait_for, wait_until_equal,
};

fn insert(ids: &[u64]) -> String {
    let rows: String = ids.iter().map(|&id| events::record(id)).collect();
    format!("INSERT INTO events FORMAT JSONEachRow {rows}")
}

#[test]
fn the_audit_counts_lost_doubled_and_uncommitted_events() {
    let sandbox = Sandbox::with(&["events"]);
    sandbox.sql(&insert(&[0, 10, 10, 21, 30]));

    let tally = |lost, doubled, wrong| Tally {
        lost,
        doubled,
        wrong,
    };
    let expected = Audit {
        table: tally(3, 1, 2),
        view: tally(2, 2, 1),
    };
    assert_eq!(events::audit(&sandbox, &[0, 1, 10, 20, 40]), expected);
    sandbox.assert_events([0, 10, 10, 21, 30]);
}

#[test]
#[should_panic(expected = "has crashed: thread 'main' panicked at a.rs:1:1: the cause")]
fn a_panic_fails_a_test_that_never_looks_at_the_process() {
    let script = r#"printf "thread 'main' panicked at a.rs:1:1:\nthe cause\n" >&2"#;
    let mut process = Process::spawn("sh", Command::new("sh").args(["-c", script]));
    wait_for("it to end", || process.exit_status());
}

#[test]
fn reading_back_leaves_out_aborted_transactions() {
    let sandbox = Sandbox::with(&[]);
    let topic = sandbox.topic("events", 1);
    let producer = topic.transactional_producer();
    producer.begin().unwrap();
    producer.send_events(0..2);
    producer.abort().unwrap();
    producer.begin().unwrap();
    producer.send_events(2..4);
    producer.commit().unwrap();

    wait_until_equal("both markers", [6], || topic.ends());
    wait_until_equal("the ids", [2, 3], || topic.read_event_ids());
}

#[test]
fn a_cut_request_is_not_applied_and_one_with_a_cut_answer_is() {
    let mut server = Server::clickhouse();
    let sandbox = Sandbox::on_clickhouse(&server.url(), &["events"]);
    let network = Network::new(&sandbox);
    let url = format!("http://{}", network.clickhouse.address);
    let proxied = ClickHouse::new(&url, &sandbox.name);

    for (id, side) in [(1, Side::Request), (2, Side::Answer)] {
        let trap = network.trap(Step::Query, side, Fault::Cut);
        assert!(proxied.try_bytes(&insert(&[id])).is_err());
        assert!(trap.has_sprung());
    }
    proxied.sql(&insert(&[3]));

    server.kill();
    server.restart();
    sandbox.assert_events([2, 3]);
}

#[test]
fn a_commit_passes_through_the_kafka_proxy_and_can_be_held() {
    let sandbox = Sandbox::with(&[]);
    let topic = sandbox.topic("events", 1);
    let network = Network::new(&sandbox);
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", network.kafka.address.to_string())
        .set("group.id", &sandbox.name)
        .create()
        .unwrap();
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(&topic.name, 0, Offset::Offset(7))
        .unwrap();
    topic.commit(0, 3, "by hand");
    assert_eq!(topic.metadata(), ["by hand"]);

    let commit = network.hold(Step::Advance, Side::Request);
    consumer.commit(&list, CommitMode::Async).unwrap();
    commit.wait();
    assert_eq!(topic.committed(), [3]);
    commit.release();
    commit.wait_for_answer();
    assert_eq!(topic.committed(), [7]);
}
