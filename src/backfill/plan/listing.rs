//! Lists the files of `WEIR_HISTORY`, and samples what they hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use super::entry::{Content, HistoryEntry};
use super::line_format::LineFormat;
use crate::backfill::files::{File, FileError};
use crate::backfill::load::{ListedFile, Load, MAX_FILES, MAX_SPLITS};
use crate::backfill::read::{ReadOptions, tag_of};
use crate::config::BackfillConfig;

/// A file's line format is told from this many of its first lines.
const SAMPLE_LINES: usize = 64;
const SAMPLE_BYTES: usize = 64 << 10;
/// Sampling a file is mostly waiting for its store.
const SAMPLING_THREADS: usize = 8;
/// These threads read no content, and the switch waits for them.
const CHECKING_THREADS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// The text names the variable.
    #[error("{0}")]
    Setting(String),
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{0:#}")]
    Kafka(#[from] anyhow::Error),
}

impl PlanError {
    /// `problem` completes a sentence about the variable.
    pub fn of_switch(problem: impl std::fmt::Display) -> Self {
        Self::Setting(format!("WEIR_SWITCH_AT {problem}"))
    }
}

pub struct Lister<'a> {
    pub reading: &'a ReadOptions,
    /// This is set when the result is no longer wanted.
    pub is_cancelled: &'a AtomicBool,
}

impl Lister<'_> {
    /// The files of each entry.
    pub fn list(&self, entries: &[HistoryEntry]) -> Result<Vec<Vec<File>>, PlanError> {
        let (mut lists, mut seen) = (Vec::new(), BTreeSet::new());
        for HistoryEntry { pattern, .. } in entries {
            let files = self.reading.stores.list(pattern, MAX_FILES - seen.len())?;
            if files.is_empty() {
                return Err(PlanError::Setting(format!(
                    "WEIR_HISTORY: no file matches {pattern}"
                )));
            }
            if let Some(file) = files.iter().find(|it| !seen.insert(it.url.clone())) {
                return Err(PlanError::Setting(format!(
                    "WEIR_HISTORY names {:?} twice, so its records would be doubled",
                    file.url
                )));
            }
            lists.push(files);
        }
        Ok(lists)
    }

    /// `rows_have_order` says that rows which no entry calls a snapshot may replace each other.
    pub fn describe(
        &self,
        settings: &BackfillConfig,
        lists: &[Vec<File>],
        rows_have_order: bool,
    ) -> Result<Vec<ListedFile>, PlanError> {
        let mut all = Vec::new();
        for (number, (entry, files)) in settings.entries().iter().zip(lists).enumerate() {
            let found = self.in_parallel(files.len(), SAMPLING_THREADS, |index| {
                self.sample(&files[index], entry.content, settings.split_bytes as u64)
            })?;
            let first_of = |content| {
                let mut with_lines = found.iter().filter(|it| it.line_format.has_lines);
                with_lines.find(|it| it.line_format.content == content)
            };
            let records = first_of(Content::Records);
            if let Some((rows, records)) = first_of(Content::Rows).zip(records) {
                return Err(PlanError::Setting(format!(
                    "WEIR_HISTORY: {} matches plain rows, in {:?}, and archived records, in {:?}. \
                     List the snapshot and then the archive as two entries, or say which it is \
                     with rows: or records: in front",
                    entry.pattern, rows.file.url, records.file.url
                )));
            }
            let in_order = records.is_some() || (rows_have_order && entry.content.is_none());
            for mut listed in found {
                (listed.entry, listed.in_order) = (number as u8, in_order);
                all.push(listed);
            }
        }
        match all.iter().map(|it| it.spans.len()).sum::<usize>() {
            count if count > MAX_SPLITS => Err(PlanError::Setting(format!(
                "WEIR_HISTORY_SPLIT_BYTES gives {count} splits, and a load has at most \
                 {MAX_SPLITS}. Raise it"
            ))),
            _ => Ok(all),
        }
    }

    /// An error for each file that is no longer as listed, unless that is accepted or it is gone.
    pub fn changes(&self, load: &Load, files: &[usize]) -> Result<Vec<FileError>, PlanError> {
        let changes = self.in_parallel(files.len(), CHECKING_THREADS, |index| {
            let listed = &load.files[files[index]];
            // New lines go to the last split, which another partition may have committed already.
            let is_accepted = |now: &File| {
                self.reading.accepted.contains(&tag_of(now))
                    && (now.size == listed.file.size || !load.is_shared(listed))
            };
            let now = self.reading.stores.stat(&listed.file.url)?;
            let now = now.filter(|it| !is_accepted(it));
            Ok(now.and_then(|now| listed.file.confirm(Some(&now)).err()))
        })?;
        Ok(changes.into_iter().flatten().collect())
    }

    /// The caller fills in the file's entry, and whether it is read in order.
    fn sample(
        &self,
        file: &File,
        stated: Option<Content>,
        bytes: u64,
    ) -> Result<ListedFile, FileError> {
        let ReadOptions { stores, limits, .. } = self.reading;
        let (kind, spans) = stores.split(file, bytes)?;
        let (mut sample, mut limits) = (Vec::new(), *limits);
        limits.chunk_bytes = SAMPLE_BYTES;
        // A small split may have no line of its own.
        for span in &spans {
            let mut lines = stores.open(file, kind, *span, 0, limits)?;
            while sample.is_empty()
                && let Some(chunk) = lines.next_chunk()?
            {
                let first = chunk.lines.iter().take(SAMPLE_LINES);
                sample.extend(first.map(|line| chunk.text[line.range.clone()].to_vec()));
            }
            if !sample.is_empty() {
                break;
            }
        }
        Ok(ListedFile {
            entry: 0,
            in_order: false,
            file: file.clone(),
            kind,
            spans,
            line_format: LineFormat::of(&sample, stated, self.reading.format, &self.reading.topic),
        })
    }

    /// The results of `work` for each index, in order.
    pub(super) fn in_parallel<T: Send>(
        &self,
        count: usize,
        threads: usize,
        work: impl Fn(usize) -> Result<T, FileError> + Sync,
    ) -> Result<Vec<T>, PlanError> {
        let next = AtomicUsize::new(0);
        let is_cancelled = || self.is_cancelled.load(Ordering::Relaxed);
        let share = || {
            let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let indexes = indexes.take_while(|index| *index < count && !is_cancelled());
            let results = indexes.map(|index| Ok((index, work(index)?)));
            let results: Result<Vec<_>, FileError> = results.collect();
            results.inspect_err(|_| next.store(count, Ordering::Relaxed))
        };
        let shares = thread::scope(|scope| {
            let started = Vec::from_iter((0..threads.min(count)).map(|_| scope.spawn(share)));
            Vec::from_iter(started.into_iter().filter_map(|it| it.join().ok()))
        });
        let mut results = BTreeMap::new();
        for share in shares {
            results.extend(share?);
        }
        if results.len() < count || is_cancelled() {
            return Err(anyhow::anyhow!("reading the files was broken off").into());
        }
        Ok(results.into_values().collect())
    }
}
