//! HTTPS to ClickHouse, and the rotation of its secrets.

use crate::support::security::{Authority, Secrets, TlsFront, assert_hidden, complaints};
use crate::support::{Sandbox, Scene, assert_mentions, wait_for, wait_until};

const URL: &str = "WEIR_CLICKHOUSE_URL";
const CA: &str = "WEIR_CLICKHOUSE_CA_FILE";
const CERT: &str = "WEIR_CLICKHOUSE_CERT_FILE";
const KEY: &str = "WEIR_CLICKHOUSE_KEY_FILE";
const VERIFY: &str = "WEIR_CLICKHOUSE_VERIFY";

#[test]
fn a_refusal_names_the_setting_to_fix() {
    let Scene {
        launch, sandbox, ..
    } = &Scene::new("events", 1);
    let (ca, other_ca) = (Authority::new("a CA"), Authority::new("another CA"));
    let secrets = Secrets::default();
    let (own, stranger) = (ca.client("weir"), other_ca.client("weir"));
    let check = (launch.args(&["check"])).set(CA, secrets.write("ca", ca.pem()));
    let front = TlsFront::new(&sandbox.url, &ca.server("127.0.0.1"), Some(&ca));
    let anonymous = check.set(URL, &front.url);
    let known = (anonymous.set(CERT, secrets.write("cert", own.certificate_pem())))
        .set(KEY, secrets.write("key", own.encrypted_key("key-secret")))
        .set("WEIR_CLICKHOUSE_KEY_PASSWORD", "key-secret");
    let unknown = (known.set(CERT, secrets.write("cert2", stranger.certificate_pem())))
        .set(KEY, secrets.write("key2", stranger.pkcs8_key()));
    let before = |own| known.set(URL, TlsFront::new(&sandbox.url, &own, None).url);
    let wrong_ca = before(other_ca.server("127.0.0.1"));
    let wrong_name = before(ca.server("127.0.0.2"));
    let wrong_password = (known.as_reader_writer()).set("WEIR_CLICKHOUSE_PASSWORD", "a-secret");
    for (launch, code, words) in [
        (&known, 0, ["connected to https://", "would work"]),
        (&wrong_ca, 1, ["not from a CA that weir trusts", CA]),
        (
            &wrong_ca.unset(CA),
            1,
            ["not from a CA that weir trusts", CA],
        ),
        (&wrong_ca.set(VERIFY, "ca"), 1, ["not from a CA", CA]),
        (&wrong_ca.set(VERIFY, "none"), 0, ["WARN", VERIFY]),
        (&wrong_name, 1, ["for another host", URL]),
        (&wrong_name.set(VERIFY, "ca"), 0, ["WARN", VERIFY]),
        (
            &before(ca.expired_server("127.0.0.1")),
            1,
            ["has expired", "Renew"],
        ),
        (&anonymous, 1, ["client certificate", CERT]),
        (&unknown, 1, ["client certificate", CERT]),
        (
            &wrong_password,
            1,
            ["password is wrong", "WEIR_CLICKHOUSE_PASSWORD"],
        ),
        (&known.set(URL, &sandbox.url), 2, ["uses no TLS", CA]),
        (&known.unset(KEY), 2, ["set both", KEY]),
        (
            &known.set(KEY, secrets.path("key2").display()),
            2,
            ["is not the key", CERT],
        ),
        (
            &known.unset("WEIR_CLICKHOUSE_KEY_PASSWORD"),
            2,
            ["is encrypted", KEY],
        ),
        (
            &known.set(CA, secrets.path("key").display()),
            2,
            ["in PEM form", CA],
        ),
        (
            &wrong_password.set("WEIR_CLICKHOUSE_AUTH", "certificate"),
            2,
            ["no password", CERT],
        ),
    ] {
        let exit = launch.run().expect_code(code);
        let said = exit.log + &exit.stdout;
        assert_mentions(&said, &words);
        assert_hidden(&[said], &["-secret", "PRIVATE KEY"]);
    }

    // The certificate ends at the front, so only the request can be checked, and not the login.
    front.take_requests();
    known.set("WEIR_CLICKHOUSE_AUTH", "certificate").run();
    let request = front.take_requests()[0].to_lowercase();
    let login = [
        "\"weir\"",
        "x-clickhouse-ssl-certificate-auth: on",
        "x-clickhouse-user: default",
    ];
    assert_mentions(&request, &login);
    assert!(!request.contains("x-clickhouse-key"), "{request}");
}

#[test]
fn certificates_are_rotated_with_no_restart() {
    let Scene {
        launch,
        sandbox,
        topic,
        ..
    } = &Scene::new("events", 2);
    let (old_ca, new_ca) = (Authority::new("the old CA"), Authority::new("the new CA"));
    let (old, new, secrets) = (
        old_ca.client("old"),
        new_ca.client("new"),
        Secrets::default(),
    );
    let front = TlsFront::new(&sandbox.url, &old_ca.server("127.0.0.1"), Some(&old_ca));
    let mut weir = (launch.set(URL, &front.url))
        .set(CA, secrets.write("ca", new_ca.pem()))
        .set(CERT, secrets.write("cert", old.certificate_pem()))
        .set(KEY, secrets.write("key", old.traditional_key()))
        .start();
    let cause = wait_for("the cause", || {
        Some(weir.status()["retrying"].as_str()?.to_owned())
    });
    assert_mentions(&cause, &["not from a CA that weir trusts", CA]);
    weir.wait_for_retries(2);
    let log = weir.log();
    assert!(
        matches!(complaints(&log)[..], [line] if line.contains(CA)),
        "{log}"
    );
    let deliver = |ids: std::ops::Range<u64>| {
        topic.send_events(ids.clone());
        topic.wait_until_drained();
        sandbox.assert_events(0..ids.end);
    };
    secrets.write("ca", [old_ca.pem(), new_ca.pem()].concat());
    deliver(30..40);

    secrets.write("cert", new.certificate_pem());
    weir.wait_for_log("is not the key of the first certificate");
    deliver(40..50);
    // The files are ahead of the server.
    secrets.write("key", new.pkcs8_key());
    weir.wait_for_log("wants a valid TLS client certificate");
    deliver(50..60);
    front.change(&new_ca.server("127.0.0.1"), Some(&new_ca));
    deliver(60..70);
}

#[test]
fn credentials_are_rotated_with_no_restart_and_refused_in_one_line() {
    let sandbox = Sandbox::with(&["traced_events"]);
    sandbox.set_window("traced_events", 1000);
    let topics = ["a", "b", "c"].map(|suffix| sandbox.topic(suffix, 2));
    for (first, topic) in [0, 10, 20].into_iter().zip(&topics) {
        topic.send_events(first..first + 10);
        topic.commit_everywhere(0);
    }
    let secrets = Secrets::default();
    let url = sandbox.url.replace("://", "://reader_writer@");
    let mut weir = (sandbox.weir(&topics[0], "traced_events").unset(URL))
        .set("WEIR_TOPICS", format!("^{}_", sandbox.name))
        .set("WEIR_CLICKHOUSE_URL_FILE", secrets.write("url", &url))
        .set(
            "WEIR_CLICKHOUSE_PASSWORD_FILE",
            secrets.write("password", "a-secret"),
        )
        .start();
    for topic in &topics {
        let blocked = weir.wait_until_blocked(topic, 1, "query_refused");
        assert_mentions(&blocked.message, &["WEIR_CLICKHOUSE_PASSWORD"]);
    }
    assert_eq!(complaints(&weir.log()).len(), 1, "{}", weir.log());
    secrets.write("password", "not-for-logs\n");
    sandbox.wait_for_rows("SELECT count() FROM traced_events", "30");

    let mut still_works = |warning: &str| {
        weir.wait_for_log(warning);
        wait_until("/readyz", || weir.get("/readyz").0 == 200);
    };
    secrets.write("password", "not-f");
    still_works("not yet using the new contents of WEIR_CLICKHOUSE_PASSWORD_FILE");
    std::fs::remove_file(secrets.path("password")).unwrap();
    still_works("keeping what the file held before");
    secrets.write("password", "not-for-logs\n");
    secrets.write("url", format!("{url}/elsewhere"));
    still_works("a new address takes a restart");
    secrets.write("url", url.replace("reader_writer", "reader%5Fwriter"));
    still_works("now using the new contents of WEIR_CLICKHOUSE_URL_FILE");
    topics[0].send_events(30..40);
    topics[0].wait_until_drained();
    sandbox.assert_ids("traced_events", 0..40);
    assert_hidden(
        &[weir.get("/status").1, weir.stop().log],
        &["a-secret", "not-f"],
    );
}
