//! Work that waits for ClickHouse, and the way its results reach the main thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};

use tokio::task::AbortHandle;

use super::Context;
use super::rebuild::{RebuildError, Rebuilding};
use super::survey::Survey;
use super::truncate::TruncateError;
use crate::batch::{Part, Rejection, Sealed};
use crate::delivery::{Digest, Insert, Intent, Moment, Range, TargetState};
use crate::encode::Plan;
use crate::sink::{InsertFailure, TargetError};
use crate::target::{Target, look, violations};

pub enum Report {
    Topics(BTreeSet<Arc<str>>),
    Survey(anyhow::Result<Survey>),
    Looked(JobId, Looked),
    Rebuilt(JobId, Result<Rebuilding, RebuildError>),
    Inserted(JobId, Result<(), InsertFailure>),
    Truncated(JobId, Result<(), TruncateError>),
}

/// What a look at a topic's table found, and what became of the batch that waited for it.
pub struct Looked {
    /// From before the look.
    pub seen: Moment,
    pub target: Result<Target, TargetError>,
    /// `None` if there was no batch, or if it was built for a table that has changed since.
    pub prepared: Option<Result<Prepared, TargetError>>,
}

pub enum Prepared {
    Ready(Intent, Vec<Cargo>),
    Violations(BTreeMap<(i32, i64), Rejection>),
    /// A constraint throws on one of this many rows, and the server does not say which.
    Throws(usize),
}

/// An insert, with what is needed to read its failure.
#[derive(Clone)]
pub struct Cargo {
    pub part: Part,
    pub has_views: bool,
}

#[derive(Clone)]
pub struct Mailbox {
    reports: mpsc::Sender<Report>,
    main: Thread,
}

impl Mailbox {
    /// Call on the main thread.
    pub fn new() -> (Self, mpsc::Receiver<Report>) {
        let (reports, received) = mpsc::channel();
        let main = thread::current();
        (Self { reports, main }, received)
    }

    pub fn send(&self, report: Report) {
        self.reports.send(report).ok();
        self.main.unpark();
    }
}

/// A cancelled job's report may be on its way already, so reports are matched by id.
pub type JobId = tokio::task::Id;

/// Dropping it cancels the work.
pub struct Job(AbortHandle);

impl Job {
    pub(super) fn spawn<T>(
        context: &Context,
        mailbox: &Mailbox,
        work: impl Future<Output = T> + Send + 'static,
        report: fn(JobId, T) -> Report,
    ) -> Self
    where
        T: 'static,
    {
        let mailbox = mailbox.clone();
        let task = async move {
            let result = work.await;
            mailbox.send(report(tokio::task::id(), result));
        };
        Self(context.runtime.spawn(task).abort_handle())
    }

    pub fn id(&self) -> JobId {
        self.0.id()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The table is looked at after the records were read. So a column that was added before a
/// record was produced is never missed, and most errors are found before the announce.
pub(super) async fn look_and_prepare(
    context: Arc<Context>,
    topic: Arc<str>,
    known: Option<Arc<Plan>>,
    sealed: Option<Sealed>,
) -> Looked {
    let seen = context.now();
    let table = context.config.table_of(&topic);
    let target = look(&context.clickhouse, &context.config, &table, known).await;
    let prepared = match (&target, sealed) {
        (Ok(target), Some(sealed))
            if sealed
                .plan()
                .is_some_and(|it| Arc::ptr_eq(it, &target.plan)) =>
        {
            Some(prepare(&context, &topic, target, sealed).await)
        }
        _ => None,
    };
    Looked {
        seen,
        target,
        prepared,
    }
}

async fn prepare(
    context: &Context,
    topic: &str,
    target: &Target,
    sealed: Sealed,
) -> Result<Prepared, TargetError> {
    let config = &context.config;
    let mut intent = blank_intent(sealed.ranges.clone());
    let violations = match violations(&context.clickhouse, config, &sealed, intent.time_ms).await {
        Err(TargetError::Sink(error)) if error.is_about_a_value() => match sealed.only_record() {
            Some(record) => [(record, Rejection::Uncheckable(error.to_string().into()))].into(),
            None => return Ok(Prepared::Throws(sealed.row_count())),
        },
        checked => checked?,
    };
    if !violations.is_empty() {
        return Ok(Prepared::Violations(violations));
    }
    let mut cargo = Vec::new();
    let mut load = |part: Part, state: &TargetState, has_views| {
        intent
            .inserts
            .push(Insert::new(part.table.clone(), part.fingerprint, state));
        cargo.push(Cargo { part, has_views });
    };
    // The rows go first. If the table refuses them, nothing is written and the batch is withdrawn.
    if let Some(part) = sealed
        .rows_part(intent.time_ms)
        .filter(|it| it.fingerprint.rows > 0)
    {
        load(part, &target.state, target.has_views);
    }
    if sealed.has_letters() {
        let (table, meant_for) = (config.dead_letter_table_of(topic), config.table_of(topic));
        if table == meant_for {
            let cure = "Set WEIR_DEAD_LETTER_TABLE to another table";
            return Err(TargetError::Unusable(format!(
                "{table} is the target itself. {cure}"
            )));
        }
        let found = context
            .clickhouse
            .ready_for_dead_letters(&table, config.args.alter_tables)
            .await?;
        let names = [topic, &meant_for.to_string(), &config.kafka.group];
        let part = sealed.letters_part(table, names, intent.batch, intent.time_ms);
        load(part, &found.state, found.has_views);
    }
    Ok(Prepared::Ready(intent, cargo))
}

pub fn blank_intent(ranges: Vec<Range>) -> Intent {
    Intent {
        batch: Digest(getrandom::u64().expect("the operating system gives random numbers")),
        time_ms: jiff::Timestamp::now().as_millisecond(),
        ranges,
        inserts: Vec::new(),
    }
}
