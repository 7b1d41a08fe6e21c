//! Debezium's transaction topic. `tests/cdc/resends.rs` tests the views with a real connector.

use serde_json::json;

use crate::support::{Network, Sandbox, Side, Step, assert_mentions};

#[test]
fn the_transaction_topic_is_stored_once_whatever_the_other_topics_settings_are() {
    let sandbox = Sandbox::with(&[]);
    let topic = sandbox.topic("transaction", 2);
    let begin = json!({"status": "BEGIN", "id": "7:100", "event_count": null, "data_collections": null, "ts_ms": 1_700_000_000_000_u64});
    let end = |id| json!({"status": "END", "id": id, "event_count": 3, "data_collections": [{"data_collection": "public.accounts", "event_count": 2}]});
    let wrapped = json!({"schema": {"type": "struct", "fields": []}, "payload": end("7:250")});
    let gtid = end("3e11fa47-71ca-11e1-9e33-c80aa9429562:23");
    topic.send(0, &[begin, wrapped, gtid].map(|it| it.to_string()));
    let launch = (sandbox.weir(&topic, "{table}"))
        .set("WEIR_FORMAT", "debezium")
        .set("WEIR_INCLUDE", "bank.accounts")
        .set("WEIR_COLUMN_MAP", "id=account.id")
        .set("WEIR_DEDUP_BY", "field:status")
        .set("WEIR_TRANSACTION_TOPIC", &topic.name);
    launch.args(&["check"]).run().expect_code(0);

    let network = Network::new(&sandbox);
    let stored = network.hold(Step::Insert, Side::Answer);
    let mut weir = launch.through(&network).start();
    stored.wait();
    weir.kill();
    launch.drain();
    assert_eq!(
        sandbox.sql("SELECT status, tx_id, event_count FROM weir_transactions ORDER BY _offset"),
        "BEGIN\t7\t0\nEND\t7\t3\nEND\t3e11fa47-71ca-11e1-9e33-c80aa9429562:23\t3"
    );
    launch.args(&["verify"]).run().expect_code(0);
    sandbox.load("transfers");
    assert_eq!(
        sandbox.count("transaction_arrivals WHERE expected = 2 AND arrived = 0"),
        2
    );

    topic.send(1, &[end("8:300").to_string()]);
    launch.drain();
    let refusal = sandbox.try_bytes("SELECT * FROM balances").unwrap_err();
    assert_mentions(&refusal, &["must have one partition"]);
}
