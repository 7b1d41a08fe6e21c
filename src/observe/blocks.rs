//! The one place that knows why each partition is blocked, and that tells the log about it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Blocked, BlockedStatus, Reason};
use crate::backfill::Splits;
use crate::delivery::Moment;
use crate::position::Position;
use crate::record::Partition;

/// A lasting block is logged again this often, so that it is in the log that someone opens.
const REMINDER_INTERVAL: Duration = Duration::from_secs(300);

/// The step that has found a block, and that ends it. Of several blocks, the first one is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockSource {
    /// A batch in flight, or the commit metadata.
    Batch,
    /// The inspection of the topic's tables.
    Inspection,
    /// The preparation of the topic's last batch.
    Preparation,
    Backfill,
    /// The record or the gap at which reading has stopped.
    Record,
    /// Something that reading keeps running into, and tries again by itself.
    Retries,
}

/// A block for a whole topic has no partition number.
type TopicBlocks = BTreeMap<(BlockSource, Option<i32>), Blocked>;

#[derive(Default)]
pub struct Blocks {
    topics: BTreeMap<Arc<str>, TopicBlocks>,
    reported: BTreeMap<Partition, Reported>,
}

struct Reported {
    blocked: Blocked,
    status: BlockedStatus,
    logged_at: Moment,
}

impl Blocks {
    pub fn get(&self, partition: &Partition) -> Option<&Blocked> {
        use BlockSource::*;
        let blocks = self.topics.get(&partition.topic)?;
        let sources = [Batch, Inspection, Preparation, Backfill, Record, Retries].into_iter();
        let keys = sources.flat_map(|source| [(source, Some(partition.index)), (source, None)]);
        // A refused insert may only be the effect of another block, which then says more.
        (keys.filter_map(|key| blocks.get(&key)))
            .min_by_key(|it| it.reason == Reason::InsertRefused)
    }

    /// What the last report showed of the partition.
    pub fn reported(&self, partition: &Partition) -> Option<&BlockedStatus> {
        self.reported.get(partition).map(|it| &it.status)
    }

    pub fn set(&mut self, partition: &Partition, source: BlockSource, blocked: Option<Blocked>) {
        self.set_key(&partition.topic, (source, Some(partition.index)), blocked);
    }

    /// Blocks every partition of the topic, also one that is assigned later.
    pub fn set_topic(&mut self, topic: &Arc<str>, source: BlockSource, blocked: Option<Blocked>) {
        self.set_key(topic, (source, None), blocked);
    }

    fn set_key(
        &mut self,
        topic: &Arc<str>,
        key: (BlockSource, Option<i32>),
        blocked: Option<Blocked>,
    ) {
        if let Some(blocked) = blocked {
            self.topics
                .entry(topic.clone())
                .or_default()
                .insert(key, blocked);
        } else if let Some(blocks) = self.topics.get_mut(topic) {
            blocks.remove(&key);
        }
    }

    /// Ends the blocks that one source has set on single partitions of a topic, where `has_ended`.
    pub fn end(
        &mut self,
        topic: &str,
        source: BlockSource,
        has_ended: impl Fn(i32, &Blocked) -> bool,
    ) {
        if let Some(blocks) = self.topics.get_mut(topic) {
            let of_source = (source, Some(i32::MIN))..=(source, Some(i32::MAX));
            let ended = |(_, index): &(_, Option<i32>), blocked: &mut Blocked| {
                index.is_some_and(|index| has_ended(index, blocked))
            };
            blocks.extract_if(of_source, ended).for_each(drop);
        }
    }

    pub fn retain_owned(&mut self, owned: &BTreeSet<&Partition>) {
        let topics = BTreeSet::from_iter(owned.iter().map(|partition| &partition.topic));
        self.topics.retain(|topic, blocks| {
            let is_owned = |index| owned.contains(&Partition::new(topic.clone(), index));
            blocks.retain(|(_, index), _| index.is_none_or(is_owned));
            topics.contains(topic)
        });
    }

    /// Logs what has changed for the owned partitions, each of which comes with its committed
    /// offset. `splits` names the lines of history files.
    pub fn report<'a>(
        &mut self,
        owned: impl IntoIterator<Item = (&'a Partition, Option<i64>)>,
        splits: Option<&Arc<Splits>>,
        now: Moment,
    ) -> Vec<Partition> {
        let mut before = std::mem::take(&mut self.reported);
        let is_recent = |reported: &Reported| now < reported.logged_at + REMINDER_INTERVAL;
        // A refused login blocks every topic, each as its first record comes, so one line serves all.
        let recent = before.values().filter(|it| is_recent(it));
        let mut refusals = BTreeSet::from_iter(recent.filter_map(|it| refusal_in(&it.blocked)));
        // When one cause blocks several partitions of a topic at once, the first stands for all.
        let mut last_cause = None;
        let mut logged = Vec::new();
        for (partition, committed) in owned {
            let earlier = before.remove(partition);
            let Some(blocked) = self.get(partition).cloned() else {
                if earlier.is_some() {
                    tracing::info!("{partition} is no longer blocked");
                }
                continue;
            };
            let status =
                blocked.status(&heading(partition, &blocked, committed, splits), committed);
            let unchanged = earlier.filter(|it| it.status == status && is_recent(it));
            if unchanged.is_none() {
                let is_new = refusal_in(&blocked).is_none_or(|cause| refusals.insert(cause));
                let cause = Some((&partition.topic, blocked.to_string()));
                if is_new && cause != last_cause {
                    log(partition, &status);
                    logged.push(partition.clone());
                }
                last_cause = cause;
            }
            let logged_at = unchanged.map_or(now, |it| it.logged_at);
            let reported = Reported {
                blocked,
                status,
                logged_at,
            };
            self.reported.insert(partition.clone(), reported);
        }
        logged
    }
}

fn refusal_in(blocked: &Blocked) -> Option<String> {
    (blocked.reason == Reason::QueryRefused).then(|| blocked.cause.clone())
}

fn heading(
    partition: &Partition,
    blocked: &Blocked,
    committed: Option<i64>,
    splits: Option<&Arc<Splits>>,
) -> String {
    let Some(offset) = blocked.offset.or(committed) else {
        return format!("{partition} is blocked");
    };
    match (Position::from_offset(offset), splits) {
        (Position::Files(position), Some(splits)) if blocked.offset.is_some() => {
            format!("{partition} is blocked at {}", splits.name(position))
        }
        (Position::Files(_), Some(_)) => format!("{partition} is blocked in its history"),
        _ => format!("{partition} is blocked at offset {offset}"),
    }
}

fn log(partition: &Partition, status: &BlockedStatus) {
    tracing::error!(
        topic = &*partition.topic,
        partition = partition.index,
        offset = status.offset,
        reason = status.reason.name(),
        "{}",
        status.message
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(reason: Reason) -> Option<Blocked> {
        Some(Blocked::new(reason, "the cause").with_hint("The hint"))
    }

    #[test]
    fn the_most_telling_block_is_shown_and_the_others_outlast_it() {
        let (mut blocks, partition) = (Blocks::default(), Partition::new("orders", 3));
        let shown = |blocks: &Blocks| blocks.get(&partition).map(|it| it.reason);
        blocks.set(&partition, BlockSource::Batch, block(Reason::InsertRefused));
        blocks.set(&partition, BlockSource::Record, block(Reason::BadRecord));
        blocks.set_topic(
            &partition.topic,
            BlockSource::Inspection,
            block(Reason::MissingTable),
        );
        assert_eq!(shown(&blocks), Some(Reason::MissingTable));
        blocks.set_topic(&partition.topic, BlockSource::Inspection, None);
        assert_eq!(shown(&blocks), Some(Reason::BadRecord));
        blocks.end("orders", BlockSource::Record, |index, _| index == 3);
        assert_eq!(shown(&blocks), Some(Reason::InsertRefused));
        blocks.retain_owned(&[&partition.sibling(0)].into());
        assert_eq!(shown(&blocks), None);
    }

    #[test]
    fn a_message_has_its_place_its_cause_and_its_hint() {
        let (mut blocks, partition) = (Blocks::default(), Partition::new("orders", 3));
        blocks.set(&partition, BlockSource::Batch, block(Reason::InDoubt));
        blocks.report([(&partition, Some(1042))], None, Moment::ZERO);
        let status = blocks.reported(&partition).unwrap();
        assert_eq!(
            status.message,
            "orders/3 is blocked at offset 1042: the cause. The hint."
        );
        assert_eq!(status.offset, Some(1042));
    }

    #[test]
    fn one_cause_is_logged_once_and_again_as_a_reminder() {
        let mut blocks = Blocks::default();
        let owned = [0, 1].map(|index| Partition::new("orders", index));
        blocks.set_topic(
            &owned[0].topic,
            BlockSource::Inspection,
            block(Reason::MissingTable),
        );
        let mut logged = |now| blocks.report(owned.iter().map(|it| (it, Some(0))), None, now);
        assert_eq!(logged(Moment::ZERO), owned[..1]);
        assert_eq!(logged(REMINDER_INTERVAL / 2), []);
        assert_eq!(logged(REMINDER_INTERVAL), owned[..1]);
    }

    #[test]
    fn a_refused_login_is_logged_once_for_all_topics() {
        let mut blocks = Blocks::default();
        let owned = ["a", "b"].map(|topic| Partition::new(topic, 0));
        let logged = owned.each_ref().map(|partition| {
            blocks.set_topic(
                &partition.topic,
                BlockSource::Inspection,
                block(Reason::QueryRefused),
            );
            blocks
                .report(owned.iter().map(|it| (it, None)), None, Moment::ZERO)
                .len()
        });
        assert_eq!(logged, [1, 0]);
    }
}
