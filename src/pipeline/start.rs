//! What is settled once, before the group is joined.

use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::Context;
use super::history::History;
use super::survey::Survey;
use crate::clickhouse::ClickHouseError;
use crate::config::{BadSetting, Start};
use crate::error::StepError;
use crate::kafka::Offsets;
use crate::observe::Status;

pub struct Beginning {
    pub survey: Survey,
    /// Where `WEIR_START` points. Any other partition with no offset is new, and read whole.
    pub starts: Offsets,
    pub history: Option<History>,
}

/// Waits for the servers for as long as it takes. `None` if weir is told to stop meanwhile.
pub fn survey_and_check(context: &Context) -> Result<Option<Beginning>> {
    let mut last_message = String::new();
    while !context.is_stopping() {
        let error = match attempt(context) {
            Ok(beginning) => return Ok(Some(beginning)),
            Err(error) if error.is::<BadSetting>() => return Err(error),
            Err(error) => error,
        };
        let message = format!("{error:#}");
        if message != last_message {
            tracing::warn!("cannot start yet, and will keep trying: {message}");
        }
        let error = error
            .downcast::<ClickHouseError>()
            .map_or_else(StepError::Metadata, StepError::from);
        context.count_retry(error.triage().label);
        context.shared.publish(Status {
            retrying: Some(message.clone()),
            ..context.blank_status()
        });
        last_message = message;
        thread::park_timeout(Duration::from_secs(1));
    }
    Ok(None)
}

fn attempt(context: &Context) -> Result<Beginning> {
    let (config, metadata) = (&context.config, &context.metadata);
    let (survey, commits, wholeness) = Survey::first(context)?;
    let (partitions, topics) = (
        Vec::from_iter(survey.partitions.keys().cloned()),
        survey.topics(),
    );
    let is_new_group = survey.committed.is_empty();
    // Otherwise a partition with no leader holds up no other.
    if is_new_group || config.stop_at_end {
        wholeness?;
    }
    let routes: Vec<_> = topics.iter().map(|topic| config.route_of(topic)).collect();
    let guards_rows = is_new_group && config.start.is_none();
    if let Some(table) = context.runtime.block_on(context.writer.check_targets( &routes, guards_rows))?
        // Another process may have begun meanwhile, and written those rows.
        && metadata.committed(&partitions)?.is_empty()
    {
        return Err(BadSetting(format!(
            "WEIR_START is required: group {:?} has no offsets and {table} already has rows, so \
             reading from the beginning may store records twice. Set it to earliest, latest or a \
             time such as 2026-01-31T12:00:00Z",
            config.kafka.group
        ))
        .into());
    }
    let starts = match config.start.filter(|_| is_new_group) {
        None | Some(Start::Earliest) => Offsets::new(),
        Some(Start::Latest) => survey.ends.clone(),
        Some(Start::Time(time_ms)) => metadata.offsets_at(&partitions, time_ms)?,
    };
    for name in config
        .topics
        .names
        .iter()
        .filter(|name| !topics.contains(name.as_str()))
    {
        let absent = format!("topic {name} does not exist, or this user cannot see it");
        if config.stop_at_end {
            return Err(BadSetting(format!("WEIR_TOPICS: {absent}, so it has no end")).into());
        }
        tracing::warn!("{absent}; it is read from its beginning once it is there");
    }
    if topics.is_empty() && config.topics.names.is_empty() {
        tracing::warn!("no topic matches WEIR_TOPICS yet");
    }
    let history = History::of(context, &commits);
    Ok(Beginning {
        survey,
        starts,
        history,
    })
}
