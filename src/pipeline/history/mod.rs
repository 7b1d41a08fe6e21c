//! A topic's history load, joined to the main loop: its commits, its reading and its switch.

mod closing;
mod commits;
mod drafting;
mod planner;
mod progress;
mod reading;
mod steps;
mod stops;

use std::collections::BTreeMap;

use anyhow::Result;

use self::planner::{Errand, Planner};
use self::progress::Progress;
use self::stops::Holdup;
use super::Context;
use super::driver::Pipeline;
use crate::backfill::{
    Bookmark, Feed, Load, Need, Reading, Splits, Stored, Tracker, stored_of, topic_with_history,
};
use crate::config::BadSetting;
use crate::delivery::{Moment, OwnedPartition};
use crate::kafka::Commit;
use crate::observe::{HistoryStatus, Phase};
use crate::record::{Partition, RecordId, is_position};

pub enum News {
    Load(Box<Load>),
    /// The group has lost its offsets, but its files are in the tables.
    LoadedBefore,
    Searched {
        done: u64,
        bytes: u64,
    },
    Commits(BTreeMap<i32, Stored>),
    /// The files are still as listed, and ClickHouse knows that all are stored.
    Closed,
    Recalled(Option<HistoryStatus>),
    Holdup(Holdup),
}

pub struct History {
    reading: Reading,
    tracker: Tracker,
    /// Until the tracker shows it to be the group's.
    draft: Option<Box<Load>>,
    /// Of the group's load.
    feed: Option<Feed>,
    errand: Option<(Purpose, Errand)>,
    holdup: Option<Holdup>,
    is_closed: bool,
    /// A partition that is newer than the load may still be there when the tracker sees it as over.
    has_own_in_files: bool,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Meet(Need),
    Watch,
    Close,
    Recall,
}

impl History {
    /// A load that has begun goes on, whatever `WEIR_HISTORY` says now.
    pub(super) fn of(context: &Context, commits: &BTreeMap<Partition, Commit>) -> Option<Self> {
        let stated = context.config.backfill.topic.as_deref();
        let topic = topic_with_history(stated, commits)?;
        let mut tracker = Tracker::new(stated.is_some());
        tracker.observe(&stored_of(commits, topic));
        Some(Self {
            reading: context.config.backfill_reading(topic, &context.runtime),
            tracker,
            draft: None,
            feed: None,
            errand: None,
            holdup: None,
            is_closed: false,
            has_own_in_files: false,
            progress: Progress::new(topic),
        })
    }

    fn is_of(&self, partition: &Partition) -> bool {
        partition.topic == self.reading.topic
    }

    fn partition(&self, index: i32) -> Partition {
        Partition::new(self.reading.topic.clone(), index)
    }

    /// Whether some of the group's partitions are yet to read the topic.
    pub fn is_under_way(&self) -> bool {
        !self.tracker.is_over() || self.has_own_in_files
    }

    fn may_switch(&self) -> bool {
        self.tracker.is_complete() && (self.is_closed || self.tracker.has_switched())
    }
}

impl Pipeline {
    pub(super) fn take_history_news(&mut self, news: News) -> Result<()> {
        let Some(history) = &mut self.history else {
            return Ok(());
        };
        match news {
            News::Load(load) if history.tracker.adopt(load.course()) => history.draft = Some(load),
            News::Load(_) => {}
            News::LoadedBefore => {
                tracing::warn!(
                    "the group has no offsets, but it has loaded its history before and the \
                     tables have rows, so only the topic is read. A new WEIR_GROUP loads it again"
                );
                history.tracker.wants_load = false;
            }
            News::Searched { done, bytes } => history.progress.searched(done, bytes),
            News::Commits(commits) => history.tracker.observe(&commits),
            News::Closed => history.is_closed = true,
            News::Recalled(status) => history.progress.recalled(status),
            News::Holdup(Holdup::Setting(problem)) => return Err(BadSetting(problem).into()),
            News::Holdup(holdup) => {
                if let Holdup::Passing(message) = &holdup
                    && history.retrying().as_ref() != Some(message)
                {
                    tracing::warn!("the history waits, and weir keeps trying: {message}");
                }
                history.holdup = Some(holdup);
            }
        }
        Ok(())
    }

    fn history_of(&self, partition: &Partition) -> Option<&History> {
        self.history.as_ref().filter(|it| it.is_of(partition))
    }

    /// Call before the partition is read from `offset`. For a position, gives the limit.
    pub(super) fn enter_history(&mut self, partition: &Partition, offset: i64) -> Option<i64> {
        let history = self.history.as_mut().filter(|it| it.is_of(partition))?;
        if is_position(offset) {
            history.tracker.observe_own(partition.index, offset);
        }
        self.open_history();
        let (splits, topic) = (
            self.context.history.get()?,
            self.topics.get_mut(&partition.topic)?,
        );
        topic.batcher.set_overlap(splits.load.overlap());
        topic.bookmark_bytes = Bookmark::MAX_BYTES;
        is_position(offset).then(|| self.limit_of(partition))
    }

    /// Makes the draft the load, once the group's commits name it.
    fn open_history(&mut self) {
        let Some(history) = &mut self.history else {
            return;
        };
        let agreed = history.tracker.course().map(|course| course.load);
        let Some(load) = history.draft.take_if(|load| Some(load.id) == agreed) else {
            return;
        };
        let status = load.status(&history.reading.topic, &history.tracker);
        history.progress.opened(status, self.context.now());
        let splits = Splits::new(*load, history.reading.clone());
        let splits = self.context.history.get_or_init(|| splits.into()).clone();
        let config = &self.context.config;
        history.feed = Some(Feed::new(
            splits,
            config.backfill_readers(),
            config.memory.backfill,
        ));
    }

    pub(super) fn tend_history(&mut self, now: Moment) {
        let Some(history) = &mut self.history else {
            return;
        };
        let mut owns_first = false;
        let mut in_files = Vec::new();
        let topic = self.topics.get(&history.reading.topic);
        history.has_own_in_files = topic.is_some_and(|it| !it.batcher.in_history().is_empty());
        if history.is_under_way() {
            for OwnedPartition {
                partition,
                committed,
                batch,
            } in self.delivery.partitions()
            {
                let Some(offset) = committed.filter(|_| history.is_of(partition)) else {
                    owns_first |= *partition == history.partition(0);
                    continue;
                };
                history.tracker.observe_own(partition.index, offset);
                let place = RecordId {
                    partition: partition.clone(),
                    offset,
                };
                in_files.extend(is_position(offset).then_some((place, batch.is_none())));
            }
        }
        if let Some(feed) = &mut history.feed {
            feed.keep_failures_of(|index| in_files.iter().any(|it| it.0.partition.index == index));
        }
        self.open_history();
        self.send_errand(owns_first);
        for (RecordId { partition, .. }, _) in &in_files {
            let last = self.limit_of(partition);
            if let Some(topic) = self.topics.get_mut(&partition.topic) {
                topic.batcher.set_last(partition.index, last);
            }
        }
        let at_rest = in_files.into_iter().filter(|(_, is_free)| *is_free);
        self.move_on(at_rest.map(|(place, _)| place).collect(), now);
        self.show_history(now);
        self.note_switch();
    }

    fn send_errand(&mut self, owns_first: bool) {
        let Some(history) = &mut self.history else {
            return;
        };
        let purpose = match history.tracker.need() {
            Some(Need::Draft) if !owns_first => None,
            Some(need) => Some(Purpose::Meet(need)),
            None if history.tracker.is_complete() && !history.may_switch() => {
                history.feed.as_ref().map(|_| Purpose::Close)
            }
            None if history.is_under_way() => history.feed.as_ref().map(|_| Purpose::Watch),
            None => history.progress.wants_recall().then_some(Purpose::Recall),
        };
        if purpose == history.errand.as_ref().map(|(purpose, _)| *purpose) {
            return;
        }
        let (context, mailbox) = (self.context.clone(), self.mailbox.clone());
        let planner = Planner::new(context, mailbox, history.reading.clone());
        let count = history.tracker.course().map_or(0, |it| it.starts.len());
        let partitions = Vec::from_iter((0..count as i32).map(|it| history.partition(it)));
        let errand = purpose.and_then(|purpose| {
            Some(match purpose {
                Purpose::Meet(need) => planner.meet(need),
                Purpose::Watch => planner.watch(partitions),
                Purpose::Close => {
                    let splits = self.context.history.get()?.clone();
                    let status = HistoryStatus {
                        phase: Phase::Live,
                        ..splits.load.status(&history.reading.topic, &history.tracker)
                    };
                    planner.close(splits, status, partitions)
                }
                Purpose::Recall => planner.recall(),
            })
        });
        (history.errand, history.holdup) = (purpose.zip(errand), None);
    }
}
