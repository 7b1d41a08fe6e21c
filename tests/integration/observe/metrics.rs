//! The values of the metrics, where they are hard to get right.

use crate::support::workloads::orders::{Change, SOURCE_LEAD_SECONDS, now_ms};
use crate::support::{
    Fault, Network, Sandbox, Side, Step, Weir, assert_mentions, wait_for, wait_until,
    wait_until_equal, workloads::events,
};

/// Of a partition, once the series is there.
fn gauge(weir: &mut Weir, name: &str, partition: i32) -> f64 {
    let (start, end) = (format!("{name}{{partition=\"{partition}\","), "} ");
    wait_for(&start, || {
        let (_, page) = weir.get("/metrics");
        let line = page.lines().find(|line| line.starts_with(&start))?;
        line.rsplit_once(end)?.1.parse().ok()
    })
}

#[track_caller]
fn assert_grows_from(weir: &mut Weir, name: &str, partition: i32, least: f64) {
    let first = wait_for(name, || {
        Some(gauge(weir, name, partition)).filter(|it| (least..least + 600.).contains(it))
    });
    wait_until("it to grow", || gauge(weir, name, partition) > first);
}

#[test]
fn lag_in_seconds_is_the_age_of_the_oldest_record_whatever_keeps_it_waiting() {
    const LAG: &str = "weir_lag_seconds";
    let [waiting, markers, idle, open] = [0, 1, 2, 3];
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 4);
    topic.commit_everywhere(0);
    let producer = topic.producer();
    for (value, age) in [(&*events::record(0), 7200), (r#"{"id":"gg"}"#, 3600)] {
        let record = producer.record(waiting).payload(value.as_bytes());
        producer.send_record(record.timestamp(now_ms() - age * 1000));
    }
    producer.flush();
    let transactions = topic.transactional_producer();
    transactions.begin().unwrap();
    transactions.send(markers, events::record(1));
    transactions.abort().unwrap();
    transactions.begin().unwrap();
    (2..5).for_each(|id| transactions.send(open, events::record(id)));
    transactions.flush();

    let network = Network::new(&sandbox);
    let outage = network.cut_clickhouse();
    let mut weir = sandbox.weir(&topic, "events").through(&network).start();
    assert_grows_from(&mut weir, LAG, waiting, 7200.);
    assert_grows_from(&mut weir, "weir_open_transaction_seconds", open, 0.);
    assert_eq!(gauge(&mut weir, "weir_open_transaction_offsets", open), 3.);
    assert_eq!(gauge(&mut weir, "weir_lag_records", markers), 2.);
    for partition in [markers, idle, open] {
        assert_eq!(gauge(&mut weir, LAG, partition), 0.);
    }
    wait_until("the outage to count", || {
        weir.metric("weir_retry_errors_total", &[("error", "unreachable")]) > 0.
    });
    assert_eq!(weir.get("/healthz").0, 200);
    let zero = format!("weir_dead_letters_total{{topic={:?}}} 0\n", topic.name);
    assert_mentions(&weir.get("/metrics").1, &[&zero]);

    drop(outage);
    transactions.commit().unwrap();
    topic.wait_for_committed(&[1, 2, 0, 4]);
    weir.wait_for_metric("weir_blocked_partitions", &[("reason", "bad_record")], 1);
    assert_grows_from(&mut weir, LAG, waiting, 3600.);
    weir.wait_for_metric("weir_open_transaction_offsets", &[], 0);
    weir.wait_for_metric(LAG, &[("partition", "3")], 0);
    weir.wait_for_metric("weir_partitions", &[("state", "free")], 3);
    assert!(weir.metric("weir_kafka_delay_seconds_sum", &[]) > 7200.);
    assert_eq!(weir.get("/healthz").0, 200);
}

#[test]
fn what_is_stored_is_counted_once_and_forgotten_with_its_topic() {
    let sandbox = Sandbox::with(&["orders", "signed_orders"]);
    let [kept, topic] = ["orders", "signed_orders"].map(|name| sandbox.topic(name, 1));
    kept.commit_everywhere(0);
    topic.commit_everywhere(0);
    let producer = topic.producer();
    let send = |op, id| Change::new(op, id).send(&producer, 0);
    let inserted: usize = (0..4).map(|id| send("c", id)).sum();
    // The second update and the second delete find no old row to take back.
    let updated = send("u", 0) + send("u", 8);
    let deleted = send("d", 1) + send("d", 9);
    producer.flush();

    let network = Network::new(&sandbox);
    let lost_answer = network.trap(Step::Insert, Side::Answer, Fault::Cut);
    let mut weir = (sandbox.weir(&topic, "{1}").through(&network))
        .set("WEIR_TOPICS", format!("^{}_(.*)", sandbox.name))
        .set("WEIR_FORMAT", "debezium")
        .set("WEIR_BATCH_MAX_ROWS", 10)
        .set("WEIR_BATCH_MAX_WAIT", "20s")
        .start();
    weir.wait_for_metric("weir_batches_resent_total", &[], 1);
    assert!(lost_answer.has_sprung());
    weir.wait_for_metric("weir_stored_rows_total", &[], 8);
    for (operation, expected) in [
        ("insert", [4, 4, inserted]),
        ("update", [2, 3, updated]),
        ("delete", [2, 1, deleted]),
    ] {
        for (what, count) in ["records", "rows", "bytes"].into_iter().zip(expected) {
            let name = format!("weir_stored_{what}_total");
            weir.wait_for_metric(&name, &[("operation", operation)], count as u32);
        }
    }
    for (name, labels, count) in [
        ("weir_records_total", &[][..], 8),
        ("weir_rows_total", &[], 8),
        ("weir_batch_rows_sum", &[], 8),
        ("weir_batches_sealed_total", &[("reason", "rows")], 1),
        ("weir_retry_errors_total", &[("cause", "insert")], 1),
        ("weir_insert_duration_seconds_count", &[], 1),
        ("weir_kafka_delay_seconds_count", &[], 1),
        ("weir_source_delay_seconds_count", &[], 1),
    ] {
        assert_eq!(weir.metric(name, labels), f64::from(count), "{name}");
    }
    let delays =
        ["source", "kafka"].map(|it| weir.metric(&format!("weir_{it}_delay_seconds_sum"), &[]));
    assert_eq!(
        ((delays[0] - delays[1]) / 20.).round(),
        SOURCE_LEAD_SECONDS as f64 / 20.
    );

    drop((producer, topic));
    wait_until("the deleted topic's series to go", || {
        let (_, page) = weir.get("/metrics");
        !page.contains("signed_orders") && page.contains(&kept.name)
    });
}

#[test]
fn a_partition_with_no_leader_stops_no_other_s_lag() {
    const LEADERLESS: i32 = 3;
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 4);
    // It has no offset either, so its beginning is wanted.
    (0..LEADERLESS).for_each(|partition| topic.commit(partition, 0, ""));
    let network = Network::new(&sandbox);
    // In a Metadata answer a partition's index is followed by its leader.
    let entry = |leader: i32| {
        [
            &[0, 0][..],
            &LEADERLESS.to_be_bytes(),
            &leader.to_be_bytes(),
        ]
        .concat()
    };
    (network.kafka).rewrite_answers(Step::Discover, &entry(1), &entry(-1));
    let mut weir = sandbox.weir(&topic, "events").through(&network).start();

    topic.send(0, &[&*events::record(0), "bad"]);
    weir.wait_until_blocked(&topic, 0, "bad_record");
    topic.send(0, &["a", "b"]);
    weir.wait_for_metric("weir_lag_records", &[("partition", "0")], 3);
    let expected = format!("{}/{LEADERLESS} has no leader", topic.name);
    wait_until_equal("the cause", expected, || weir.status()["retrying"].take());
    assert!(weir.partition(&topic, LEADERLESS)["lag"].is_null());
    let staleness = [1, LEADERLESS].map(|it| gauge(&mut weir, "weir_lag_staleness_seconds", it));
    assert!(staleness[0] < staleness[1], "{staleness:?}");
}
