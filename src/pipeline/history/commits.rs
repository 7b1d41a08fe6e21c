//! Between what Kafka stores for the history's topic and what delivery is told.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::backfill::stored_of;
use crate::delivery::{Checkpoint, CommittedOffset, Metadata};
use crate::kafka::Commit;
use crate::pipeline::driver::Pipeline;
use crate::record::Partition;

impl Pipeline {
    /// Replaces what was read of the history's topic with what the tracker makes of it.
    pub(in crate::pipeline) fn add_history_positions(
        &mut self,
        commits: &BTreeMap<Partition, Commit>,
        positions: &mut BTreeMap<Partition, CommittedOffset>,
    ) -> Result<()> {
        let Some(history) = &mut self.history else {
            return Ok(());
        };
        let topic = history.reading.topic.clone();
        let asked = Vec::from_iter(
            positions
                .keys()
                .filter(|it| history.is_of(it))
                .map(|it| it.index),
        );
        let mut stored = stored_of(commits, &topic);
        if asked.iter().any(|index| !stored.contains_key(index)) {
            let known = self
                .survey
                .partitions
                .keys()
                .filter(|it| history.is_of(it))
                .cloned();
            let all = Vec::from_iter(known.chain([history.partition(0)]).collect::<BTreeSet<_>>());
            let others = stored_of(&self.group.committed(&all)?, &topic);
            stored.extend(
                others
                    .into_iter()
                    .filter(|(index, _)| !asked.contains(index)),
            );
        }
        let found = history.tracker.positions(&asked, &stored);
        positions.extend(
            found
                .into_iter()
                .map(|(index, it)| (history.partition(index), it)),
        );
        self.open_history();
        Ok(())
    }

    /// What Kafka is to store.
    pub(in crate::pipeline) fn commit_for(&self, it: Checkpoint) -> (Partition, i64, String) {
        let (offset, metadata) = match self.history_of(&it.partition) {
            Some(own) => (own.tracker).commit_for(it.partition.index, it.offset, it.note.as_ref()),
            None => (it.offset, Metadata::encode(it.note.as_ref())),
        };
        (it.partition, offset, metadata)
    }
}
