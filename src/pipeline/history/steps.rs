//! How far a partition may read its files, and the steps that take it past them.

use super::stops::{self, Holdup};
use crate::backfill::{Failure, position};
use crate::delivery::{Moment, OwnedPartition, Range};
use crate::observe::Blocked;
use crate::pipeline::batches::Load;
use crate::pipeline::driver::Pipeline;
use crate::record::{Partition, RecordId};
use crate::write::blank_intent;

impl Pipeline {
    /// A partition that has lost its seam stands still, and with it the switch.
    pub(super) fn limit_of(&self, partition: &Partition) -> i64 {
        let history = self.history_of(partition);
        let history = history.filter(|_| self.seam_gap(partition).is_none());
        history.map_or(0, |it| it.tracker.limit())
    }

    pub(super) fn seam_gap(&self, partition: &Partition) -> Option<Blocked> {
        let seam = RecordId {
            partition: partition.clone(),
            offset: self
                .history_of(partition)?
                .tracker
                .course()?
                .start_of(partition.index),
        };
        // The survey may be older than the seam, so only its beginning counts.
        let held = *self.survey.beginnings.get(partition)?..i64::MAX;
        stops::gap(&seam, held, None, true)
            .filter(|_| !self.context.config.accepted_gaps.contains(&seam))
    }

    /// Switches the partitions to the topic, or takes one past a split that is given up.
    pub(super) fn move_on(&mut self, places: Vec<RecordId>, now: Moment) {
        let Some(history) = &mut self.history else {
            return;
        };
        let Some(course) = history
            .tracker
            .course()
            .filter(|_| history.tracker.is_complete())
        else {
            return self.pass_failures(places);
        };
        history.progress.completed(now);
        if !history.may_switch() {
            return;
        }
        let to_seam = |place: &RecordId| Range {
            partition: place.partition.index,
            start: place.offset,
            end: course.start_of(place.partition.index),
            dead_letters: Vec::new(),
        };
        let mut ranges = Vec::from_iter(places.iter().map(to_seam));
        let name = history.reading.topic.clone();
        let Some(topic) = self.topics.get(&name) else {
            return;
        };
        // One that waits for another process to follow its last batch is not being read.
        let being_read = topic.batcher.in_history();
        ranges.retain(|range| being_read.contains(&range.partition));
        if ranges.is_empty() || topic.waiting().is_some() || self.delivery.is_busy(&name) {
            return;
        }
        history.progress.switching();
        self.offer(name.clone(), blank_intent(ranges.clone()), Load::default());
        for range in ranges {
            self.read(Partition::new(name.clone(), range.partition), range.end);
        }
    }

    fn pass_failures(&mut self, places: Vec<RecordId>) {
        for place in places {
            if self.context.config.accepted_gaps.contains(&place)
                && let Some(failure) = self.failure_at(&place).cloned()
                && self.stands_at(&place)
            {
                tracing::warn!("passing the rest of a split, as WEIR_ACCEPT_GAP says: {failure}");
                self.jump(place, position(failure.split + 1, 0), 0);
            }
        }
    }

    pub(super) fn failure_at(&self, RecordId { partition, offset }: &RecordId) -> Option<&Failure> {
        let feed = self.history_of(partition)?.feed.as_ref()?;
        feed.failure_at(partition.index, *offset)
    }

    /// With `WEIR_STOP_AT_END`, what blocks the load once nothing else of it can go on here.
    pub(in crate::pipeline) fn history_deadlock(&self) -> Option<&crate::observe::BlockedStatus> {
        let history = self.history.as_ref()?;
        let tracker = &history.tracker;
        let mut first = None;
        for OwnedPartition {
            partition,
            committed,
            ..
        } in self.delivery.partitions()
        {
            let blocked = self.reporter.blocked(partition);
            let has_work = committed.is_some_and(|it| it < tracker.limit());
            if has_work && blocked.is_none() {
                return None;
            }
            first = first.or(blocked);
        }
        let cannot_close = matches!(history.holdup, Some(Holdup::Blocked(_)));
        first.filter(|_| !tracker.is_complete() || cannot_close)
    }
}
