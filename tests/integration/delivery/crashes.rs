//! kill -9 between every two steps of delivery, and messages that go missing.

use crate::support::Side::{Answer, Request};
use crate::support::Step::{Advance, Announce, Confirm, Insert};
use crate::support::{Fault, Network, Sandbox, Scene, Side, Step};

/// The first 30 events are in the batch that is interrupted. `committed` and `stored` show that
/// the kill fell where it was meant to.
fn kill_at(step: Step, side: Side, stored: u64, committed: i64) {
    let scene = Scene::new("events", 3);
    scene.crash_at(step, side);
    assert_eq!(scene.sandbox.count("events"), stored);
    assert_eq!(scene.topic.committed(), [committed; 3]);

    // The successor sees more records, and would cut its batches elsewhere.
    scene.topic.send_events(30..45);
    scene.launch.set("WEIR_BATCH_MAX_ROWS", 7).drain();
    scene.sandbox.assert_events(0..45);
    assert_eq!(scene.topic.committed(), [15; 3]);
    assert_eq!(scene.topic.metadata(), [""; 3]);
}

#[test]
fn killed_before_the_announce() {
    kill_at(Announce, Request, 0, 0);
}

#[test]
fn killed_after_the_announce() {
    kill_at(Announce, Answer, 0, 0);
}

#[test]
fn killed_after_reading_the_announce_back() {
    kill_at(Confirm, Answer, 0, 0);
}

#[test]
fn killed_before_the_insert() {
    kill_at(Insert, Request, 0, 0);
}

#[test]
fn killed_after_the_insert() {
    kill_at(Insert, Answer, 30, 0);
}

#[test]
fn killed_before_the_advance() {
    kill_at(Advance, Request, 30, 0);
}

#[test]
fn killed_after_the_advance() {
    kill_at(Advance, Answer, 30, 10);
}

#[test]
fn killed_again_while_recovering() {
    let scene = Scene::new("events", 3);
    scene.crash_at(Insert, Answer);
    scene.crash_at(Insert, Answer);
    scene.crash_at(Advance, Request);
    scene.launch.drain();
    scene.sandbox.assert_events(0..30);
}

#[test]
fn a_request_that_arrives_after_its_sender_was_replaced_changes_nothing() {
    for step in [Announce, Insert, Advance] {
        let scene = Scene::new("events", 3);
        let (mut weir, late, _network) = scene.start_and_hold(step, Request);
        weir.kill();
        scene.topic.send_events(30..45);
        scene.launch.drain();

        late.release();
        late.wait_for_answer();
        scene.sandbox.assert_events(0..45);
        assert_eq!(scene.topic.committed(), [15; 3]);
        assert_eq!(scene.topic.metadata(), [""; 3]);
    }
}

fn lose(step: Step, side: Side, fault: Fault) {
    let scene = Scene::new("events", 3);
    let network = Network::new(&scene.sandbox);
    let trap = network.trap(step, side, fault);
    let mut weir = scene.launch.through(&network).start();
    trap.wait();
    scene.topic.send_events(30..45);
    scene.topic.wait_until_drained();
    weir.stop();
    scene.sandbox.assert_events(0..45);
}

#[test]
fn a_lost_or_torn_insert_or_answer_leaves_each_record_once() {
    for side in [Request, Answer] {
        lose(Insert, side, Fault::Cut);
        lose(Insert, side, Fault::CutHalfway);
    }
}

#[test]
fn a_lost_commit_or_answer_leaves_each_record_once() {
    for step in [Announce, Confirm, Advance] {
        lose(step, Request, Fault::Cut);
        lose(step, Answer, Fault::Cut);
    }
}

#[test]
fn a_message_that_stalls_is_given_up_and_harmless_when_it_arrives() {
    for (step, side) in [(Insert, Request), (Insert, Answer), (Announce, Request)] {
        let mut scene = Scene::new("events", 3);
        scene.launch = (scene.launch)
            .set("WEIR_CLICKHOUSE_TIMEOUT", "2s")
            .set("WEIR_KAFKA_OPT_SOCKET_TIMEOUT_MS", 2000);
        let (mut weir, stalled, _network) = scene.start_and_hold(step, side);
        scene.topic.send_events(30..60);
        scene.topic.wait_until_drained();

        stalled.release();
        stalled.wait_for_answer();
        scene.topic.send_events(60..90);
        scene.topic.wait_until_drained();
        weir.stop();
        scene.sandbox.assert_events(0..90);
        assert_eq!(scene.topic.committed(), [30; 3]);
    }
}

#[test]
fn identical_records_are_all_kept() {
    let sandbox = Sandbox::with(&["messages"]);
    let topic = sandbox.topic("messages", 1);
    topic.send(0, &[r#"{"message":"same"}"#; 20]);
    let network = Network::new(&sandbox);
    let lost = network.trap(Insert, Answer, Fault::Cut);
    let launch = sandbox.weir(&topic, "messages").through(&network);
    let mut weir = launch.set("WEIR_BATCH_MAX_ROWS", 5).start();

    topic.wait_until_drained();
    assert!(lost.has_sprung());
    assert_eq!(sandbox.count("messages"), 20);
    weir.wait_for_metric("weir_batches_resent_total", &[], 1);
}

#[test]
fn a_deliberate_rewind_ingests_again() {
    let scene = Scene::new("events", 1);
    scene.launch.drain();
    scene.topic.commit(0, 0, "");
    scene.launch.drain();
    scene.sandbox.assert_events((0..30).chain(0..30));
}
