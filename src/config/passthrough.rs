//! Settings that go on to librdkafka and to ClickHouse. Their values are never printed.

use std::collections::BTreeMap;
use std::path::Path;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;

use super::{BadSetting, read_secret};
use crate::sink::refusal_of_setting;
use crate::source::refusal_of_option;

pub const KAFKA_PREFIX: &str = "WEIR_KAFKA_OPT_";
pub const CLICKHOUSE_PREFIX: &str = "WEIR_CLICKHOUSE_SETTING_";

type Pairs = BTreeMap<String, String>;

pub fn kafka_options(flags: &[String], environment: &Pairs) -> Result<Pairs, BadSetting> {
    let variable = |name: &str| format!("{KAFKA_PREFIX}{}", name.replace('.', "_").to_uppercase());
    let given = gather(KAFKA_PREFIX, "--kafka-opt", flags, environment)?;
    let given: Pairs = given
        .into_iter()
        .map(|(name, it)| (name.replace('_', "."), it))
        .collect();
    let mut options = Pairs::new();
    for (name, value) in &given {
        let (name, value) = match name.strip_suffix(".file").filter(|name| is_secret(name)) {
            Some(plain) if given.contains_key(plain) => {
                let (plain, file) = (variable(plain), variable(name));
                return Err(BadSetting(format!("set {plain} or {file}, not both")));
            }
            Some(plain) => (plain, read_secret(&variable(name), Path::new(value))?),
            None => (name.as_str(), value.clone()),
        };
        if let Some(reason) = refusal_of_option(name, &value) {
            return Err(BadSetting(format!(
                "{} is refused: {reason}",
                variable(name)
            )));
        }
        if let Err(error) = ClientConfig::new().set(name, &value).create_native_config() {
            let reason = match error {
                KafkaError::ClientConfig(_, reason, ..) if !is_secret(name) => reason,
                _ => "librdkafka has no such property, or does not accept the value".into(),
            };
            return Err(BadSetting(format!("{}: {reason}", variable(name))));
        }
        options.insert(name.to_owned(), value);
    }
    Ok(options)
}

pub fn clickhouse_settings(flags: &[String], environment: &Pairs) -> Result<Pairs, BadSetting> {
    let settings = gather(
        CLICKHOUSE_PREFIX,
        "--clickhouse-setting",
        flags,
        environment,
    )?;
    for (name, value) in &settings {
        if let Some(reason) = refusal_of_setting(name, value) {
            let name = name.to_uppercase();
            return Err(BadSetting(format!(
                "{CLICKHOUSE_PREFIX}{name} is refused: {reason}"
            )));
        }
    }
    Ok(settings)
}

/// Names in lower case. A flag beats a variable.
fn gather(
    prefix: &str,
    flag: &str,
    flags: &[String],
    environment: &Pairs,
) -> Result<Pairs, BadSetting> {
    let variables = (environment.iter())
        .filter_map(|(name, value)| Some(Some((name.strip_prefix(prefix)?, value.as_str()))));
    let pairs = variables.chain(flags.iter().map(|assignment| assignment.split_once('=')));
    let lowered = pairs.map(|pair| {
        let (name, value) = pair.filter(|(name, _)| !name.is_empty())?;
        Some((name.to_lowercase().replace('.', "_"), value.to_owned()))
    });
    let malformed = || {
        BadSetting(format!(
            "{flag} takes NAME=VALUE, and {prefix} a name after it"
        ))
    };
    lowered.collect::<Option<_>>().ok_or_else(malformed)
}

fn is_secret(property: &str) -> bool {
    let endings = [
        "password",
        "secret",
        "passphrase",
        ".pem",
        "username",
        "oauthbearer.config",
    ];
    endings.iter().any(|ending| property.ends_with(ending))
}
