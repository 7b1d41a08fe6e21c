//! When `WEIR_STOP_AT_END` has reached its end.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Ending;
use super::driver::Pipeline;
use super::history::History;
use crate::kafka::Offsets;
use crate::record::Partition;

pub struct Goal {
    /// The end offsets seen at start, of the partitions not known to have reached them.
    ends: Offsets,
    /// A topic went away before its end was reached.
    is_missed: bool,
}

impl Goal {
    pub fn new(ends: Offsets) -> Self {
        Self {
            ends,
            is_missed: false,
        }
    }

    /// Nothing is read from this offset on.
    pub fn end_of(&self, partition: &Partition) -> i64 {
        self.ends.get(partition).copied().unwrap_or(0)
    }

    pub fn keep_topics(&mut self, existing: &BTreeSet<Arc<str>>) {
        self.ends.retain(|partition, end| {
            let exists = existing.contains(&partition.topic);
            if !exists {
                tracing::error!(
                    "{partition} was deleted or hidden before offset {end} was reached"
                );
                self.is_missed = true;
            }
            exists
        });
    }
}

impl Pipeline {
    /// Success waits for the whole group, since any partition may come to this process later.
    /// A process that is left with blocked partitions goes, or two would wait for each other.
    pub(super) fn ending_at_goal(&mut self) -> Option<Ending> {
        let is_at_rest =
            self.is_at_rest() && !self.topics.values().any(|it| it.batcher.is_retrying());
        // The committed offsets stand at the seam, which may be the end.
        if self.goal.is_some() && self.history.as_ref().is_some_and(History::is_under_way) {
            let blocked = self.history_deadlock().filter(|_| is_at_rest)?;
            tracing::error!("stopped in the history: {}", blocked.message);
            return Some(Ending::Blocked);
        }
        let goal = self.goal.as_mut()?;
        let survey = &self.survey;
        let owned: BTreeSet<_> = self.delivery.partitions().map(|it| it.partition).collect();
        let own_offsets = (self.delivery.partitions())
            .filter_map(|it| Some((it.partition.clone(), it.committed?)));
        let committed: Offsets = survey
            .committed
            .clone()
            .into_iter()
            .chain(own_offsets)
            .collect();
        goal.ends.retain(|partition, end| {
            // An offset past the partition's end is a gap.
            let highest = survey.ends.get(partition).map_or(*end, |now| *now.max(end));
            !committed
                .get(partition)
                .is_some_and(|offset| (*end..=highest).contains(offset))
        });
        let remaining = goal.ends.iter().map(|(partition, end)| {
            let start = committed
                .get(partition)
                .or(survey.beginnings.get(partition));
            (end - start.unwrap_or(&0)).max(0) as u64
        });
        self.reporter.show_remaining(remaining.sum());

        let unfinished = goal
            .ends
            .keys()
            .filter(|partition| owned.contains(partition));
        let stops: Vec<_> = unfinished
            .map(|it| self.reporter.blocked(it))
            .collect::<Option<_>>()?;
        match stops[..] {
            _ if !is_at_rest => None,
            [first, ..] => {
                let (count, message) = (stops.len(), &first.message);
                tracing::error!("stopped at the end, with {count} blocked: {message}");
                Some(Ending::Blocked)
            }
            [] if !goal.ends.is_empty() => None,
            [] if goal.is_missed => Some(Ending::Blocked),
            [] => {
                tracing::info!("every partition has reached its end");
                Some(Ending::Done)
            }
        }
    }
}
