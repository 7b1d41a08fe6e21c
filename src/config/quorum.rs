//! How many replicas must have an insert before it counts as stored.

use std::collections::BTreeMap;
use std::time::Duration;

use super::BadSetting;

#[derive(clap::Args)]
pub struct QuorumArgs {
    /// How many replicas of a Replicated table must have an insert: a number, or auto for a majority
    #[arg(long, help_heading = "ClickHouse", value_name = "COUNT", value_parser = quorum)]
    clickhouse_quorum: Option<String>,
}

fn quorum(text: &str) -> Result<String, &'static str> {
    match text.parse::<u16>() {
        Ok(count @ 1..) => Ok(count.to_string()),
        _ if text == "auto" => Ok(text.to_owned()),
        _ => Err("expected a number of replicas from 1, or auto"),
    }
}

impl QuorumArgs {
    /// Adds to the user's own settings for inserts.
    pub fn add_to(
        &self,
        mut settings: BTreeMap<String, String>,
        timeout: Duration,
    ) -> Result<BTreeMap<String, String>, BadSetting> {
        let Some(quorum) = &self.clickhouse_quorum else {
            return Ok(settings);
        };
        if (settings.insert("insert_quorum".into(), quorum.clone())).is_some() {
            return Err(BadSetting(
                "set WEIR_CLICKHOUSE_QUORUM or WEIR_CLICKHOUSE_SETTING_INSERT_QUORUM, not both"
                    .into(),
            ));
        }
        // The server gives up before weir does, so that the query has ended when the resend
        // arrives.
        let quorum_timeout = (timeout * 3 / 4).as_millis().to_string();
        for (name, value) in [
            ("insert_quorum_timeout", quorum_timeout),
            ("insert_quorum_parallel", "1".into()),
        ] {
            settings.entry(name.into()).or_insert(value);
        }
        Ok(settings)
    }
}
