//! Batches whose token ClickHouse may have forgotten.

use crate::support::Side::{Answer, Request};
use crate::support::Step::{Announce, Confirm, Insert};
use crate::support::{Blocked, Sandbox, Scene, Side, Step, Weir, assert_mentions, wait_until};

const WINDOW: u32 = 12;
const OTHER_IDS: std::ops::Range<u64> = 1000..1000 + WINDOW as u64 + 1;

fn with_small_windows() -> Scene {
    let scene = Scene::new("events", 2);
    scene.sandbox.set_window("events", WINDOW);
    scene.sandbox.set_window("account_totals", WINDOW);
    scene
}

/// Another writer fills the windows.
fn push_tokens_out(sandbox: &Sandbox) {
    for id in OTHER_IDS {
        sandbox.insert_events(id..id + 1);
    }
}

fn wait_until_in_doubt(scene: &Scene, weir: &mut Weir) -> Blocked {
    let blocked = weir.wait_until_blocked(&scene.topic, 0, "in_doubt");
    assert_mentions(&blocked.message, &["WEIR_RESOLVE"]);
    assert_eq!(scene.topic.committed(), [0, 0]);
    blocked
}

fn pause_and_replace(step: Step, scene: Scene) {
    let (mut sleeper, answer, _network) = scene.start_and_hold(step, Answer);
    sleeper.pause();
    answer.release();
    scene.launch.drain();
    push_tokens_out(&scene.sandbox);

    sleeper.resume();
    scene.topic.send_events(30..60);
    scene.topic.wait_until_drained();
    sleeper.stop();
    scene.sandbox.assert_events((0..60).chain(OTHER_IDS));
}

#[test]
fn a_process_paused_after_its_announce_writes_nothing_twice() {
    pause_and_replace(Announce, with_small_windows());
}

#[test]
fn a_process_paused_just_before_its_insert_writes_nothing_twice() {
    pause_and_replace(Confirm, with_small_windows());
}

#[test]
fn a_paused_process_writes_nothing_twice_under_the_consumer_protocol() {
    pause_and_replace(Confirm, with_small_windows().with_consumer_protocol());
}

fn resolve(side: Side, answer: &str) {
    let scene = with_small_windows();
    scene.crash_at(Insert, side);
    push_tokens_out(&scene.sandbox);
    scene.topic.send_events(30..40);
    let stored = scene.sandbox.count("events");

    let unrelated = format!("{}/{}.events=resend", "0".repeat(16), scene.sandbox.name);
    let mut weir = scene.launch.set("WEIR_RESOLVE", unrelated).start();
    let blocked = wait_until_in_doubt(&scene, &mut weir);
    weir.stop();
    scene.launch.run_to_end().expect_code(3);
    assert_eq!(scene.sandbox.count("events"), stored);

    let resolved = scene.launch.assign(blocked.setting(answer));
    resolved.drain();
    // The setting is harmless to leave in place.
    scene.topic.send_events(40..50);
    resolved.drain();
    scene.sandbox.assert_events((0..50).chain(OTHER_IDS));
}

#[test]
fn a_written_batch_blocks_until_it_is_resolved_as_applied() {
    resolve(Answer, "=applied");
}

#[test]
fn an_unwritten_batch_blocks_until_it_is_resolved_as_resend() {
    resolve(Request, "=resend");
}

#[test]
fn other_writers_cannot_make_a_stalled_batch_double() {
    let scene = with_small_windows();
    let (mut weir, answer, _network) = scene.start_and_hold(Insert, Answer);
    push_tokens_out(&scene.sandbox);
    drop(answer);
    wait_until_in_doubt(&scene, &mut weir);
    scene.sandbox.assert_events((0..30).chain(OTHER_IDS));
}

#[test]
fn a_forgetful_view_target_is_enough_to_put_a_batch_in_doubt() {
    let scene = Scene::new("events", 2);
    scene.sandbox.set_window("account_totals", WINDOW);
    scene.crash_at(Insert, Answer);
    push_tokens_out(&scene.sandbox);
    wait_until_in_doubt(&scene, &mut scene.launch.start());
    scene.sandbox.assert_events((0..30).chain(OTHER_IDS));
}

#[test]
fn a_versioned_replacing_table_is_sent_the_batch_again() {
    for side in [Request, Answer] {
        let scene = Scene::new("latest_events", 2);
        scene.sandbox.set_window("latest_events", WINDOW);
        scene.crash_at(Insert, side);
        for id in OTHER_IDS {
            let insert = format!("INSERT INTO latest_events (id) VALUES ({id})");
            scene.sandbox.sql(&insert);
        }
        scene.launch.drain();
        let ids = (0..30).chain(OTHER_IDS);
        scene.sandbox.assert_ids("latest_events FINAL", ids);
    }
}

#[test]
fn a_table_that_was_replaced_is_sent_the_batch_only_if_it_is_empty() {
    for copy_rows in [false, true] {
        let scene = Scene::new("traced_events", 2);
        scene.crash_at(Insert, Answer);
        scene.sandbox.sql("RENAME TABLE traced_events TO old");
        scene.sandbox.load("traced_events");
        if copy_rows {
            let copy = "INSERT INTO traced_events SELECT * FROM old";
            scene.sandbox.sql(copy);
            wait_until_in_doubt(&scene, &mut scene.launch.start());
        } else {
            scene.launch.drain();
        }
        scene.sandbox.assert_ids("traced_events", 0..30);
    }
}

#[test]
fn a_batch_that_retention_has_cut_into_is_not_guessed_at() {
    let scene = Scene::new("events", 2);
    scene.crash_at(Insert, Request);
    scene.topic.delete_before(0, 5);
    let mut weir = scene.launch.start();
    wait_until("a block", || weir.blocked(&scene.topic, 0).is_some());
    assert_eq!(scene.topic.committed(), [0, 0]);
    scene.sandbox.assert_events([]);
}

#[test]
fn a_partition_key_that_defaults_to_now_keeps_its_value_in_a_resend() {
    let scene = Scene::new("messages", 1);
    scene.sandbox.sql(
        "CREATE OR REPLACE TABLE messages (id UInt64, stored DateTime DEFAULT now()) \
         ENGINE = MergeTree PARTITION BY stored ORDER BY id",
    );
    // Waiting out the dead member's session moves the clock to another table partition.
    scene.crash_at(Insert, Answer);
    scene.launch.drain();
    scene.sandbox.assert_ids("messages", 0..30);
}
