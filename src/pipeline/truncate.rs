//! Applying a source table's truncate, as a batch of its own.
//!
//! It is a DELETE of the rows that precede the record, not a TRUNCATE. That is harmless to repeat
//! and to run late, so it needs neither an intent nor a lease, and it keeps the table's tokens.

use std::time::Duration;

use super::driver::Pipeline;
use super::jobs::{Job, JobId, Report};
use crate::batch::Stop;
use crate::delivery::Moment;
use crate::error::StepError;
use crate::observe::Blocked;
use crate::record::{Partition, RecordId};

const RETRY_INTERVAL: Duration = Duration::from_secs(3);

/// The truncate at which a topic stands.
pub struct Truncate {
    place: RecordId,
    job: Option<Job>,
    retry_at: Moment,
    blocked: Option<Blocked>,
}

impl Truncate {
    pub fn blocked_at(&self, partition: &Partition, offset: i64) -> Option<Blocked> {
        let is_here = self.place.partition == *partition && self.place.offset == offset;
        self.blocked.clone().filter(|_| is_here)
    }
}

impl Pipeline {
    pub(super) fn start_truncates(&mut self, now: Moment) {
        let mut met = Vec::new();
        for (name, topic) in &mut self.topics {
            let found = topic.batcher.stopped().find_map(|(index, stopped)| {
                let Stop::Truncate(condition) = &stopped.stop else {
                    return None;
                };
                let plan = topic.batcher.plan(&stopped.waiter.as_ref()?.table)?.clone();
                let partition = Partition::new(name.clone(), index);
                let offset = stopped.offset;
                Some((RecordId { partition, offset }, plan, condition.clone()))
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

            let truncate = topic.truncate.get_or_insert(Truncate {
                place,
                job: None,
                retry_at: now,
                blocked: None,
            });
            if is_reached && truncate.job.is_none() && now >= truncate.retry_at {
                let (writer, place) = (self.context.writer.clone(), truncate.place.clone());
                let work = async move { writer.truncate(place, plan, &condition).await };
                truncate.job = Some(Job::spawn(
                    &self.context,
                    &self.mailbox,
                    work,
                    Report::Truncated,
                ));
            }
        }
    }

    pub(super) fn truncated(&mut self, job: JobId, result: Result<(), StepError>) {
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
        truncate.blocked = result
            .as_ref()
            .err()
            .and_then(|it| it.triage().disposition.into_block());
        let passes = truncate.blocked.is_none();
        match result {
            Ok(()) if self.stands_at(&place) => {
                tracing::info!("applied the truncate at {place}");
                let next = place.offset + 1;
                self.jump(place, next, 1);
            }
            Err(error) if passes => {
                self.context.count_retry(error.triage().label);
                tracing::warn!("the truncate at {place} waits, and weir keeps trying: {error}");
            }
            _ => {}
        }
    }
}
