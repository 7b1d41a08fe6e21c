//! Processes that come and go stall only the partitions that move.

use crate::support::{Network, Sandbox, Side, Step, Topic, Weir, wait_for, wait_until_equal};

fn owned(weir: &mut Weir, topic: &Topic) -> Vec<i32> {
    let partitions = weir.partitions().into_iter();
    let own = partitions.filter(|it| it["topic"] == topic.name);
    own.map(|it| it["partition"].as_i64().unwrap() as i32)
        .collect()
}

/// Sends an event to one partition, and waits until it is committed.
fn store_one(topic: &Topic, partition: i32, id: u64) {
    topic.send(partition, &[format!(r#"{{"id":{id}}}"#)]);
    let at = partition as usize;
    wait_until_equal("a commit", topic.ends()[at], || topic.committed()[at]);
}

#[test]
fn partitions_that_stay_are_never_revoked_and_are_stored_during_a_handover() {
    let sandbox = Sandbox::with(&[]);
    sandbox.sql("CREATE TABLE t (id UInt64) ENGINE = MergeTree ORDER BY id");
    let [slow, quick] = ["slow", "quick"].map(|name| sandbox.topic(name, 2));
    // This assignor gives each of two members one partition of each topic.
    let launch = (sandbox.weir(&slow, "t").with_consumer_protocol())
        .set("WEIR_KAFKA_OPT_GROUP_REMOTE_ASSIGNOR", "range")
        .set("WEIR_TOPICS", format!("{},{}", slow.name, quick.name));
    let network = Network::new(&sandbox);
    // Long enough for the records of both slow partitions to share a batch.
    let patient = launch.set("WEIR_BATCH_MAX_WAIT", "1s");
    let mut steady = patient.through(&network).start();
    store_one(&quick, 0, 0);

    // A batch that cannot finish holds the handover open.
    let insert = network.hold(Step::Insert, Side::Answer);
    slow.send_events(1..3);
    insert.wait();
    let mut restarted = launch.start();
    let kept = wait_for("a partition to leave", || {
        <[i32; 1]>::try_from(owned(&mut steady, &quick)).ok()
    })[0];
    let log = steady.log();
    let first_to_go = log.lines().find(|it| it.contains("giving up")).unwrap();
    assert!(!first_to_go.contains(&slow.name), "{log}");
    store_one(&quick, kept, 3);
    insert.release();
    wait_until_equal("an even share", 2, || restarted.partitions().len());
    store_one(&quick, 1 - kept, 4);

    // The other process is frozen, so its partitions stall for as long as the test likes.
    restarted.pause();
    quick.send(1 - kept, &[r#"{"id":5}"#]);
    store_one(&quick, kept, 6);
    assert_eq!(quick.lag(), 1);
    restarted.resume();
    restarted.stop();
    wait_until_equal("all partitions", 4, || steady.partitions().len());

    slow.wait_until_drained();
    quick.wait_until_drained();
    sandbox.assert_ids("t", 0..7);
    let (log, name) = (steady.log(), format!("{}/{kept}", quick.name));
    let mut revokes = log.lines().filter(|it| it.contains("giving up"));
    assert!(revokes.all(|it| !it.contains(&name)), "{log}");
}

#[test]
fn with_the_default_protocol_a_restart_moves_only_the_restarted_process_s_share() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 4);
    let launch = sandbox.weir(&topic, "events");
    let mut steady = launch.start();
    wait_until_equal("all partitions", 4, || steady.partitions().len());
    for round in 0..2 {
        let seen = steady.log().len();
        let mut restarted = launch.start();
        wait_until_equal("an even share", 2, || restarted.partitions().len());
        topic.send_events(round * 8..round * 8 + 8);
        topic.wait_until_drained();
        let kept = owned(&mut steady, &topic);
        wait_until_equal("the series of the others to go", 2, || {
            let (_, page) = steady.get("/metrics");
            page.matches("\nweir_lag_records{").count()
        });
        restarted.stop();
        wait_until_equal("all partitions", 4, || steady.partitions().len());
        let log = steady.log();
        assert_eq!(kept.len(), 2);
        for partition in kept {
            let name = format!("{}/{partition}", topic.name);
            assert!(!log[seen..].contains(&name), "{log}");
        }
    }
    sandbox.assert_events(0..16);
}
