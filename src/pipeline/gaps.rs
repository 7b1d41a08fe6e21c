//! Offsets that Kafka no longer has.

use super::batches::Load;
use super::driver::Pipeline;
use crate::batch::Stop;
use crate::delivery::Range;
use crate::observe::Blocked;
use crate::observe::messages;
use crate::record::{Partition, RecordId};
use crate::write::blank_intent;

enum Gap {
    /// Kafka has the offset after all, as after a change of leader.
    Closed,
    Accepted {
        beginning: i64,
    },
    Blocks(Box<Blocked>),
}

impl Pipeline {
    pub(super) fn pass_gaps(&mut self) {
        for (place, gap) in self.gaps() {
            let RecordId { partition, offset } = &place;
            match gap {
                Gap::Closed => {
                    if let Some(topic) = self.topics.get_mut(&partition.topic) {
                        topic.batcher.resume(partition.index);
                    }
                }
                Gap::Accepted { beginning } if self.stands_at(&place) => {
                    tracing::warn!(
                        "{partition} goes from offset {offset} to {beginning}, as WEIR_ACCEPT_GAP says"
                    );
                    self.jump(place, beginning, 0);
                }
                _ => {}
            }
        }
    }

    pub(super) fn blocking_gaps(&self) -> impl Iterator<Item = (Partition, Blocked)> + use<> {
        self.gaps()
            .into_iter()
            .filter_map(|(place, gap)| match gap {
                Gap::Blocks(blocked) => Some((place.partition, *blocked)),
                Gap::Closed | Gap::Accepted { .. } => None,
            })
    }

    /// Whether all before the place is committed, and its topic is free for a batch.
    pub(super) fn stands_at(&self, RecordId { partition, offset }: &RecordId) -> bool {
        let is_waiting =
            (self.topics.get(&partition.topic)).is_none_or(|it| it.waiting().is_some());
        let mut owned = self.delivery.partitions();
        !is_waiting
            && !self.delivery.is_busy(&partition.topic)
            && owned.any(|it| {
                it.partition == partition && it.committed == Some(*offset) && it.batch.is_none()
            })
    }

    /// Commits `to` as a batch of its own, and reads on from there.
    pub(super) fn jump(
        &mut self,
        RecordId { partition, offset }: RecordId,
        to: i64,
        records: usize,
    ) {
        let range = Range {
            partition: partition.index,
            start: offset,
            end: to,
            dead_letters: Vec::new(),
        };
        self.offer(
            partition.topic.clone(),
            blank_intent(vec![range]),
            Load::of_records(records),
        );
        self.read(partition, to);
    }

    /// A gap is measured by the first survey after the reader has met it.
    fn gaps(&self) -> Vec<(RecordId, Gap)> {
        let stops = self.topics.iter().flat_map(|(name, topic)| {
            (topic.batcher.stopped())
                .filter(|(index, it)| {
                    let partition = Partition::new(name.clone(), *index);
                    matches!(it.stop, Stop::OutOfRange)
                        && self.survey.is_newer_than(&partition, it.since)
                })
                .map(|(index, stopped)| RecordId {
                    partition: Partition::new(name.clone(), index),
                    offset: stopped.offset,
                })
        });
        stops
            .filter_map(|place| Some((place.clone(), self.measure(&place)?)))
            .collect()
    }

    fn measure(&self, place: &RecordId) -> Option<Gap> {
        let RecordId { partition, offset } = place;
        let beginning = *self.survey.beginnings.get(partition)?;
        let end = *self.survey.ends.get(partition)?;
        Some(if !self.survey.committed.contains_key(partition) {
            Gap::Blocks(messages::recreated_topic(*offset, Some(end)).into())
        } else if (beginning..=end).contains(offset) {
            Gap::Closed
        } else if self.context.config.accepted_gaps.contains(place) {
            Gap::Accepted { beginning }
        } else {
            Gap::Blocks(messages::gap(partition, *offset, beginning, end).into())
        })
    }
}
