//! What is done once all lines are stored, before any partition switches.

use super::News;
use super::planner::Planner;
use super::stops::{self, Holdup};
use crate::backfill::files::FileError;
use crate::backfill::{Load, PlanError, split_and_line};
use crate::observe::HistoryStatus;
use crate::record::is_position;

impl Planner {
    /// The row comes before the commit, so that no crash leaves a switch that ClickHouse does not know.
    pub(super) fn close_load(&self, load: &Load, status: &HistoryStatus) -> Result<News, Holdup> {
        if !self.reading.accepted.contains(&load.id) {
            self.check_files(load)?;
        }
        self.wait(self.table().keep_switch(load.id, status))?;
        Ok(News::Closed)
    }

    fn check_files(&self, load: &Load) -> Result<(), Holdup> {
        let gaps = self.context.config.accepted_gaps.iter();
        let positions = gaps.map(|place| place.offset);
        let splits = positions.filter(|it| is_position(*it)).map(split_and_line);
        let given_up = Vec::from_iter(splits.filter_map(|(it, _)| Some(load.splits.get(it)?.file)));
        let files = (0..load.files.len()).filter(|it| !given_up.contains(it));
        let changes = match self.lister().changes(load, &Vec::from_iter(files)) {
            Err(PlanError::File(
                error @ (FileError::Refused { .. } | FileError::Damaged { .. }),
            )) => vec![error],
            changes => changes?,
        };
        match changes.first() {
            None => Ok(()),
            Some(first) => Err(stops::stored_files(first, changes.len() - 1, load.id)),
        }
    }
}
