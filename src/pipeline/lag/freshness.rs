//! Putting the lags, the probe and the survey together, for the status.

use std::collections::BTreeMap;

use super::Standing;
use super::probe::Question;
use crate::delivery::Moment;
use crate::observe::{Freshness, PartitionStatus};
use crate::pipeline::driver::Pipeline;

impl Pipeline {
    /// `statuses` are those of the owned partitions, in their order.
    pub(in crate::pipeline) fn add_freshness(
        &mut self,
        statuses: &mut [PartitionStatus],
        now: Moment,
    ) {
        let (reporter, survey) = (&mut self.reporter, &self.survey);
        let now_ms = jiff::Timestamp::now().as_millisecond();
        while let Some((partition, head)) = reporter.probe.next_answer() {
            if self
                .delivery
                .partitions()
                .any(|it| *it.partition == partition)
            {
                reporter.lags.learn(partition, head, now_ms);
            }
        }
        for (name, topic) in &self.topics {
            reporter.learn(name, topic.batcher.heads());
        }
        let mut questions = BTreeMap::new();
        for (owned, status) in self.delivery.partitions().zip(statuses) {
            let partition = owned.partition;
            let is_paused = self.topics.get(&partition.topic).is_none_or(|it| it.paused);
            let committed = status
                .committed
                .or(survey.committed.get(partition).copied());
            let reading = committed.zip(status.end).map(|(committed, end)| {
                let standing = Standing {
                    committed,
                    end,
                    is_stuck: is_paused || status.blocked.is_some() || status.batch.is_some(),
                };
                reporter.lags.read(partition, standing, (now, now_ms))
            });
            if let Some(offset) = reading.as_ref().and_then(|it| it.wanted)
                && !survey.lacks_leader(partition)
                && let Some(beginning) = survey.beginnings.get(partition)
            {
                let from = offset.max(*beginning);
                questions.insert(partition.clone(), Question { offset, from });
            }
            let answered = survey.answered.get(partition).copied().unwrap_or_default();
            let held_back = survey.held_back.get(partition);
            status.freshness = Freshness {
                lag_seconds: reading.and_then(|it| it.seconds),
                staleness_seconds: now.saturating_sub(answered).as_secs_f64(),
                held_back_offsets: held_back.map_or(0, |it| it.offsets),
                held_back_seconds: held_back
                    .map_or(0., |it| answered.saturating_sub(it.since).as_secs_f64()),
            };
        }
        reporter.probe.ask(&self.context.config.kafka, questions);
    }
}
