//! Where a batch's records come from: Kafka, and the files of a backfill.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use tokio::task::spawn_blocking;

use super::PreparedInsert;
use crate::backfill::Splits;
use crate::batch::{DeadLetter, Sealed};
use crate::clickhouse::Inspection;
use crate::config::Config;
use crate::delivery::Intent;
use crate::kafka::MetadataClient;
use crate::position::FilePosition;
use crate::record::Partition;

#[derive(Clone)]
pub struct Inputs {
    pub config: Arc<Config>,
    pub kafka: Arc<MetadataClient>,
    /// The group's backfill, once it is known.
    pub splits: Arc<OnceLock<Arc<Splits>>>,
}

impl Inputs {
    /// Asks Kafka for the partitions of all the configured topics.
    pub async fn partitions(&self) -> Result<Vec<Partition>> {
        let Self { config, kafka, .. } = self.clone();
        spawn_blocking(move || kafka.partitions(&config.topics)).await?
    }

    /// Prepares the insert of a batch's dead letters, each of which says where it comes from.
    pub async fn dead_letter_insert(
        &self,
        sealed: &mut Sealed,
        table: Inspection,
        topic: &str,
        intent: &Intent,
    ) -> PreparedInsert {
        self.name_lines(&mut sealed.dead_letters).await;
        PreparedInsert::of_dead_letters(sealed, table, [topic, &self.config.kafka.group], intent)
    }

    /// Puts the file and the line in front of the error of each dead letter that is from a file.
    async fn name_lines(&self, letters: &mut [DeadLetter]) {
        let Some(splits) = self.splits.get().filter(|_| !letters.is_empty()).cloned() else {
            return;
        };
        let offsets: Vec<_> = letters.iter().map(|letter| letter.record.offset).collect();
        let name =
            move |offset| FilePosition::from_offset(offset).map(|at| splits.name_exactly(at));
        let names = spawn_blocking(|| Vec::from_iter(offsets.into_iter().map(name))).await;
        for (letter, name) in letters.iter_mut().zip(names.unwrap_or_default()) {
            if let Some(name) = name {
                letter.error = format!("{name}: {}", letter.error);
            }
        }
    }
}
