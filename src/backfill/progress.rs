//! What the log, the status and the metrics show of a backfill.

use std::time::Duration;

use super::load::Load;
use super::plan::show_time;
use super::tracker::Tracker;
use crate::delivery::Moment;
use crate::observe::{HistoryStatus, Phase, Switch};

const UPDATE_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub struct LoadProgress {
    /// This is `None` once it is known that the group has had no load.
    status: Option<HistoryStatus>,
    /// When this phase was first seen, and the bytes that were done then.
    since: Option<(Moment, u64)>,
    next_update: Moment,
    next_log: Moment,
    switch: SwitchTimer,
}

/// Measures the time from the last commit of the files to the first answer from the topic.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SwitchTimer {
    NotStarted,
    /// All lines have been stored since this moment.
    FilesStored(Moment),
    Switching(Moment),
    Took(Duration),
    Reported,
}

impl LoadProgress {
    pub fn new(topic: &str) -> Self {
        Self {
            status: Some(HistoryStatus {
                topic: topic.into(),
                ..HistoryStatus::default()
            }),
            since: None,
            next_update: Moment::ZERO,
            next_log: Moment::ZERO,
            switch: SwitchTimer::NotStarted,
        }
    }

    pub fn status(&self) -> Option<&HistoryStatus> {
        self.status.as_ref()
    }

    /// The planner has read this much of the files that it searches for their end.
    pub fn searched(&mut self, done: u64, bytes: u64) {
        let status = self.status.as_mut();
        if let Some(status) = status.filter(|status| status.phase == Phase::Planning) {
            (status.bytes_done, status.bytes) = (done, bytes);
        }
    }

    pub fn load_opened(&mut self, status: HistoryStatus, now: Moment) {
        if let (Some(load), Some(switch)) = (&status.load, &status.switch) {
            tracing::info!("load {load} has {} files, and {switch}", status.files);
        }
        // The rate counts from here, because bytes may be stored before the next update.
        self.since = Some((now, status.bytes_done));
        (self.status, self.next_log) = (Some(status), Moment::ZERO);
    }

    /// Whether this process took no part in the switch, so that only `weir_history` can tell of it.
    pub fn lacks_switch(&self) -> bool {
        matches!(
            self.switch,
            SwitchTimer::NotStarted | SwitchTimer::FilesStored(_)
        )
    }

    /// Takes what `weir_history` has stored of the group's last switch.
    pub fn switch_found(&mut self, stored: Option<HistoryStatus>) {
        let own = self.status.take().filter(|status| status.load.is_some());
        let stored = stored.filter(|it| own.as_ref().is_none_or(|own| own.load == it.load));
        (self.status, self.switch) = (stored.or(own), SwitchTimer::Reported);
        match &self.status {
            Some(status) => tracing::info!("{status}, and its files are not read again"),
            None => tracing::warn!(
                "WEIR_HISTORY is ignored: the group already reads the topic, and only a new one \
                 loads files"
            ),
        }
    }

    pub fn files_stored(&mut self, now: Moment) {
        if self.switch == SwitchTimer::NotStarted {
            self.switch = SwitchTimer::FilesStored(now);
        }
    }

    pub fn switching(&mut self) {
        if let SwitchTimer::FilesStored(since) = self.switch {
            self.switch = SwitchTimer::Switching(since);
        }
    }

    #[inline]
    pub fn topic_answered(&mut self, now: Moment) {
        if let SwitchTimer::Switching(since) = self.switch {
            self.switch = SwitchTimer::Took(now.saturating_sub(since));
        }
    }

    /// Gives the final status once, when the switch has been timed.
    pub fn take_timed_switch(&mut self) -> Option<HistoryStatus> {
        let (SwitchTimer::Took(time), Some(status)) = (self.switch, &mut self.status) else {
            return None;
        };
        let switch = status.switch.as_mut()?;
        switch.took_seconds = Some(time.as_micros() as f64 / 1e6);
        let switch = switch.to_string();
        (status.phase, status.seconds_left) = (Phase::Live, None);
        tracing::info!("{status}; {switch}");
        self.switch = SwitchTimer::Reported;
        Some(status.clone())
    }

    /// `measure` gives the status of the load, once that is known.
    pub fn update(
        &mut self,
        now: Moment,
        has_switched: bool,
        measure: impl FnOnce() -> Option<HistoryStatus>,
    ) {
        let status = self.status.as_mut();
        let Some(status) = status.filter(|status| status.phase != Phase::Live) else {
            return;
        };
        if now < self.next_update && !has_switched {
            return;
        }
        self.next_update = now + UPDATE_INTERVAL;
        if let Some(measured) = measure() {
            *status = measured;
        }
        if status.phase == Phase::Live || status.bytes == 0 {
            return;
        }

        let (since, done_then) = *self.since.get_or_insert((now, status.bytes_done));
        let gained = status.bytes_done.saturating_sub(done_then);
        let left = status.bytes.saturating_sub(status.bytes_done);
        let seconds = now.saturating_sub(since).as_secs_f64() * left as f64 / gained as f64;
        status.seconds_left = (gained > 0).then_some(seconds.ceil() as u64);
        if now >= self.next_log && left > 0 {
            self.next_log = now + LOG_INTERVAL;
            tracing::info!("{status}");
        }
    }
}

/// Counts the whole splits that the tracker knows to be stored.
pub fn status_of(load: &Load, topic: &str, tracker: &Tracker) -> HistoryStatus {
    let (splits_done, bytes_done) = load.done(|partition| tracker.reached(partition));
    let cut = load.switch_point.cut.as_ref();
    HistoryStatus {
        topic: topic.to_owned(),
        phase: if tracker.has_switched() {
            Phase::Live
        } else {
            Phase::Files
        },
        load: Some(load.id.to_string()),
        files: load.files.len(),
        splits: load.splits.len(),
        splits_done,
        bytes: load.bytes(),
        bytes_done,
        seconds_left: None,
        switch: Some(Switch {
            offsets: load.switch_point.starts.clone(),
            time: load.switch_point.time.map(show_time),
            time_field: cut.map(|cut| cut.field.clone()),
            tolerance_seconds: cut.map(|cut| cut.tolerance as f64 / 1e6),
            took_seconds: None,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn loading(bytes_done: u64) -> HistoryStatus {
        HistoryStatus {
            phase: Phase::Files,
            bytes: 1000,
            bytes_done,
            switch: Some(Switch::default()),
            ..HistoryStatus::default()
        }
    }

    #[test]
    fn the_time_left_follows_what_this_process_has_seen_stored() {
        let mut progress = LoadProgress::new("orders");
        progress.load_opened(loading(400), Moment::from_secs(10));
        progress.update(Moment::from_secs(15), false, || Some(loading(500)));
        assert_eq!(progress.status().unwrap().seconds_left, Some(25));
    }

    #[test]
    fn the_switch_is_timed_from_the_last_line_and_reported_once() {
        let mut progress = LoadProgress::new("orders");
        progress.load_opened(loading(1000), Moment::ZERO);
        progress.files_stored(Moment::from_secs(3));
        progress.topic_answered(Moment::from_secs(4));
        assert_eq!(progress.take_timed_switch(), None);

        progress.switching();
        progress.topic_answered(Moment::from_secs(5));
        let switch = progress.take_timed_switch().unwrap().switch.unwrap();
        assert_eq!(switch.took_seconds, Some(2.));
        assert_eq!(progress.take_timed_switch(), None);
    }
}
