use std::collections::BTreeMap;
use std::sync::Arc;

use super::cdc::changes::ChangeWriter;
use super::error::refusal::Refusal;
use super::error::{EncodeError, EncodeResult, Problem};
use super::json::writer::{RowWriter, Scratch};
use super::tally::Operation;
use super::{BadRecord, MAX_ROWS_OF_RECORD, Plan, Rows, UnknownFieldCounts};
use crate::columns::Unit;
use crate::format::{Decoder, Event, Format, Malformed, Objects, Passed, looks_like};
use crate::json::{JsonError, ReaderScratch};
use crate::record::Record;

/// Scratch space that a larger record needed is freed again.
const LARGEST_USUAL_RECORD: usize = 1 << 20;

/// One thread's means to encode records by one plan.
pub struct Encoder {
    plan: Arc<Plan>,
    pub(super) scratch: Scratch,
    tape: ReaderScratch,
    decoder: Box<Decoder>,
    pub(super) passed: BTreeMap<Passed, u64>,
    looks_up: bool,
}

/// How far a record has come.
#[derive(Default)]
struct Progress {
    rows: usize,
    /// Objects, or changes.
    items: usize,
    operation: Operation,
    source_time: Option<(i64, Unit)>,
}

impl Encoder {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            scratch: Scratch::new(&plan.layout),
            plan,
            looks_up: false,
            tape: ReaderScratch::default(),
            decoder: Box::default(),
            passed: BTreeMap::new(),
        }
    }

    /// For a caller that completes the rows with a [`Lookup`](super::Lookup). Without it, a change
    /// that lacks an old row is refused.
    pub fn with_lookups(plan: Arc<Plan>) -> Self {
        Self {
            looks_up: plan.can_be_looked_up(),
            ..Self::new(plan)
        }
    }

    /// One that gives the same rows, for another thread.
    pub fn fellow(&self) -> Self {
        Self {
            looks_up: self.looks_up,
            ..Self::new(self.plan.clone())
        }
    }

    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// Appends all of the record's rows and gives their number, or leaves `rows` as it was.
    ///
    /// # Panics
    /// If `rows` belongs to a plan with another fingerprint.
    pub fn encode(&mut self, record: &Record, rows: &mut Rows) -> Result<usize, Box<BadRecord>> {
        assert_eq!(
            rows.fingerprint,
            self.plan.fingerprint(),
            "rows of another plan"
        );
        let value = record.value.unwrap_or_default();
        let size = value.len() + record.key.map_or(0, <[u8]>::len);
        let unknown_before = self.scratch.unknown.count();
        let mut progress = Progress::default();
        let outcome = self.write_rows(record, rows, &mut progress);
        if size.max(self.scratch.largest_buffer()) > LARGEST_USUAL_RECORD {
            self.free_scratch();
        }
        match outcome {
            Ok(passed) => {
                match passed {
                    Some(passed) => *self.passed.entry(passed).or_default() += 1,
                    None => {
                        rows.tally.count(progress.operation, progress.rows, size);
                        rows.tally.note_source_time(progress.source_time);
                    }
                }
                rows.keep(progress.rows);
                Ok(progress.rows)
            }
            Err(error) => {
                rows.roll_back();
                self.scratch.seen.clear();
                self.scratch.postponed.clear();
                self.scratch.unchanged = Default::default();
                self.scratch.unknown.restore_count(unknown_before);
                let error = self.blame_format(error, record);
                Err(BadRecord::new(*error, &self.plan, value, progress.items))
            }
        }
    }

    /// Swaps scratch space and schema caches, so that the encoders of many tables need one set.
    pub fn take_space_of(&mut self, other: &mut Self) {
        use std::mem::swap;
        let (own, theirs) = (&mut self.scratch, &mut other.scratch);
        swap(own, theirs);
        swap(&mut own.guesses, &mut theirs.guesses);
        swap(&mut own.filled, &mut theirs.filled);
        swap(&mut own.unknown, &mut theirs.unknown);
        swap(&mut self.tape, &mut other.tape);
        swap(&mut self.decoder, &mut other.decoder);
    }

    pub fn limit_unknown_names(&mut self, most: usize) {
        self.scratch.unknown.most_names = Some(most);
    }

    /// The fields without a column since the last call. Each name is given once.
    pub fn take_unknown_fields(&mut self) -> UnknownFieldCounts {
        self.scratch.unknown.take()
    }

    /// How many records of each kind have rightly given no row since the last call.
    pub fn take_passed(&mut self) -> Vec<(&'static str, u64)> {
        let counts = std::mem::take(&mut self.passed).into_iter();
        counts.map(|(kind, count)| (kind.name(), count)).collect()
    }

    #[inline]
    fn write_rows(
        &mut self,
        record: &Record,
        rows: &mut Rows,
        progress: &mut Progress,
    ) -> EncodeResult<Option<Passed>> {
        let plan = &*self.plan;
        if let Some(file_origin) = record.file_origin {
            plan.admit_line(file_origin, record)?;
        }
        let mut writer = RowWriter::new(&mut rows.buffers, &mut self.scratch, plan);
        writer.spent_bytes = record.value.map_or(0, <[u8]>::len);
        let passed = match (&plan.rules, record.value) {
            (Some(rules), _) => {
                let change_writer = ChangeWriter {
                    writer: &mut writer,
                    needs: &mut rows.needs,
                    looks_up: self.looks_up,
                    plan,
                    rules,
                    record,
                    rows: 0,
                    changes: 0,
                    operation: Operation::Truncate,
                };
                write_changes(change_writer, &mut self.decoder, progress)?
            }
            (None, None) => Some(Passed::Tombstone),
            (None, Some(value)) => {
                let mut inside = String::new();
                let value = plan.objects_of(&mut self.decoder, value, &mut inside);
                let mut objects = Objects::open(value, std::mem::take(&mut self.tape))?;
                while let Some(reader) = objects.next_row()? {
                    if progress.rows == MAX_ROWS_OF_RECORD {
                        return Err(EncodeError::new(Problem::TooManyRows));
                    }
                    writer.row(&plan.layout, record, reader)?;
                    progress.rows += 1;
                    progress.items += 1;
                }
                self.tape = objects.into_tape();
                (progress.rows == 0).then_some(Passed::Empty)
            }
        };
        if writer.may_be_envelope
            && let Some(found) = other_format(plan, record)
        {
            return Err(Refusal::OtherFormat(found).into());
        }
        Ok(passed)
    }

    /// A record of another format fails in many ways, and its format explains them best.
    #[cold]
    fn blame_format(&self, error: Box<EncodeError>, record: &Record) -> Box<EncodeError> {
        let is_foreign = matches!(
            error.kind,
            Problem::Malformed(
                Malformed::Envelope(_)
                    | Malformed::NoEnvelope
                    | Malformed::Json(JsonError::NotAnObject(_))
                    | Malformed::Key(_)
            ) | Problem::NoFieldMatches
                | Problem::UnknownField
                | Problem::Refused(
                    Refusal::Keyless
                        | Refusal::OpaqueKey
                        | Refusal::KeyNotSorted(_)
                        | Refusal::NoOldRow
                )
        );
        let has_no_envelope = matches!(error.kind, Problem::Malformed(Malformed::NoEnvelope));
        match other_format(&self.plan, record) {
            Some(found) if is_foreign => Refusal::OtherFormat(found).into(),
            None if has_no_envelope => Refusal::OtherFormat(Format::Json).into(),
            _ => error,
        }
    }

    #[cold]
    fn free_scratch(&mut self) {
        let Scratch {
            guesses,
            filled,
            unknown,
            ..
        } = std::mem::take(&mut self.scratch);
        self.scratch = Scratch {
            guesses,
            filled,
            unknown,
            ..Scratch::default()
        };
        self.tape = ReaderScratch::default();
        *self.decoder = Decoder::default();
    }
}

#[inline(never)]
fn write_changes(
    mut change_writer: ChangeWriter,
    decoder: &mut Decoder,
    progress: &mut Progress,
) -> EncodeResult<Option<Passed>> {
    let plan = change_writer.plan;
    let event = plan.decode(decoder, change_writer.record)?;
    if let Event::Changes { source, .. } = &event {
        progress.source_time = source.time;
    }
    let outcome = change_writer.event(event);
    progress.operation = change_writer.operation;
    (progress.rows, progress.items) = (change_writer.rows, change_writer.changes);
    // The fields of a row that came out of an envelope may have any name.
    change_writer.writer.may_be_envelope &= matches!(
        plan.options.format,
        Format::Upsert | Format::DebeziumFlat | Format::Mongodb
    );
    outcome
}

fn other_format(plan: &Plan, record: &Record) -> Option<Format> {
    looks_like(record).filter(|found| *found != plan.options.format)
}
