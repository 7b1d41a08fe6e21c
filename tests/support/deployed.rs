//! The files in docker/, for tests that run their settings outside a container.

use std::path::Path;

use super::{Launch, Sandbox};

/// The sandbox's name takes the place of `shop`, which names the databases, topics and group.
pub fn file(name: &str, sandbox: &Sandbox) -> String {
    let path = format!("{}/docker/{name}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
    text.replace("shop", &sandbox.name)
}

/// Each `WEIR_NAME: 'value'` of a YAML file, with the test servers' addresses and user.
pub fn launch(name: &str, sandbox: &Sandbox, empty_file: &Path) -> Launch {
    let yaml = file(name, sandbox);
    let lines = yaml.lines().map(str::trim_start);
    lines
        .filter(|it| it.starts_with("WEIR_"))
        .fold(Launch::bare(), |launch, line| {
            let setting = line.strip_suffix('\'').and_then(|it| it.split_once(": '"));
            let (variable, value) = setting.expect("a setting is in single quotes");
            match variable {
                "WEIR_KAFKA_BROKERS" => launch.set(variable, &sandbox.brokers),
                "WEIR_CLICKHOUSE_URL" => launch.set(variable, &sandbox.url),
                "WEIR_CLICKHOUSE_USER" => launch.set(variable, "default"),
                "WEIR_CLICKHOUSE_PASSWORD_FILE" => launch.set(variable, empty_file.display()),
                _ => launch.set(variable, value),
            }
        })
}
