//! Settings that go on to librdkafka and to ClickHouse. Their values are never printed.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;

use super::BadSetting;
use crate::clickhouse::SettingConflict;
use crate::kafka::{self, is_own_property, refusal_of_option, variable_of};
use crate::secrets::{SecretSource, Sources};

pub const KAFKA_PREFIX: &str = kafka::VARIABLE_PREFIX;
pub const CLICKHOUSE_PREFIX: &str = "WEIR_CLICKHOUSE_SETTING_";

type Pairs = BTreeMap<String, String>;

/// Returns the properties that are given directly, and the files that hold the others.
pub fn kafka_options(
    flags: &[String],
    environment: &Pairs,
) -> Result<(Pairs, Sources), BadSetting> {
    let given = gather(KAFKA_PREFIX, "--kafka-opt", flags, environment)?;
    let given: Pairs = given
        .into_iter()
        .map(|(name, it)| (name.replace('_', "."), it))
        .collect();
    let (mut options, mut files) = (Pairs::new(), Sources::default());
    for (name, value) in &given {
        match name.strip_suffix(".file").filter(|name| is_secret(name)) {
            Some(plain) if given.contains_key(plain) => {
                let (plain, file) = (variable_of(plain), variable_of(name));
                return Err(BadSetting(format!("set {plain} or {file}, not both")));
            }
            Some(plain) => {
                check_option(plain, "any text")?;
                files.add(plain, SecretSource::file(variable_of(name), value));
            }
            None => {
                check_option(name, value)?;
                options.insert(name.clone(), value.clone());
            }
        }
    }
    Ok((options, files))
}

fn check_option(name: &str, value: &str) -> Result<(), BadSetting> {
    let variable = variable_of(name);
    if let Some(reason) = refusal_of_option(name, value) {
        return Err(BadSetting(format!("{variable} is refused: {reason}")));
    }
    if is_own_property(name) {
        return Ok(());
    }
    let reason = match ClientConfig::new().set(name, value).create_native_config() {
        Ok(_) => return Ok(()),
        Err(KafkaError::ClientConfig(_, reason, ..)) if !is_secret(name) => reason,
        Err(_) => "librdkafka has no such property, or does not accept the value".into(),
    };
    Err(BadSetting(format!("{variable}: {reason}")))
}

pub fn clickhouse_settings(flags: &[String], environment: &Pairs) -> Result<Pairs, BadSetting> {
    let mut settings = gather(
        CLICKHOUSE_PREFIX,
        "--clickhouse-setting",
        flags,
        environment,
    )?;
    for (name, value) in settings.clone() {
        let variable = format!("{CLICKHOUSE_PREFIX}{}", name.to_uppercase());
        match SettingConflict::of(&name, &value) {
            Some(SettingConflict::Refused(reason)) => {
                return Err(BadSetting(format!("{variable} is refused: {reason}")));
            }
            Some(SettingConflict::Ignored(reason)) => {
                tracing::warn!("{variable} is ignored: {reason}");
                settings.remove(&name);
            }
            None => {}
        }
    }
    Ok(settings)
}

/// Collects the variables and flags, with their names in lower case. A flag overrides a variable.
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
        "oauthbearer.client.id",
        "oauthbearer.config",
    ];
    endings.iter().any(|ending| property.ends_with(ending))
}
