//! Finds where the files end, by their archived offsets or by a time field.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::entry::{Content, SwitchAt};
use super::listing::{Lister, PlanError};
use crate::backfill::files::{FileError, FileSpan};
use crate::backfill::load::ListedFile;
use crate::backfill::read::LineParser;
use crate::format::{Format, TimeField, TimeReader};
use crate::position::FilePosition;

/// What the switch point is found by.
#[derive(Clone, Copy)]
pub enum SwitchBasis<'a> {
    Offsets(&'a BTreeMap<i32, i64>),
    /// The records' own timestamps, with the stated time in milliseconds.
    Timestamp(i64),
    ArchivedOffsets,
    /// A time field, with the stated time in microseconds.
    Field(&'a TimeField, Option<i64>),
}

/// The end of the splits that have been searched so far.
#[derive(Clone, Default)]
pub struct FileEnds {
    /// The highest archived offset of each partition.
    pub offsets: BTreeMap<i32, i64>,
    /// The highest time in microseconds, with the file that has it.
    pub time: Option<(i64, usize)>,
    /// The searched splits, by file and start, so that a retry goes on with the others.
    read: BTreeSet<(usize, u64)>,
}

/// The files with lines of the last entry that has any. The topic follows on from these.
fn last_entry(files: &[ListedFile]) -> impl Iterator<Item = (usize, &ListedFile)> + Clone {
    let with_lines = files
        .iter()
        .enumerate()
        .filter(|(_, it)| it.line_format.has_lines);
    let last = with_lines.clone().next_back().map(|(_, it)| it.entry);
    with_lines.filter(move |(_, it)| Some(it.entry) == last)
}

/// A snapshot's rows are a state at some moment, which their times need not show.
pub fn ends_in_snapshot(files: &[ListedFile], format: Format) -> bool {
    format != Format::Json
        && last_entry(files).any(|(_, it)| it.line_format.content == Content::Rows)
}

impl<'a> SwitchBasis<'a> {
    pub fn of(
        switch_at: &'a SwitchAt,
        field: Option<&'a TimeField>,
        files: &[ListedFile],
        partitions: usize,
    ) -> Result<Self, PlanError> {
        let mut last = last_entry(files).peekable();
        let has_offsets = last.peek().is_some() && last.all(|(_, it)| it.line_format.has_offsets);
        let problem = match (switch_at, field) {
            (SwitchAt::Offsets(starts), _) if starts.keys().copied().eq(0..partitions as i32) => {
                return Ok(Self::Offsets(starts));
            }
            (SwitchAt::Offsets(_), _) => format!(
                "must give an offset for each of the partitions 0 to {}",
                partitions.saturating_sub(1)
            ),
            (SwitchAt::Time(time_ms), None) => return Ok(Self::Timestamp(*time_ms)),
            (SwitchAt::Time(time_ms), Some(field)) => {
                return Ok(Self::Field(field, Some(time_ms.saturating_mul(1000))));
            }
            (SwitchAt::Auto, _) if has_offsets => return Ok(Self::ArchivedOffsets),
            (SwitchAt::Auto, Some(field)) => return Ok(Self::Field(field, None)),
            (SwitchAt::Auto, None) => "cannot be auto: the last files of WEIR_HISTORY tell no \
                 offsets of this topic. Set WEIR_HISTORY_TIME_FIELD, or give a time or offsets"
                .into(),
        };
        Err(PlanError::of_switch(problem))
    }
}

impl FileEnds {
    /// Reads the archived offsets of all files, or the times of the last entry's. A stated
    /// time is enough once it is reached, so the reading begins at the last file. `report` hears how
    /// many bytes are done, and of how many.
    pub fn search(
        &mut self,
        lister: &Lister,
        files: &[ListedFile],
        basis: SwitchBasis,
        threads: usize,
        report: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<(), PlanError> {
        let with_offsets = (files.iter().enumerate()).filter(|(_, it)| it.line_format.has_offsets);
        let (wanted, field, enough): (Vec<_>, _, _) = match basis {
            SwitchBasis::Field(field, stated) => (last_entry(files).collect(), Some(field), stated),
            _ => (with_offsets.collect(), None, None),
        };
        let mut splits = Vec::new();
        for (file, listed) in wanted {
            let unread = (listed.spans.iter()).filter(|it| !self.read.contains(&(file, it.start)));
            splits.extend(unread.map(|span| (file, *span)));
        }
        splits.reverse();
        let bytes = splits.iter().map(|(_, span)| span.bytes).sum();
        let shared = Mutex::new((self, 0));
        lister.in_parallel(splits.len(), threads, |index| {
            let (file, span) = splits[index];
            if enough.is_some() && shared.lock().0.time.map(|(time, _)| time) >= enough {
                return Ok(());
            }
            if let Some(found) = Self::scan(lister, file, &files[file], span, field)? {
                let (all, done) = &mut *shared.lock();
                all.time = all.time.max(found.time);
                found.offsets.into_iter().for_each(|place| all.note(place));
                all.read.insert((file, span.start));
                *done += span.bytes;
                report(*done, bytes);
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Gives `None` if the search was cancelled.
    fn scan(
        lister: &Lister,
        file: usize,
        listed: &ListedFile,
        span: FileSpan,
        field: Option<&TimeField>,
    ) -> Result<Option<FileEnds>, FileError> {
        let (topic, stores) = (&lister.reading.topic, &lister.reading.stores);
        let (mut ends, mut times) = (FileEnds::default(), field.cloned().map(TimeReader::new));
        let mut parser = LineParser::new(topic, lister.reading.format, 0, listed, None);
        let mut lines = stores.open(&listed.file, listed.kind, span, 0, lister.reading.limits)?;
        // The load blocks where a split has too many lines.
        while let Some(chunk) = lines.next_chunk()?
            && chunk
                .lines
                .last()
                .is_some_and(|it| it.index < FilePosition::MAX_LINES)
        {
            if lister.is_cancelled.load(Ordering::Relaxed) {
                return Ok(None);
            }
            let records = parser.parse(chunk);
            for record in records.records(topic, 0) {
                if let Some(times) = &mut times {
                    let time = times.read(record.value, record.timestamp_ms);
                    ends.time = ends.time.max(time.map(|time| (time, file)));
                } else if let Some(place) = record.place() {
                    ends.note(place);
                }
            }
        }
        Ok(Some(ends))
    }

    fn note(&mut self, (partition, offset): (i32, i64)) {
        let highest = self.offsets.entry(partition).or_insert(offset);
        *highest = offset.max(*highest);
    }
}
