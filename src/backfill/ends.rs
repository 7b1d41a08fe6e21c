//! Where the files end, and what of that the switch goes by.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::entry::{Content, SwitchAt};
use super::files::{FileError, Span};
use super::listing::{Lister, PlanError};
use super::load::{Listed, MAX_LINES};
use super::piece::Cutter;
use crate::format::{Format, TimeField, TimeReader};

/// What the seam is found by.
#[derive(Clone, Copy)]
pub enum Basis<'a> {
    Offsets(&'a BTreeMap<i32, i64>),
    /// In milliseconds.
    Timestamp(i64),
    ArchivedOffsets,
    /// With the stated time, in microseconds.
    Field(&'a TimeField, Option<i64>),
}

/// Of the splits that have been read for it.
#[derive(Clone, Default)]
pub struct Ends {
    /// The highest archived offset of each partition.
    pub offsets: BTreeMap<i32, i64>,
    /// The highest time in microseconds, with the file that has it.
    pub time: Option<(i64, usize)>,
    /// Each as its file and its start, so that a retry goes on with the others.
    read: BTreeSet<(usize, u64)>,
}

/// The files with lines of the last entry that has any. The topic follows on from these.
fn last_entry(files: &[Listed]) -> impl Iterator<Item = (usize, &Listed)> + Clone {
    let with_lines = files
        .iter()
        .enumerate()
        .filter(|(_, it)| it.shape.has_lines);
    let last = with_lines.clone().next_back().map(|(_, it)| it.entry);
    with_lines.filter(move |(_, it)| Some(it.entry) == last)
}

/// Such rows are a state at some moment, which their times need not show.
pub fn ends_in_snapshot(files: &[Listed], format: Format) -> bool {
    format != Format::Json && last_entry(files).any(|(_, it)| it.shape.content == Content::Rows)
}

impl<'a> Basis<'a> {
    pub fn of(
        switch_at: &'a SwitchAt,
        field: Option<&'a TimeField>,
        files: &[Listed],
        partitions: usize,
    ) -> Result<Self, PlanError> {
        let mut last = last_entry(files).peekable();
        let has_offsets = last.peek().is_some() && last.all(|(_, it)| it.shape.has_offsets);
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

impl Lister<'_> {
    /// Adds the archived offsets of all files to `ends`, or the times of the last entry's. A stated
    /// time is enough once it is reached, so the reading begins at the last file. `tell` hears how
    /// many bytes are done, and of how many.
    pub fn find_ends(
        &self,
        files: &[Listed],
        basis: Basis,
        ends: &mut Ends,
        threads: usize,
        tell: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<(), PlanError> {
        let (wanted, field, enough): (Vec<_>, _, _) = match basis {
            Basis::Field(field, stated) => (last_entry(files).collect(), Some(field), stated),
            _ => (
                files
                    .iter()
                    .enumerate()
                    .filter(|(_, it)| it.shape.has_offsets)
                    .collect(),
                None,
                None,
            ),
        };
        let splits = wanted
            .iter()
            .flat_map(|(file, it)| it.spans.iter().map(|span| (*file, *span)));
        let splits = Vec::from_iter(
            splits
                .rev()
                .filter(|(file, span)| !ends.read.contains(&(*file, span.start))),
        );
        let bytes = splits.iter().map(|(_, span)| span.bytes).sum();
        let shared = Mutex::new((ends, 0));
        self.in_parallel(splits.len(), threads, |index| {
            let (file, span) = splits[index];
            if enough.is_some() && shared.lock().0.time.map(|(time, _)| time) >= enough {
                return Ok(());
            }
            if let Some(found) = self.scan(file, &files[file], span, field)? {
                let (all, done) = &mut *shared.lock();
                all.time = all.time.max(found.time);
                found.offsets.into_iter().for_each(|place| all.note(place));
                all.read.insert((file, span.start));
                *done += span.bytes;
                tell(*done, bytes);
            }
            Ok(())
        })?;
        Ok(())
    }

    /// `None` if it was cancelled.
    fn scan(
        &self,
        file: usize,
        listed: &Listed,
        span: Span,
        field: Option<&TimeField>,
    ) -> Result<Option<Ends>, FileError> {
        let (topic, stores) = (&self.reading.topic, &self.reading.stores);
        let (mut ends, mut times) = (Ends::default(), field.cloned().map(TimeReader::new));
        let mut cutter = Cutter::new(topic, self.reading.format, 0, listed, None);
        let mut lines = stores.open(&listed.file, listed.kind, span, 0, self.reading.limits)?;
        // The load blocks where a split has too many lines.
        while let Some(chunk) = lines.next_chunk()?
            && chunk.lines.last().is_some_and(|it| it.index < MAX_LINES)
        {
            if self.is_cancelled.load(Ordering::Relaxed) {
                return Ok(None);
            }
            let piece = cutter.piece(chunk);
            for record in piece.records(topic, 0) {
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
}

impl Ends {
    fn note(&mut self, (partition, offset): (i32, i64)) {
        let highest = self.offsets.entry(partition).or_insert(offset);
        *highest = offset.max(*highest);
    }
}
