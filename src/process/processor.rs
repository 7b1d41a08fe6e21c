//! Takes a record through every step, and decodes it once for all of them.

use std::sync::Arc;

use super::dedup::{DedupVerdict, Deduplicator, Identifier, NoRoom};
use super::route::{BadRoute, Destination, Route};
use super::tables::Tables;
use super::{Evolver, Outcome, Overlap, Rejected, Rejection};
use crate::encode::{Encoded, Encoder, Options, Plan, Rows};
use crate::format::{Decoded, Decoder, Passed};
use crate::record::Record;
use crate::schema::Mismatch;
use crate::sql::TableName;

/// Turns the records of one topic into outcomes.
pub struct Processor {
    decoder: Decoder,
    steps: Steps,
}

/// Everything that reads a decoded record, kept apart from the decoder that the record borrows.
struct Steps {
    identifier: Identifier,
    overlap: Option<Overlap>,
    tables: Tables,
    evolver: Option<Box<Evolver>>,
}

/// What the caller knows of a record that the record itself does not say.
#[derive(Default)]
pub struct RecordContext<'a> {
    /// The partition's deduplicator, for a caller that reads every record in order.
    pub deduplicator: Option<&'a mut Deduplicator>,
    /// An earlier reading has found it to be a duplicate.
    pub is_duplicate: bool,
    /// `WEIR_SKIP` names it.
    pub is_skipped: bool,
    /// Why the server or a lookup has refused its rows.
    pub violation: Option<&'a Rejection>,
}

impl Processor {
    /// Makes a processor that routes records. It has no plans yet.
    pub fn new(route: Route, options: &Options) -> Self {
        Self::with_tables(Tables::routed(route), options)
    }

    /// Makes a processor for records that are routed already, and so all go to this encoder.
    pub fn for_table(encoder: Encoder) -> Self {
        let plan = encoder.plan().clone();
        Self::with_tables(Tables::sole(encoder), plan.options())
    }

    fn with_tables(tables: Tables, options: &Options) -> Self {
        Self {
            decoder: options.decoder(),
            steps: Steps {
                identifier: Identifier::default(),
                overlap: None,
                tables,
                evolver: None,
            },
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.steps.tables
    }

    pub fn tables_mut(&mut self) -> &mut Tables {
        &mut self.steps.tables
    }

    pub fn overlap(&self) -> Option<&Overlap> {
        self.steps.overlap.as_ref()
    }

    pub fn set_overlap(&mut self, overlap: Option<Overlap>) {
        self.steps.overlap = overlap;
    }

    pub fn evolver_mut(&mut self) -> Option<&mut Evolver> {
        self.steps.evolver.as_deref_mut()
    }

    pub fn set_evolver(&mut self, evolver: Option<Evolver>) {
        self.steps.evolver = evolver.map(Box::new);
    }

    /// Frees the plans that `keeps` refuses, with all that was kept for them.
    pub fn retain_plans(&mut self, keeps: impl Fn(&Arc<Plan>) -> bool) {
        let Steps {
            tables, evolver, ..
        } = &mut self.steps;
        tables.retain(keeps);
        if let Some(evolver) = evolver {
            evolver.retain(|table| tables.plan(table).is_some());
        }
    }

    /// The plan of every record, if each can be processed without regard to those before it.
    pub fn sole_plan(&self) -> Option<&Arc<Plan>> {
        let evolver = self.steps.evolver.as_deref();
        let watches_fields = evolver.is_some_and(Evolver::watches_fields);
        self.steps.tables.sole_plan().filter(|_| !watches_fields)
    }

    /// Decides what the record becomes. If it reaches a table that has a plan, `rows_for` is
    /// called, and the record's rows are appended to its result: all of them or none.
    #[inline]
    pub fn process<'r>(
        &mut self,
        record: &Record,
        context: RecordContext,
        rows_for: impl FnOnce(&Arc<Plan>) -> &'r mut Rows,
    ) -> Outcome {
        let outcome = (self.steps).run(&self.decoder.decode(record), context, rows_for);
        self.decoder.release(record);
        outcome
    }

    /// Only shows the record to its partition's deduplicator, to fill the dedup window.
    pub fn remember(
        &mut self,
        record: &Record,
        deduplicator: &mut Deduplicator,
    ) -> Result<(), NoRoom> {
        let verdict = deduplicator.judge(&self.decoder.decode(record), &mut self.steps.identifier);
        self.decoder.release(record);
        verdict.map(drop)
    }

    /// Only finds the record's table, for a caller that has no plans yet. `find` looks a table up
    /// among those that the caller has met.
    pub fn route<'a, T>(
        &'a mut self,
        record: &'a Record<'a>,
        find: impl FnOnce(&TableName) -> Option<T>,
    ) -> (Decoded<'a>, Result<Destination<T>, BadRoute>) {
        let decoded = self.decoder.decode(record);
        let destination = if self.steps.is_backfilled(&decoded) {
            Ok(Destination::Passed(Passed::Backfilled))
        } else {
            self.steps.tables.route(&decoded, find)
        };
        (decoded, destination)
    }

    /// The record's table, if that has no plan yet.
    pub fn new_table_of(&mut self, record: &Record) -> Option<TableName> {
        match self.steps.tables.find(&self.decoder.decode(record)) {
            Ok(Destination::New(table)) => Some(table),
            _ => None,
        }
    }

    /// Says what is wrong with a record that is set aside in any case.
    pub fn explain(&mut self, record: &Record) -> Rejected {
        let decoded = self.decoder.decode(record);
        let destination = self.steps.tables.find(&decoded);
        self.steps.explain(&decoded, destination)
    }
}

impl Steps {
    #[inline]
    fn run<'r>(
        &mut self,
        decoded: &Decoded,
        mut context: RecordContext,
        rows_for: impl FnOnce(&Arc<Plan>) -> &'r mut Rows,
    ) -> Outcome {
        // The deduplicator comes first, because it must see every record.
        let verdict = match &mut context.deduplicator {
            Some(deduplicator) => match deduplicator.judge(decoded, &mut self.identifier) {
                Ok(verdict) => verdict,
                Err(NoRoom) => return Outcome::NeedsMemory,
            },
            None if context.is_duplicate => DedupVerdict::Duplicate,
            None => DedupVerdict::Keep,
        };
        if self.is_backfilled(decoded) {
            return Outcome::Passed(Passed::Backfilled);
        }
        if verdict == DedupVerdict::Duplicate {
            return Outcome::Duplicate;
        }
        let index = match self.tables.find(decoded) {
            Ok(Destination::Known(index)) => index,
            other if context.is_skipped => {
                return Outcome::Rejected(self.explain(decoded, other).into());
            }
            Ok(Destination::New(table)) => return self.without_plan(decoded, table),
            Ok(Destination::Passed(kind)) => return Outcome::Passed(kind),
            Err(bad) => return Outcome::rejected(Rejection::Unroutable(bad), None),
        };
        let encoder = self.tables.encoder(index);
        let rows = rows_for(encoder.plan());
        let rejection = if let Some(violation) = context.violation {
            violation.clone()
        } else if context.is_skipped {
            dry_run(encoder, decoded).unwrap_or(Rejection::Skipped)
        } else if verdict == DedupVerdict::NoIdentity
            && let Some(deduplicator) = context.deduplicator
        {
            without_identity(encoder, decoded, deduplicator)
        } else {
            let encoded = match &mut self.evolver {
                Some(evolver) if evolver.watches_fields() => evolver.encode(encoder, decoded, rows),
                _ => encoder.encode(decoded, rows).map_err(Mismatch::Bad),
            };
            match encoded {
                Ok(Encoded::Rows(count)) => return Outcome::Rows(count),
                Ok(Encoded::Passed(kind)) => return Outcome::Passed(kind),
                Ok(Encoded::Truncate(condition)) => {
                    let table = table_of(encoder);
                    return Outcome::Truncate { table, condition };
                }
                Err(Mismatch::Alter(alteration)) => return Outcome::NeedsAlter(alteration),
                Err(Mismatch::Bad(bad)) => Rejection::Misfit(bad),
            }
        };
        Outcome::rejected(rejection, Some(table_of(encoder)))
    }

    #[inline]
    fn is_backfilled(&self, decoded: &Decoded) -> bool {
        (self.overlap.as_ref()).is_some_and(|overlap| overlap.contains(decoded))
    }

    #[cold]
    fn without_plan(&mut self, decoded: &Decoded, table: TableName) -> Outcome {
        if let Err(bad) = self.tables.admit(&table) {
            return Outcome::rejected(Rejection::Unroutable(bad), None);
        }
        let evolver = self.evolver.as_mut();
        match evolver.map_or(Ok(true), |evolver| evolver.needs_table(&table, decoded)) {
            Ok(true) => Outcome::NeedsTable(table),
            Ok(false) => Outcome::Rows(0),
            Err(bad) => Outcome::rejected(Rejection::Misfit(bad), Some(table)),
        }
    }

    #[cold]
    fn explain(
        &mut self,
        decoded: &Decoded,
        destination: Result<Destination<usize>, BadRoute>,
    ) -> Rejected {
        let (rejection, table) = match destination {
            Ok(Destination::Known(index)) => {
                let encoder = self.tables.encoder(index);
                (dry_run(encoder, decoded), Some(table_of(encoder)))
            }
            Ok(Destination::New(table)) => (None, Some(table)),
            Ok(Destination::Passed(_)) => (None, None),
            Err(bad) => (Some(Rejection::Unroutable(bad)), None),
        };
        let rejection = rejection.unwrap_or(Rejection::Skipped);
        Rejected { rejection, table }
    }
}

#[cold]
fn table_of(encoder: &Encoder) -> TableName {
    encoder.plan().table().name.clone()
}

/// Says why the record cannot be inserted, if it cannot. Its rows are thrown away.
#[cold]
fn dry_run(encoder: &mut Encoder, decoded: &Decoded) -> Option<Rejection> {
    let mut rows = Rows::new(encoder.plan());
    match encoder.encode(decoded, &mut rows) {
        Ok(Encoded::Rows(_) | Encoded::Passed(_)) => None,
        Ok(Encoded::Truncate(_)) => Some(Rejection::UnappliedTruncate),
        Err(bad) => Some(Rejection::Misfit(bad)),
    }
}

/// A record that is also wrong in another way is best explained by that.
#[cold]
fn without_identity(
    encoder: &mut Encoder,
    decoded: &Decoded,
    deduplicator: &Deduplicator,
) -> Rejection {
    match dry_run(encoder, decoded) {
        Some(rejection) if !rejection.is_truncate() => rejection,
        truncate => Rejection::NoIdentity {
            by: deduplicator.config().by.to_string().into(),
            is_truncate: truncate.is_some(),
        },
    }
}
