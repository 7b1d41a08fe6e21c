//! /metrics, /healthz, /readyz and /status.

use serde_json::json;

use crate::support::{Network, Sandbox, Side, Step, assert_mentions, wait_until, wait_until_equal};

#[test]
fn status_and_metrics_follow_a_batch() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 1);
    topic.send_events(0..10);
    let network = Network::new(&sandbox);
    let insert = network.hold(Step::Insert, Side::Request);
    let mut weir = sandbox.weir(&topic, "events").through(&network).start();
    let labels = [("topic", topic.name.as_str()), ("partition", "0")];

    insert.wait();
    weir.wait_for_metric("weir_lag_records", &labels, 10);
    wait_until("the batch to show", || {
        weir.partition(&topic, 0)["batch"].is_string()
    });

    insert.release();
    let expected = json!({
        "topic": topic.name, "partition": 0, "committed": 10, "end": 10, "lag": 0,
        "batch": null, "blocked": null,
    });
    wait_until_equal("the status", expected, || weir.partition(&topic, 0));
    let status = weir.status();
    assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(status["group"], sandbox.name);
    assert_eq!(status["ready"], true);
    assert_eq!(status["retrying"], json!(null));
    assert_eq!(status["memory"]["limit_bytes"], 512 << 20);

    let table = format!("{}.events", sandbox.name);
    weir.wait_for_metric("weir_rows_total", &[("table", &table)], 10);
    weir.wait_for_metric("weir_records_total", &labels[..1], 10);
    weir.wait_for_metric("weir_batches_total", &labels[..1], 1);
    weir.wait_for_metric("weir_committed_offset", &labels, 10);
    weir.wait_for_metric("weir_lag_records", &labels, 0);
    weir.wait_for_metric("weir_memory_limit_bytes", &[], 512 << 20);
    let (_, page) = weir.get("/metrics");
    assert_mentions(
        &page,
        &["process_cpu_seconds_total", "weir_rebalances_total"],
    );
}

#[test]
fn weir_is_healthy_at_once_but_ready_only_in_its_group() {
    let sandbox = Sandbox::with(&["events"]);
    let topic = sandbox.topic("events", 1);
    let network = Network::new(&sandbox);
    let first_request = network.hold(Step::Other, Side::Request);
    let mut weir = sandbox.weir(&topic, "events").through(&network).start();

    first_request.wait();
    assert_eq!(weir.get("/healthz").0, 200);
    assert_eq!(weir.get("/readyz").0, 503);
    assert_eq!(weir.get("/elsewhere").0, 404);
    first_request.release();
    weir.wait_until_ready();
}
