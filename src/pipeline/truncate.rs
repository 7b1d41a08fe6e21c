//! Applying a source table's truncate, as a batch of its own.
//!
//! It is a DELETE of the rows that precede the record, not a TRUNCATE. That is harmless to repeat
//! and to run late, so it needs neither an intent nor a lease, and it keeps the table's tokens.

use std::sync::Arc;
use std::time::Duration;

use super::Context;
use super::driver::Pipeline;
use super::jobs::{Job, JobId, Report};
use crate::batch::{Rejection, Stop};
use crate::clickhouse::TargetError;
use crate::delivery::Moment;
use crate::encode::Plan;
use crate::observe::messages;
use crate::observe::{Blocked, Trouble};
use crate::record::{Partition, RecordId};
use crate::target::look;

const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The truncate at which a topic stands.
pub struct Truncate {
    place: RecordId,
    job: Option<Job>,
    retry_at: Moment,
    blocked: Option<Blocked>,
}

#[derive(Debug, thiserror::Error)]
pub enum TruncateError {
    #[error("{0}")]
    Uncertain(String),
    #[error(transparent)]
    Target(#[from] TargetError),
    #[error("{0:#}")]
    Passing(anyhow::Error),
}

impl TruncateError {
    fn passes(&self) -> bool {
        match self {
            Self::Uncertain(_) => false,
            Self::Target(error) => messages::explain_target_error(error).is_none(),
            Self::Passing(_) => true,
        }
    }
}

impl Truncate {
    pub fn blocked_at(&self, partition: &Partition, offset: i64) -> Option<Blocked> {
        let is_here = self.place.partition == *partition && self.place.offset == offset;
        self.blocked.clone().filter(|_| is_here)
    }
}

/// The SQL condition for the rows that a record truncates, if it is a truncate to be applied.
pub fn truncation_of(stop: &Stop) -> Option<&str> {
    match stop {
        Stop::BadRecord(Rejection::Misfit(bad)) => bad.truncation(),
        _ => None,
    }
}

impl Pipeline {
    pub(super) fn start_truncates(&mut self, now: Moment) {
        let mut met = Vec::new();
        for (name, topic) in &mut self.topics {
            let found = topic.batcher.stopped().find_map(|(index, stopped)| {
                let condition = truncation_of(&stopped.stop)?.to_owned();
                let plan = topic.batcher.plan(&stopped.waiter.as_ref()?.table)?.clone();
                let partition = Partition::new(name.clone(), index);
                let offset = stopped.offset;
                Some((RecordId { partition, offset }, plan, condition))
            });
            topic
                .truncate
                .take_if(|old| found.as_ref().is_none_or(|it| it.0 != old.place));
            met.extend(found);
        }
        for (place, plan, condition) in met {
            let is_reached = self.stands_at(&place);
            let Some(topic) = self.topics.get_mut(&place.partition.topic) else {
                continue;
            };
            let name = place.partition.topic.clone();
            let truncate = topic.truncate.get_or_insert(Truncate {
                place,
                job: None,
                retry_at: now,
                blocked: None,
            });
            if is_reached && truncate.job.is_none() && now >= truncate.retry_at {
                let work = apply(self.context.clone(), name, plan, condition);
                truncate.job = Some(Job::spawn(
                    &self.context,
                    &self.mailbox,
                    work,
                    Report::Truncated,
                ));
            }
        }
    }

    pub(super) fn truncated(&mut self, job: JobId, result: Result<(), TruncateError>) {
        let mut truncates = self
            .topics
            .values_mut()
            .filter_map(|topic| topic.truncate.as_mut());
        let Some(truncate) = truncates.find(|it| it.job.as_ref().is_some_and(|it| it.id() == job))
        else {
            return;
        };
        (truncate.job, truncate.retry_at) = (None, self.context.now() + RETRY_INTERVAL);
        let place = truncate.place.clone();
        truncate.blocked = match &result {
            Err(error) if !error.passes() => {
                Some(messages::truncate(&place.partition, place.offset, error))
            }
            _ => None,
        };
        match result {
            Ok(()) if self.stands_at(&place) => {
                tracing::info!("applied the truncate at {place}");
                let next = place.offset + 1;
                self.jump(place, next, 1);
            }
            Err(error) if error.passes() => {
                let trouble = match &error {
                    TruncateError::Target(error) => error.into(),
                    _ => Trouble::Other,
                };
                self.context.count_retry("clickhouse", trouble);
                tracing::warn!("the truncate at {place} waits, and weir keeps trying: {error}");
            }
            _ => {}
        }
    }
}

async fn apply(
    context: Arc<Context>,
    topic: Arc<str>,
    plan: Arc<Plan>,
    condition: String,
) -> Result<(), TruncateError> {
    let (config, table) = (&context.config, &plan.table().name);
    // Asked now, since a partition may have been added just before the record was produced.
    let asking = context.clone();
    let partitions =
        tokio::task::spawn_blocking(move || asking.metadata.partitions(&asking.config.topics));
    let partitions = partitions.await.unwrap_or_else(|error| Err(error.into()));
    let partitions = partitions.map_err(TruncateError::Passing)?;
    let (own, others): (Vec<_>, Vec<_>) = partitions.iter().partition(|it| it.topic == topic);
    let target = look(&context.clickhouse, config, table, Some(plan.clone())).await?;
    if own.is_empty() || !Arc::ptr_eq(&target.plan, &plan) {
        return Err(TruncateError::Passing(anyhow::anyhow!(
            "{table} or its topic has just changed"
        )));
    }
    let tells_topics_apart = plan
        .table()
        .columns
        .iter()
        .any(|column| column.name == "_topic");
    let sharer = others
        .iter()
        .find(|it| config.route_of(&it.topic).may_lead_to(table));
    let uncertainty = match sharer.filter(|_| !tells_topics_apart) {
        _ if own.len() > 1 => {
            format!(
                "{topic} has {} partitions, so what came before it is unknown",
                own.len()
            )
        }
        Some(other) => format!(
            "{table} holds {} too, and has no _topic column",
            other.topic
        ),
        None if plan.table().sharding.is_some() => format!(
            "{table} is a Distributed table, which takes no DELETE. On each shard, the statement \
             is ALTER TABLE {} DELETE WHERE {condition}",
            plan.table().local_name().quoted()
        ),
        None if target.has_views => format!("the views of {table} would keep the old rows"),
        None => {
            let delete = format!(
                "ALTER TABLE {} DELETE WHERE {condition} SETTINGS mutations_sync = 2",
                table.quoted()
            );
            return Ok(context
                .clickhouse
                .execute(&delete)
                .await
                .map_err(TargetError::from)?);
        }
    };
    Err(TruncateError::Uncertain(uncertainty))
}
