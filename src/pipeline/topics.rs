//! The topics of which this process owns a partition, and what they share: the memory for batches,
//! the reader's fetches, and the turns to seal a batch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::offsets::OffsetsSnapshot;
use super::topic::{InspectionOutcome, Topic};
use crate::config::Config;
use crate::delivery::Moment;
use crate::kafka::Offsets;
use crate::observe::{Blocks, Metrics};
use crate::process::dedup::DedupMemory;
use crate::record::Partition;

/// How many batches may be prepared or written at once.
const CONCURRENT_BATCHES: usize = 16;
/// Fewer quiet partitions cost the fetches of a backlog too little to be worth a rest.
const MIN_RESTING: usize = 16;
const SMALL_BATCH_BYTES: usize = 256 << 10;

pub struct OwnedTopics {
    config: Arc<Config>,
    metrics: Arc<Metrics>,
    dedup_memory: Arc<DedupMemory>,
    by_name: BTreeMap<Arc<str>, Topic>,
    /// The most that plans have ever taken.
    peak_plan_bytes: usize,
}

/// A topic that has records to seal.
struct Candidate {
    name: Arc<str>,
    due: Moment,
    is_small: bool,
}

impl OwnedTopics {
    pub fn new(config: Arc<Config>, metrics: Arc<Metrics>) -> Self {
        Self {
            dedup_memory: DedupMemory::new(config.memory.dedup),
            config,
            metrics,
            by_name: BTreeMap::new(),
            peak_plan_bytes: 0,
        }
    }

    pub fn add(&mut self, name: &Arc<str>) {
        self.by_name.entry(name.clone()).or_insert_with(|| {
            let (config, metrics) = (self.config.clone(), self.metrics.clone());
            Topic::new(name.clone(), config, metrics, &self.dedup_memory)
        });
    }

    pub fn retain_owned(&mut self, owned: &BTreeSet<&Partition>) {
        let names = BTreeSet::from_iter(owned.iter().map(|partition| &partition.topic));
        self.by_name.retain(|name, _| names.contains(name));
    }

    pub fn get(&self, name: &str) -> Option<&Topic> {
        self.by_name.get(name)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Topic> {
        self.by_name.get_mut(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Arc<str>, &Topic)> {
        self.by_name.iter()
    }

    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = (&Arc<str>, &mut Topic)> {
        self.by_name.iter_mut()
    }

    /// Whether all that was read and can be sealed has been offered.
    pub fn are_at_rest(&self) -> bool {
        self.by_name.values().all(|topic| {
            let has_open_batch = !topic.is_paused() && topic.batcher().opened().is_some();
            topic.waiting_batch().is_none() && !has_open_batch
        })
    }

    /// What their batches, their plans and their dedup windows take.
    pub fn memory_used(&self) -> usize {
        self.batch_bytes() + self.plan_bytes() + self.dedup_memory.used()
    }

    /// Plans may take a quarter of the memory for batches, and beyond that idle ones are dropped.
    /// What that frees stays with the threads that made them, so batches do not get it back.
    pub fn room_for_batches(&self, bytes_in_flight: usize) -> usize {
        let memory = self.config.memory.batches;
        let for_batches = memory - self.peak_plan_bytes.min(memory / 2);
        for_batches.saturating_sub(self.batch_bytes() + bytes_in_flight)
    }

    fn batch_bytes(&self) -> usize {
        let of = |topic: &Topic| {
            topic.batcher().bytes() + topic.waiting_batch().map_or(0, |it| it.bytes)
        };
        self.by_name.values().map(of).sum()
    }

    fn plan_bytes(&self) -> usize {
        let topics = self.by_name.values();
        topics.map(|topic| topic.batcher().plan_bytes()).sum()
    }

    /// Makes room for the new plans that an inspection of the topic would bring. Says whether the
    /// inspection should rather wait for the open batch, whose sealing will free its plans.
    pub fn make_room_for_plans(&mut self, name: &str) -> bool {
        let is_full = |topics: &Self| topics.plan_bytes() > topics.config.memory.batches / 4;
        let wants_plans = self
            .get(name)
            .is_some_and(|it| it.batcher().awaits_tables());
        if !wants_plans || !is_full(self) {
            return false;
        }
        (self.by_name.values_mut()).for_each(|topic| topic.batcher_mut().forget_idle_tables());
        let topic = &self.by_name[name];
        is_full(self) && !topic.is_paused() && topic.batcher().opened().is_some()
    }

    /// Takes in one inspection that has ended.
    pub fn poll_inspection(
        &mut self,
        blocks: &mut Blocks,
        now: Moment,
    ) -> Option<(Arc<str>, InspectionOutcome)> {
        let (name, outcome) = (self.by_name.iter_mut())
            .find_map(|(name, topic)| Some((name, topic.poll_inspection(blocks, now)?)))
            .map(|(name, outcome)| (name.clone(), outcome))?;
        self.peak_plan_bytes = self.peak_plan_bytes.max(self.plan_bytes());
        if let Some(message) = &outcome.new_retry {
            // One server's trouble reaches every topic, and the first topic stands for all.
            let alike = self
                .by_name
                .values()
                .filter(|it| it.retrying() == Some(message));
            if alike.count() == 1 {
                tracing::warn!("{name} waits, and weir keeps trying: {message}");
            }
        }
        Some((name, outcome))
    }

    /// The topics whose batch is to be sealed now, and when the next one is due. With `hurry`, every
    /// open batch is due. `is_free` tells whether a topic may have a new batch.
    pub fn due(
        &self,
        hurry: bool,
        batches_in_flight: usize,
        is_free: impl Fn(&str) -> bool,
        offsets: &OffsetsSnapshot,
        now: Moment,
    ) -> (Vec<Arc<str>>, Option<Moment>) {
        let may_seal = |(name, topic): &(&Arc<str>, &Topic)| {
            !topic.is_paused() && !topic.is_inspecting() && is_free(name)
        };
        let candidates = self.iter().filter(may_seal).filter_map(|(name, topic)| {
            let batcher = topic.batcher();
            let due = if hurry {
                batcher.opened()?
            } else {
                batcher.due(|index| offsets.end_of(name, index))?
            };
            let (name, is_small) = (name.clone(), batcher.bytes() < SMALL_BATCH_BYTES);
            Some(Candidate {
                name,
                due,
                is_small,
            })
        });
        let waiting = self
            .by_name
            .values()
            .filter_map(Topic::waiting_batch)
            .count();
        let turns = CONCURRENT_BATCHES.saturating_sub(waiting + batches_in_flight);
        let early = now + self.config.batch_limits.wait / 2;
        choose(candidates.collect(), turns, now, early)
    }

    /// While a backlog is read, partitions whose ends have not moved between two snapshots are not
    /// fetched. The snapshot that finds a new end wakes its partition.
    pub fn rest_quiet_partitions(
        &mut self,
        offsets: &OffsetsSnapshot,
        mut quiet: Offsets,
        now: Moment,
    ) {
        let has_backlog = (self.iter()).any(|(name, it)| {
            it.batcher()
                .has_backlog(|index| offsets.end_of(name, index), now)
        });
        if !has_backlog || quiet.len() < MIN_RESTING {
            quiet.clear();
        }
        for (name, topic) in &mut self.by_name {
            let quiet_end = |index| quiet.get(&Partition::new(name.clone(), index)).copied();
            topic.batcher_mut().rest(quiet_end, now);
        }
    }
}

/// Gives the turns to the batches that are due first. Small batches that leave together share the
/// queries of their inspections, so a small one that is due takes along those due before `early`.
fn choose(
    mut candidates: Vec<Candidate>,
    turns: usize,
    now: Moment,
    early: Moment,
) -> (Vec<Arc<str>>, Option<Moment>) {
    candidates.sort_by_key(|candidate| candidate.due);
    let small_is_due = candidates.iter().any(|it| it.is_small && it.due <= now);
    let goes = |it: &Candidate| it.due <= now || (small_is_due && it.is_small && it.due <= early);
    let (going, later): (Vec<_>, Vec<_>) = candidates.into_iter().take(turns).partition(goes);
    let names = going.into_iter().map(|candidate| candidate.name).collect();
    (names, later.first().map(|candidate| candidate.due))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each candidate is its name, when it is due and whether it is small. It is now second 10.
    fn chosen(candidates: &[(&str, u64, bool)], turns: usize) -> (String, Option<u64>) {
        let candidate = |&(name, due, is_small): &(&str, u64, bool)| Candidate {
            name: name.into(),
            due: Moment::from_secs(due),
            is_small,
        };
        let candidates = candidates.iter().map(candidate).collect();
        let (names, next) = choose(
            candidates,
            turns,
            Moment::from_secs(10),
            Moment::from_secs(12),
        );
        (names.concat(), next.map(|next| next.as_secs()))
    }

    #[test]
    fn the_batches_that_have_waited_longest_get_the_turns() {
        let candidates = [("a", 9, false), ("b", 7, false), ("c", 8, false)];
        assert_eq!(chosen(&candidates, 2), ("bc".into(), None));
        assert_eq!(chosen(&candidates, 0), (String::new(), None));
    }

    #[test]
    fn only_a_small_batch_takes_other_small_ones_along() {
        let others = [("b", 11, false), ("c", 12, true), ("d", 13, true)];
        let after = |first| chosen(&[&[first], &others[..]].concat(), 16);
        assert_eq!(after(("a", 10, true)), ("ac".into(), Some(11)));
        assert_eq!(after(("a", 10, false)), ("a".into(), Some(11)));
    }
}
