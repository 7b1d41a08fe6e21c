//! `sql/grants.sql` is enough for each feature, through TLS, and its first block has nothing to spare.

use std::fmt::Write;
use std::sync::LazyLock;
use std::thread;

use serde_json::json;

use crate::support::security::{Authority, Secrets, TlsFront, complaints};
use crate::support::workloads::upserts::Upserts;
use crate::support::{ClickHouse, Launch, Sandbox, Server, Topic, assert_mentions};

static GRANTS: LazyLock<String> = LazyLock::new(|| {
    std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/sql/grants.sql")).unwrap()
});
const WINDOW: &str = "SETTINGS non_replicated_deduplication_window = 1000";

/// A user, the blocks that it has beside `delivery`, and what it must be able to do with them.
type Feature = (&'static str, &'static [&'static str], fn(&Stage));

const FEATURES: &[Feature] = &[
    ("plain", &[], plain_delivery),
    ("short", &[], check_names_what_inserts_may_need),
    ("narrow", &["views"], grants_on_single_tables),
    ("window", &["views", "window"], window),
    ("input", &["input"], select_form),
    ("counts", &["counts"], verify),
    ("letters", &["dead letters"], dead_letters),
    ("redrive", &["redrive"], redrive),
    ("constraints", &["constraints"], constraints),
    ("lookups", &["views", "window", "lookups"], lookups),
    ("truncate", &["truncate"], truncate),
    ("transactions", &["transactions", "input"], transactions),
    ("create", &["create", "alter"], create),
    ("alter", &["alter"], alter),
];

fn block(name: &str) -> Vec<&'static str> {
    let mut blocks = GRANTS.split("\n\n");
    let block = blocks.find(|it| it.starts_with(&format!("-- {name}:")));
    let statements = block
        .expect(name)
        .lines()
        .filter(|it| !it.starts_with("--"));
    statements
        .map(|it| it.strip_suffix(" TO weir;").expect(it))
        .collect()
}

/// Each user has a database of its name. The test server takes users only from its files.
fn users() -> String {
    let delivery = block("delivery");
    let mut users = Vec::new();
    for (user, blocks, _) in FEATURES {
        let mut grants = delivery.clone();
        grants.extend(blocks.iter().flat_map(|it| block(it)));
        if *user == "narrow" {
            for grant in &mut grants {
                match *grant {
                    "GRANT INSERT ON shop.*" => *grant = "GRANT INSERT ON shop.events",
                    "GRANT SELECT ON shop.*" => *grant = "GRANT SELECT ON shop.events",
                    _ => {}
                }
            }
        }
        users.push((user.to_string(), grants));
    }
    for index in 0..delivery.len() {
        let mut grants = delivery.clone();
        grants.remove(index);
        users.push((format!("without_{index}"), grants));
    }
    let mut xml = String::new();
    for (user, grants) in users {
        let grants = grants
            .join("</query><query>")
            .replace("shop.", &format!("`{user}`."));
        write!(
            xml,
            "<{user}><password>secret</password><profile>default</profile>\
             <networks><ip>127.0.0.1</ip></networks><grants><query>{grants}</query></grants></{user}>"
        )
        .unwrap();
    }
    format!("<clickhouse><users>{xml}</users></clickhouse>")
}

struct Stage {
    launch: Launch,
    /// As the administrator, in the user's database.
    admin: ClickHouse,
    topic: Topic,
}

impl Stage {
    fn table(&self, name: &str, columns: &str) {
        let engine = format!("ENGINE = MergeTree ORDER BY id {WINDOW}");
        self.admin
            .sql(&format!("CREATE TABLE {name} ({columns}) {engine}"));
    }

    /// `check` and `run` both work, and the log misses no grant.
    #[track_caller]
    fn drain(&self, launch: &Launch) {
        let report = launch.args(&["check"]).run().expect_code(0).stdout;
        for text in [report, launch.drain().log] {
            assert!(!text.contains("ACCESS_DENIED"), "{text}");
            assert!(!text.contains("lacks what GRANT SELECT"), "{text}");
        }
    }

    fn send_changes(&self, changes: &[(&str, serde_json::Value)]) -> Launch {
        let change = |(op, row): &(&str, _)| {
            json!({"op": op, "before": null, "after": row, "source": {"db": "d", "table": "t"}})
                .to_string()
        };
        self.topic
            .send(0, &Vec::from_iter(changes.iter().map(change)));
        (self.launch.set("WEIR_FORMAT", "debezium")).set("WEIR_PRIMARY_KEY", "id")
    }
}

#[test]
fn each_feature_works_through_tls_with_only_its_grants() {
    let server = Server::prepared("clickhouse", |home, _| {
        std::fs::create_dir(home.join("users.d")).unwrap();
        std::fs::write(home.join("users.d/grants.xml"), users()).unwrap();
    });
    let (ca, secrets) = (Authority::new("a CA"), Secrets::default());
    let front = TlsFront::new(&server.url(), &ca.server("127.0.0.1"), None);
    let ca_file = secrets.write("ca", ca.pem());
    let sandbox = Sandbox::on_clickhouse(&server.url(), &[]);
    let stage = |user: &str| {
        sandbox.sql(&format!("CREATE DATABASE `{user}`"));
        let topic = sandbox.topic(user, 1);
        let launch = (sandbox.weir(&topic, "events"))
            .set("WEIR_GROUP", &topic.name)
            .set("WEIR_CLICKHOUSE_URL", &front.url)
            .set("WEIR_CLICKHOUSE_CA_FILE", &ca_file)
            .set("WEIR_CLICKHOUSE_DATABASE", user)
            .set("WEIR_CLICKHOUSE_USER", user)
            .set("WEIR_CLICKHOUSE_PASSWORD", "secret");
        let admin = ClickHouse::new(&server.url(), user);
        Stage {
            launch,
            admin,
            topic,
        }
    };
    thread::scope(|scope| {
        for features in FEATURES.chunks(3) {
            scope.spawn(|| {
                features
                    .iter()
                    .for_each(|(user, _, work)| work(&stage(user)))
            });
        }
        for (index, grant) in block("delivery").into_iter().enumerate() {
            is_needed(&stage(&format!("without_{index}")), grant);
        }
    });
}

fn is_needed(stage: &Stage, grant: &str) {
    stage.table("events", "id UInt64");
    stage.topic.send_events(0..5);
    let launch = stage.launch.set("WEIR_START", "earliest");
    let log = launch.run_to_end().expect_code(3).log;
    let object = grant
        .rsplit(' ')
        .next()
        .unwrap()
        .replace("shop.*", "events");
    assert_mentions(&complaints(&log).concat(), &[&object]);
    assert_eq!(stage.admin.count("events"), 0);
}

fn plain_delivery(stage: &Stage) {
    stage.table("events", "id UInt64");
    stage.topic.send_events(0..5);
    stage.drain(&stage.launch);
    assert_eq!(stage.admin.count("events"), 5);
}

fn check_names_what_inserts_may_need(stage: &Stage) {
    stage.table("events", "id UInt64, kind Enum8('a' = 1)");
    stage.table("ids", "id UInt64");
    (stage.admin).sql("CREATE MATERIALIZED VIEW copy TO ids AS SELECT id FROM events");
    let report = stage.launch.args(&["check"]).run().stdout;
    assert_mentions(
        &report,
        &["lacks what GRANT SELECT", "lacks what GRANT READ"],
    );
}

fn grants_on_single_tables(stage: &Stage) {
    stage.admin.load("events");
    stage.admin.set_window("events", 1000);
    stage.admin.set_window("account_totals", 1000);
    stage.topic.send_events(0..5);
    stage.drain(&stage.launch);
    assert_eq!(
        stage.admin.sql("SELECT sum(events) FROM account_totals"),
        "5"
    );
}

fn window(stage: &Stage) {
    stage.admin.load("events");
    stage.topic.send_events(0..5);
    stage.drain(&stage.launch);
    assert_eq!(stage.admin.window("account_totals"), 10_000);
}

fn select_form(stage: &Stage) {
    stage.table("events", "id UInt64, kind Enum8('a' = 1)");
    stage.topic.send(0, &[r#"{"id":1,"kind":"a"}"#]);
    stage.drain(&stage.launch);
    assert_eq!(stage.admin.sql("SELECT kind FROM events"), "a");
}

fn verify(stage: &Stage) {
    stage.table(
        "events",
        "id UInt64, _topic String, _partition UInt32, _offset UInt64",
    );
    stage.topic.send_events(0..5);
    stage.launch.drain();
    stage.launch.args(&["verify"]).run().expect_code(0);
}

fn set_a_letter_aside(stage: &Stage, launch: &Launch) {
    stage.table("events", "id UInt64, n UInt8");
    stage
        .topic
        .send(0, &[r#"{"id":1,"n":1}"#, r#"{"id":2,"n":300}"#]);
    stage.drain(&launch.set("WEIR_ON_ERROR", "dead-letter"));
    assert_eq!(stage.admin.count("weir_dead_letters"), 1);
}

fn dead_letters(stage: &Stage) {
    set_a_letter_aside(stage, &stage.launch);
}

fn redrive(stage: &Stage) {
    let as_admin = (stage.launch.unset("WEIR_CLICKHOUSE_USER")).unset("WEIR_CLICKHOUSE_PASSWORD");
    set_a_letter_aside(stage, &as_admin);
    stage.admin.sql("ALTER TABLE events MODIFY COLUMN n UInt16");
    stage.launch.args(&["redrive"]).run().expect_code(0);
    assert_eq!(
        ["events", "weir_dead_letters"].map(|it| stage.admin.count(it)),
        [2, 0]
    );
}

fn constraints(stage: &Stage) {
    stage.table("events", "id UInt64, CONSTRAINT small CHECK id < 100");
    stage.topic.send_events(0..5);
    stage.drain(&stage.launch);
    assert_eq!(stage.admin.count("events"), 5);
}

fn lookups(stage: &Stage) {
    stage.admin.load("domains");
    let (source, producer) = (Upserts(10), stage.topic.producer());
    for changes in [0..30, 30..60] {
        source.send(&stage.topic, &producer, changes);
        producer.flush();
        stage.drain(&Upserts::settings(&stage.launch));
    }
    let audit = source.audit(&stage.admin, &Vec::from_iter(0..60));
    assert_eq!(audit, Default::default());
    assert!(stage.admin.count("weir_old_rows") > 0);
}

fn truncate(stage: &Stage) {
    stage.admin.sql(&format!(
        "CREATE TABLE events (id UInt64, v UInt64, gone UInt8) \
         ENGINE = ReplacingMergeTree(v, gone) ORDER BY id {WINDOW}"
    ));
    let changes = [
        ("c", json!({"id": 1})),
        ("t", json!(null)),
        ("c", json!({"id": 2})),
    ];
    stage.drain(&stage.send_changes(&changes).set("WEIR_TRUNCATE", "apply"));
    assert_eq!(stage.admin.sql("SELECT id FROM events"), "2");
}

fn transactions(stage: &Stage) {
    stage.topic.send(0, &[r#"{"status":"BEGIN","id":"7:100"}"#]);
    let launch = stage.launch.set("WEIR_FORMAT", "debezium");
    stage.drain(&launch.set("WEIR_TRANSACTION_TOPIC", &stage.topic.name));
    assert_eq!(stage.admin.count("weir_transactions"), 1);
}

fn create(stage: &Stage) {
    let system = ClickHouse::new(&stage.admin.url, "system");
    system.sql(&format!("DROP DATABASE `{}` SYNC", stage.admin.database));
    let launch = stage.send_changes(&[("c", json!({"id": 1})), ("c", json!({"id": 2, "s": "a"}))]);
    stage.drain(&launch.set("WEIR_CREATE_TABLES", true));
    assert_eq!(
        stage.admin.sql("SELECT s FROM events_live WHERE id = 2"),
        "a"
    );
}

fn alter(stage: &Stage) {
    stage.table("events", "id UInt64, n UInt8");
    stage
        .topic
        .send(0, &[r#"{"id":1,"n":300}"#, r#"{"id":2,"s":"a"}"#]);
    stage.drain(&stage.launch.set("WEIR_UNKNOWN_FIELDS", "add"));
    assert_eq!(
        stage.admin.sql("SELECT max(n), max(s) FROM events"),
        "300\ta"
    );
}
