//! What an operator is shown of a load.

use super::load::Load;
use super::seam::show_time;
use super::tracker::Tracker;
use crate::observe::{HistoryStatus, Phase, Switch};

impl Load {
    /// Of whole splits, as far as the tracker knows them to be stored.
    pub fn status(&self, topic: &str, tracker: &Tracker) -> HistoryStatus {
        let (splits_done, bytes_done) = self.done(|partition| tracker.reached(partition));
        let cut = self.seam.cut.as_ref();
        HistoryStatus {
            topic: topic.to_owned(),
            phase: match tracker.has_switched() {
                true => Phase::Live,
                false => Phase::Files,
            },
            load: Some(self.id.to_string()),
            files: self.files.len(),
            splits: self.splits.len(),
            splits_done,
            bytes: self.bytes(),
            bytes_done,
            seconds_left: None,
            switch: Some(Switch {
                offsets: self.seam.starts.clone(),
                time: self.seam.time.map(show_time),
                time_field: cut.map(|cut| cut.field.clone()),
                tolerance_seconds: cut.map(|cut| cut.tolerance as f64 / 1e6),
                took_seconds: None,
            }),
        }
    }
}
