//! Spans over OTLP, as a small collector gets them.

use std::io::{BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use serde_json::{Value, json};

use crate::support::network::wire::Protocol;
use crate::support::{Fault, Network, Scene, Side, Step, assert_mentions, wait_for};

struct Collector {
    url: String,
    /// Each is passed on before it is answered.
    requests: Receiver<Vec<u8>>,
}

impl Collector {
    /// With no answer it keeps each connection open, and silent.
    fn answering(status: Option<&'static str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, requests) = channel();
        thread::spawn(move || {
            let mut open = Vec::new();
            for mut client in listener.incoming().flatten() {
                let mut request = Vec::new();
                let _ = Protocol::Http.read(&mut BufReader::new(&client), &mut request);
                let _ = sender.send(request);
                if let Some(status) = status {
                    let rest = "Content-Length: 0\r\nConnection: close\r\n\r\n";
                    let _ = write!(client, "HTTP/1.1 {status}\r\n{rest}");
                }
                open.push(client);
            }
        });
        Self { url, requests }
    }

    fn received(&self) -> Vec<String> {
        let text = |request: Vec<u8>| String::from_utf8_lossy(&request).into_owned();
        self.requests.try_iter().map(text).collect()
    }
}

/// OTLP's list of typed pairs, as an object of plain values.
fn attributes(owner: &Value) -> Value {
    fn plain(typed: &Value) -> Value {
        let (_, value) = typed.as_object().unwrap().iter().next().unwrap();
        (value["values"].as_array()).map_or(value.clone(), |it| it.iter().map(plain).collect())
    }
    let pairs = owner["attributes"].as_array().unwrap().iter();
    pairs
        .map(|it| (it["key"].as_str().unwrap(), plain(&it["value"])))
        .collect()
}

#[test]
fn a_batch_has_one_span_through_all_its_attempts_which_leaves_at_exit() {
    let (scene, collector) = (
        Scene::new("events", 2),
        Collector::answering(Some("200 OK")),
    );
    let network = Network::new(&scene.sandbox);
    let _lost_answer = network.trap(Step::Insert, Side::Answer, Fault::Cut);
    let exit = (scene.launch.through(&network))
        .set("WEIR_BATCH_MAX_WAIT", "20s")
        .set("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
        .set("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
        .set("OTEL_EXPORTER_OTLP_HEADERS", "x-key=not-for-logs")
        .set("OTEL_SERVICE_NAME", "mover")
        .set("OTEL_RESOURCE_ATTRIBUTES", "service.name=other,zone=north")
        .set("OTEL_BSP_SCHEDULE_DELAY", 600_000)
        .drain();
    assert!(!exit.log.contains("not-for-logs"), "{}", exit.log);

    let [request] = <[String; 1]>::try_from(collector.received()).unwrap();
    let (head, body) = request.split_once("\r\n\r\n").unwrap();
    assert_mentions(head, &["POST /v1/traces ", "x-key: not-for-logs"]);
    let sent = &serde_json::from_str::<Value>(body).unwrap()["resourceSpans"][0];
    let resource = attributes(&sent["resource"]);
    assert_eq!(
        [&resource["service.name"], &resource["zone"]],
        ["mover", "north"]
    );
    let [span] = &sent["scopeSpans"][0]["spans"].as_array().unwrap()[..] else {
        panic!("not one span: {body}");
    };
    assert_eq!(span["name"], format!("process {}", scene.topic.name));
    let events = span["events"].as_array().unwrap();
    let names = Vec::from_iter(events.iter().map(|it| &it["name"]));
    assert_eq!(names, ["offer", "retry", "rebuild", "insert"]);
    assert_eq!(attributes(&events[1])["error.type"], "unreachable");
    let found = attributes(span);
    for (name, expected) in [
        ("weir.outcome", json!("stored")),
        ("weir.resent", json!(true)),
        ("weir.seal_reason", json!("end")),
        ("weir.rows", json!("30")),
        ("weir.ranges", json!(["0:0-14", "1:0-14"])),
        (
            "weir.tables",
            json!([format!("{}.events", scene.sandbox.name)]),
        ),
        ("messaging.consumer.group.name", json!(scene.sandbox.name)),
    ] {
        assert_eq!(found[name], expected, "{name}");
    }
}

#[test]
fn the_variables_choose_whether_and_how_spans_leave() {
    let (scene, collector) = (
        Scene::new("events", 1),
        Collector::answering(Some("200 OK")),
    );
    let url = format!("{}/own", collector.url);
    let launch = scene.launch.set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", url);
    launch.drain();
    let parts = [
        "POST /own ",
        "application/x-protobuf",
        "weir.outcome",
        "stored",
    ];
    assert_mentions(&collector.received().concat(), &parts);

    scene.topic.send_events(30..31);
    launch.set("OTEL_TRACES_SAMPLER", "always_off").drain();
    scene.topic.send_events(31..32);
    let exit = launch.set("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc").drain();
    assert_mentions(&exit.log, &["OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"]);
    assert_eq!(collector.received(), [""; 0]);
    scene.sandbox.assert_events(0..32);
}

#[test]
fn a_collector_that_hangs_or_refuses_holds_up_neither_the_data_nor_the_exit() {
    let (scene, silent) = (Scene::new("events", 1), Collector::answering(None));
    let launch = (scene.launch.set("OTEL_BSP_SCHEDULE_DELAY", 10))
        .set("OTEL_EXPORTER_OTLP_TIMEOUT", 600_000);
    let mut weir = launch
        .set("OTEL_EXPORTER_OTLP_ENDPOINT", &silent.url)
        .start();
    wait_for("the first export", || silent.received().pop());
    scene.topic.send_events(30..40);
    scene.topic.wait_until_drained();
    assert_mentions(&weir.stop().log, &["has not taken the last spans"]);

    let refusing = Collector::answering(Some("401 Unauthorized"));
    scene.topic.send_events(40..50);
    let exit = launch
        .set("OTEL_EXPORTER_OTLP_ENDPOINT", &refusing.url)
        .drain();
    assert_mentions(&exit.log, &["does not take spans"]);
    scene.sandbox.assert_events(0..50);
}
