//! What is shipped: the crate, the completions, the Makefile's help and the settings in docker/.

use std::fs;
use std::path::Path;
use std::process::Command;

use regex::Regex;

use crate::support::servers::server::free_port;
use crate::support::{Launch, Sandbox, Topic, assert_mentions, deployed};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[track_caller]
fn output_of(command: &mut Command) -> String {
    let output = command.current_dir(ROOT).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_crate_has_every_file_that_its_source_includes() {
    let list = ["package", "--list", "--allow-dirty", "--offline"];
    let listed = output_of(Command::new(env!("CARGO")).args(list));
    let real = |path: &Path| path.canonicalize().ok();
    let packed = Vec::from_iter(
        listed
            .lines()
            .filter_map(|it| real(&Path::new(ROOT).join(it))),
    );
    let inclusion = Regex::new(r#"include_(?:str|bytes)!\(\s*"([^"]+)""#).unwrap();
    let mut needed = vec![Path::new(ROOT).join("Cargo.lock")];
    for entry in walkdir::WalkDir::new(Path::new(ROOT).join("src")) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|it| it == "rs") {
            let source = fs::read_to_string(&path).unwrap();
            let included = inclusion.captures_iter(&source);
            needed.extend(included.map(|it| path.with_file_name(&it[1])));
            needed.push(path);
        }
    }
    assert!(needed.iter().any(|it| it.ends_with("sql/dead_letters.sql")));
    needed.retain(|path| !real(path).is_some_and(|it| packed.contains(&it)));
    assert!(needed.is_empty(), "not in the crate: {needed:?}");
}

#[test]
fn the_version_and_the_completions_need_no_settings() {
    let says = |arguments| Launch::bare().args(arguments).run().expect_code(0).stdout;
    assert_eq!(
        says(&["--version"]),
        format!("weir {}\n", env!("CARGO_PKG_VERSION"))
    );
    assert_mentions(
        &says(&["completions", "zsh"]),
        &["#compdef weir", "--kafka-brokers"],
    );
    assert_mentions(&says(&["completions", "fish"]), &["-l kafka-brokers"]);
    let script = tempfile::NamedTempFile::new().unwrap();
    fs::write(&script, says(&["completions", "bash"])).unwrap();
    let press_tab = r#". "$0"; COMP_WORDS=(weir check --on-e); COMP_CWORD=2
                       _weir weir --on-e check; echo "${COMPREPLY[@]}""#;
    let offered = output_of(
        Command::new("bash")
            .args(["-c", press_tab])
            .arg(script.path()),
    );
    assert_eq!(offered, "--on-error\n");
    Launch::bare()
        .args(&["completions", "sh"])
        .run()
        .expect_code(2);
}

#[test]
fn make_help_lists_every_target() {
    let makefile = fs::read_to_string(Path::new(ROOT).join("Makefile")).unwrap();
    let help = output_of(Command::new("make").arg("help"));
    for target in Regex::new(r"(?m)^([a-z][a-z0-9-]*):")
        .unwrap()
        .captures_iter(&makefile)
    {
        assert_mentions(&help, &[&format!("make {} ", &target[1])]);
    }
}

#[test]
fn the_settings_in_docker_move_a_change_and_pass_the_health_check() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    for file in ["compose.yaml", "kubernetes.yaml"] {
        let sandbox = Sandbox::with(&[]);
        let topic = Topic::create(
            &sandbox.brokers,
            &sandbox.name,
            format!("{}.public.orders", sandbox.name),
            1,
            &[],
        );
        let change = r#"{"op":"c","before":null,"after":{"id":7},
            "source":{"connector":"postgresql","db":"d","schema":"public","table":"orders","lsn":1}}"#;
        let producer = topic.producer();
        producer.send_record(
            producer
                .record(0)
                .key(&br#"{"id":7}"#[..])
                .payload(change.as_bytes()),
        );
        producer.flush();
        let launch = deployed::launch(file, &sandbox, secret.path())
            .set("WEIR_HTTP_ADDR", format!("127.0.0.1:{}", free_port()));
        let health = launch.args(&["health"]);
        assert_mentions(&health.run().expect_code(1).log, &["no healthy weir"]);
        let mut weir = launch.start();
        sandbox.wait_for_rows("SELECT id FROM orders_live", "7");
        assert_eq!(health.run().expect_code(0).stdout, "ok\n");
        let log = weir.stop().log;
        assert!(!log.contains("is not a setting"), "{log}");
    }
}
