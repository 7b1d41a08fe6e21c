//! Commit metadata that this weir did not write.

use crate::support::{Network, Scene, Step, assert_mentions, wait_until};

#[test]
fn another_tool_s_offset_is_trusted_with_a_warning() {
    let scene = Scene::new("events", 1);
    scene.topic.commit(0, 10, r#"{"tool":"other"}"#);
    assert_mentions(&scene.launch.drain().log, &["WARN", "metadata"]);
    assert_eq!(scene.topic.metadata(), [""]);
    scene.sandbox.assert_events(10..30);
}

#[test]
fn metadata_that_is_not_utf8_is_another_tool_s() {
    let scene = Scene::new("events", 1);
    // Apache Kafka would repair the bytes, but other brokers return them as they came.
    scene.topic.commit(0, 10, "placeholder");
    let network = Network::new(&scene.sandbox);
    let bytes = b"\xff\xfe\x80\x00binary\xc3";
    network
        .kafka
        .rewrite_answers(Step::ReadOffsets, b"placeholder", bytes);
    let log = scene.launch.through(&network).drain().log;
    assert_mentions(&log, &["WARN", "metadata"]);
    scene.sandbox.assert_events(10..30);
}

#[test]
fn a_newer_weir_s_metadata_blocks_its_partition_and_is_kept() {
    const NEWER: &str = r#"weir:3:{"batch":"of a later design"}"#;
    let scene = Scene::new("events", 2);
    scene.topic.commit(0, 5, NEWER);
    let mut weir = scene.launch.start();
    weir.wait_until_blocked(&scene.topic, 0, "newer_format");
    weir.stop();
    scene.launch.run_to_end().expect_code(3);
    assert_eq!(scene.topic.committed(), [5, 15]);
    assert_eq!(scene.topic.metadata(), [NEWER, ""]);
    scene.sandbox.assert_events((1..30).step_by(2));
}

#[test]
fn an_intent_that_cannot_be_read_blocks() {
    const TORN: &str = r#"weir:1:{"id":"#;
    let scene = Scene::new("events", 1);
    scene.topic.commit(0, 5, TORN);
    let mut weir = scene.launch.start();
    wait_until("a block", || weir.blocked(&scene.topic, 0).is_some());
    assert_eq!(scene.topic.metadata(), [TORN]);
    scene.sandbox.assert_events([]);
}
