use std::sync::Arc;

use super::fault::{Fault, Kind, Outcome};
use super::writer::{Scratch, Writer};
use super::{BadRecord, MAX_ROWS_OF_RECORD, Plan, Rows, UnknownSeen};
use crate::changelog::{Changes, Tape};
use crate::source::Record;

/// Scratch space that a larger record needed is freed again.
const LARGEST_USUAL_RECORD: usize = 1 << 20;

/// One thread's means to encode records by one plan.
pub struct Encoder {
    plan: Arc<Plan>,
    scratch: Scratch,
    tape: Tape,
}

impl Encoder {
    pub fn new(plan: Arc<Plan>) -> Self {
        let scratch = Scratch {
            guesses: vec![0; plan.layout.guess_count],
            filled: vec![false; plan.layout.slots.len()],
            ..Scratch::default()
        };
        Self {
            plan,
            scratch,
            tape: Tape::default(),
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
        let Some(value) = record.value else {
            return Ok(0);
        };
        let unknown_before = self.scratch.unknown.count();
        let mut added = 0;
        let outcome = self.write_rows(record, value, rows, &mut added);
        if value.len().max(self.scratch.json.largest_buffer()) > LARGEST_USUAL_RECORD {
            self.free_scratch();
        }
        match outcome {
            Ok(()) => {
                rows.keep(added);
                Ok(added)
            }
            Err(fault) => {
                rows.roll_back();
                self.scratch.seen.clear();
                self.scratch.postponed.clear();
                self.scratch.unknown.restore_count(unknown_before);
                Err(BadRecord::new(*fault, self.plan.table(), value, added))
            }
        }
    }

    /// The fields without a column since the last call. Each name is given once.
    pub fn take_unknown_fields(&mut self) -> UnknownSeen {
        self.scratch.unknown.take()
    }

    #[inline]
    fn write_rows(
        &mut self,
        record: &Record,
        value: &[u8],
        rows: &mut Rows,
        added: &mut usize,
    ) -> Outcome {
        let Plan {
            layout, options, ..
        } = &*self.plan;
        let mut changes = Changes::open(options.format, value, std::mem::take(&mut self.tape))?;
        let mut writer = Writer {
            buffers: &mut rows.buffers,
            scratch: &mut self.scratch,
            unknown_fields: options.unknown_fields,
            spent_bytes: value.len(),
        };
        while let Some(reader) = changes.next_row()? {
            if *added == MAX_ROWS_OF_RECORD {
                return Err(Fault::new(Kind::TooManyRows));
            }
            writer.row(layout, record, reader)?;
            *added += 1;
        }
        self.tape = changes.into_tape();
        Ok(())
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
        self.tape = Tape::default();
    }
}
