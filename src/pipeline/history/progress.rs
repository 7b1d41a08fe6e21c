//! What the log, the status and the metrics show of a history load.

use std::time::Duration;

use tokio::task::JoinHandle;

use super::History;
use super::stops::Holdup;
use crate::backfill::HistoryTable;
use crate::delivery::Moment;
use crate::observe::BlockedStatus;
use crate::observe::{Blocked, HistoryStatus, Phase};
use crate::pipeline::driver::Pipeline;
use crate::record::{Partition, RecordId, is_position};

const UPDATE_INTERVAL: Duration = Duration::from_millis(200);
const NOTING_TIMEOUT: Duration = Duration::from_secs(2);
const LINE_INTERVAL: Duration = Duration::from_secs(5);

pub struct Progress {
    /// `None` once it is known that the group has had no load.
    status: Option<HistoryStatus>,
    /// When this phase was first seen, and the bytes that were done then.
    since: Option<(Moment, u64)>,
    next_update: Moment,
    next_line: Moment,
    switch: Switch,
    /// The writing of the switch to `weir_history`.
    noting: Option<JoinHandle<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Switch {
    Unseen,
    /// All lines have been stored since then.
    Due(Moment),
    Begun(Moment),
    Took(Duration),
    Known,
}

impl Progress {
    pub fn new(topic: &str) -> Self {
        Self {
            status: Some(HistoryStatus {
                topic: topic.into(),
                ..HistoryStatus::default()
            }),
            since: None,
            next_update: Moment::ZERO,
            next_line: Moment::ZERO,
            switch: Switch::Unseen,
            noting: None,
        }
    }

    pub fn searched(&mut self, done: u64, bytes: u64) {
        if let Some(status) = self
            .status
            .as_mut()
            .filter(|it| it.phase == Phase::Planning)
        {
            (status.bytes_done, status.bytes) = (done, bytes);
        }
    }

    pub fn opened(&mut self, status: HistoryStatus, now: Moment) {
        if let (Some(load), Some(switch)) = (&status.load, &status.switch) {
            tracing::info!("load {load} has {} files, and {switch}", status.files);
        }
        // Not at the next update, because what is stored before that one counts towards the rate.
        self.since = Some((now, status.bytes_done));
        (self.status, self.next_line) = (Some(status), Moment::ZERO);
    }

    pub fn wants_recall(&self) -> bool {
        matches!(self.switch, Switch::Unseen | Switch::Due(_))
    }

    pub fn recalled(&mut self, status: Option<HistoryStatus>) {
        let own = self.status.take().filter(|it| it.load.is_some());
        let status = status.filter(|it| own.as_ref().is_none_or(|own| own.load == it.load));
        (self.status, self.switch) = (status.or(own), Switch::Known);
        match &self.status {
            Some(status) => tracing::info!("{status}, and its files are not read again"),
            None => tracing::warn!(
                "WEIR_HISTORY is ignored: the group already reads the topic, and only a new one \
                 loads files"
            ),
        }
    }

    pub fn completed(&mut self, now: Moment) {
        if self.switch == Switch::Unseen {
            self.switch = Switch::Due(now);
        }
    }

    pub fn switching(&mut self) {
        if let Switch::Due(since) = self.switch {
            self.switch = Switch::Begun(since);
        }
    }

    fn estimate(&mut self, now: Moment) {
        let Some(status) = self
            .status
            .as_mut()
            .filter(|it| it.phase != Phase::Live && it.bytes > 0)
        else {
            return;
        };
        let (since, then) = *self.since.get_or_insert((now, status.bytes_done));
        let (gained, left) = (
            status.bytes_done.saturating_sub(then),
            status.bytes.saturating_sub(status.bytes_done),
        );
        let seconds = now.saturating_sub(since).as_secs_f64() * left as f64 / gained as f64;
        status.seconds_left = (gained > 0).then_some(seconds.ceil() as u64);
        if now >= self.next_line && left > 0 {
            self.next_line = now + LINE_INTERVAL;
            tracing::info!("{status}");
        }
    }
}

impl History {
    /// Call when Kafka has sent something.
    #[inline]
    pub fn heard_topic(&mut self, now: Moment) {
        if let Switch::Begun(since) = self.progress.switch {
            self.progress.switch = Switch::Took(now.saturating_sub(since));
        }
    }

    pub fn retrying(&self) -> Option<String> {
        match &self.holdup {
            Some(Holdup::Passing(message)) => Some(message.clone()),
            _ => self
                .feed
                .as_ref()?
                .passing_failure()
                .map(ToString::to_string),
        }
    }

    pub fn status(&self) -> Option<HistoryStatus> {
        // A group that is past its load may have had none.
        let is_known = |it: &HistoryStatus| it.load.is_some() || self.is_under_way();
        self.progress.status.clone().filter(is_known)
    }
}

impl Pipeline {
    pub(super) fn show_history(&mut self, now: Moment) {
        let Some(history) = &mut self.history else {
            return;
        };
        let History {
            progress, tracker, ..
        } = history;
        let has_ended = (progress.status.as_ref()).is_none_or(|it| it.phase == Phase::Live);
        if has_ended || (now < progress.next_update && !tracker.has_switched()) {
            return;
        }
        progress.next_update = now + UPDATE_INTERVAL;
        if let Some((splits, feed)) = self.context.history.get().zip(history.feed.as_ref()) {
            let mut status = splits.load.status(&history.reading.topic, tracker);
            let partitions = 0..splits.load.seam.starts.len() as i32;
            let begun = partitions.map(|it| feed.bytes_before(it, tracker.reached(it)));
            status.bytes_done = status.bytes.min(status.bytes_done + begun.sum::<u64>());
            progress.status = Some(status);
        }
        progress.estimate(now);
    }

    pub(super) fn note_switch(&mut self) {
        let Some(History { progress, .. }) = &mut self.history else {
            return;
        };
        let (Switch::Took(time), Some(status)) = (progress.switch, &mut progress.status) else {
            return;
        };
        let (Some(switch), Some(splits)) = (&mut status.switch, self.context.history.get()) else {
            return;
        };
        progress.switch = Switch::Known;
        switch.took_seconds = Some(time.as_micros() as f64 / 1e6);
        let switch = switch.to_string();
        (status.phase, status.seconds_left) = (Phase::Live, None);
        tracing::info!("{status}; {switch}");
        let (context, status, load) = (self.context.clone(), status.clone(), splits.load.id);
        progress.noting = Some(self.context.runtime.spawn(async move {
            let table = HistoryTable::new(&context.clickhouse, &context.config, &status.topic);
            if let Err(error) = table.keep_switch(load, &status).await {
                tracing::warn!("`weir status` will not know how long the switch took: {error}");
            }
        }));
    }

    /// A process that ends at the switch has not needed to hear of the topic.
    pub(in crate::pipeline) fn close_history(&mut self) {
        let now = self.context.now();
        self.history.iter_mut().for_each(|it| it.heard_topic(now));
        self.note_switch();
        if let Some(noting) = self.history.take().and_then(|it| it.progress.noting) {
            let noted = async { tokio::time::timeout(NOTING_TIMEOUT, noting).await };
            self.context.runtime.block_on(noted).ok();
        }
    }

    /// For a partition in its files, the offset that Kafka has stored for it.
    pub(in crate::pipeline) fn kafka_offset(&self, partition: &Partition, committed: i64) -> i64 {
        let course = self
            .history_of(partition)
            .and_then(|it| it.tracker.course());
        let course = course.filter(|_| is_position(committed));
        course.map_or(committed, |it| it.start_of(partition.index))
    }

    pub(in crate::pipeline) fn history_stop(
        &self,
        partition: &Partition,
        committed: Option<i64>,
    ) -> Option<Blocked> {
        let history = self.history_of(partition)?;
        match (&history.holdup, committed) {
            (Some(Holdup::Blocked(blocked)), _) if committed.is_none_or(is_position) => {
                Some(*blocked.clone())
            }
            (Some(Holdup::Gaps(gaps)), None) => {
                gaps.get(&partition.index).cloned().or_else(|| {
                    // Its owner may be another process, which knows nothing of the draft.
                    let (index, gap) = gaps.first_key_value()?;
                    Some(Blocked {
                        offset: None,
                        cause: format!("in partition {index}, {}", gap.cause),
                        ..gap.clone()
                    })
                })
            }
            (_, Some(offset)) if is_position(offset) => self.seam_gap(partition).or_else(|| {
                let partition = partition.clone();
                let place = RecordId { partition, offset };
                let is_accepted = self.context.config.accepted_gaps.contains(&place);
                let failure = self.failure_at(&place).filter(|_| !is_accepted)?;
                Some(crate::observe::messages::unreadable_file(
                    failure,
                    Some(&place),
                ))
            }),
            _ => None,
        }
    }

    /// As `locate`, with a file and its line in place of a position.
    pub(in crate::pipeline) fn locate(
        &self,
        blocked: &Blocked,
        partition: &Partition,
        committed: Option<i64>,
    ) -> BlockedStatus {
        let offset = blocked.offset.or(committed);
        let place = match self
            .context
            .history
            .get()
            .filter(|_| offset.is_some_and(is_position))
        {
            Some(splits) => (blocked.offset).map_or(" in its history".into(), |at| {
                format!(" at {}", splits.name(at))
            }),
            None => offset.map_or_else(String::new, |offset| format!(" at offset {offset}")),
        };
        blocked.status(&format!("{partition} is blocked{place}"), committed)
    }
}
