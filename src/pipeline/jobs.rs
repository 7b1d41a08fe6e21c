//! Work that waits for ClickHouse, and the way its results reach the main thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};

use tokio::sync::OwnedSemaphorePermit;
use tokio::task::AbortHandle;

use super::Context;
use super::history::News;
use super::old_rows::{Completer, LookupError};
use super::rebuild::{RebuildError, Rebuilding};
use super::restart::{Resent, Suspect};
use super::shape::{Refusals, look_and_reshape};
use super::survey::Survey;
use super::truncate::TruncateError;
use crate::batch::{Part, Rejection, Sealed, Waiter};
use crate::clickhouse::{ClickHouseError, InsertFailure, TargetError};
use crate::delivery::{Digest, Insert, Intent, Moment, Range, TargetState};
use crate::encode::Plan;
use crate::sql::TableName;
use crate::target::{Target, Targets, violations};

pub enum Report {
    Topics(BTreeSet<Arc<str>>),
    /// With the first question that failed.
    Survey(Survey, anyhow::Result<()>),
    Looked(JobId, Looked),
    Rebuilt(JobId, Result<Rebuilding, RebuildError>),
    Inserted(JobId, Result<Resent, InsertFailure>),
    Truncated(JobId, Result<(), TruncateError>),
    History(News),
}

/// What a look is about.
pub struct Look {
    pub topic: Arc<str>,
    /// Each with the plan that it is believed to have.
    pub tables: BTreeMap<TableName, Option<Arc<Plan>>>,
    /// The records that stand at those tables, for want of a plan or because they do not fit.
    pub waiters: Vec<Arc<Waiter>>,
    pub sealed: Option<Sealed>,
    /// Every stop up to this moment is among the waiters.
    pub seen: Moment,
}

/// What a look at a topic's tables found, and what became of the batch that waited for it.
pub struct Looked {
    pub seen: Moment,
    pub targets: Result<Targets, ClickHouseError>,
    pub refusals: Refusals,
    /// `None` if there was no batch, or if it was built for a table that has changed since.
    pub prepared: Option<Result<Prepared, TargetError>>,
}

pub enum Prepared {
    Ready(Intent, Vec<Cargo>),
    Violations(BTreeMap<(i32, i64), Rejection>),
    /// This many rows are too many: a constraint throws on one and the server does not say which,
    /// or their old rows do not fit in memory.
    Throws(usize),
}

/// An insert, with what is needed to read its failure.
#[derive(Clone)]
pub struct Cargo {
    pub part: Part,
    pub has_views: bool,
    pub suspect: Option<Suspect>,
    /// Held by a batch that lookups have made large, so that few such are in memory at once.
    pub turn: Option<Arc<OwnedSemaphorePermit>>,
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

/// The tables are looked at after the records were read. So a column that was added before a
/// record was produced is never missed, and most errors are found before the announce.
pub(super) async fn look_and_prepare(context: Arc<Context>, look: Look) -> Looked {
    let topic = &look.topic;
    let (targets, refusals) =
        match look_and_reshape(&context, topic, look.tables, &look.waiters).await {
            Ok((targets, refusals)) => (Ok(targets), refusals),
            Err(error) => (Err(error), Refusals::new()),
        };
    let mut prepared = None;
    if let (Ok(targets), Some(sealed)) = (&targets, look.sealed)
        && let Some(unchanged) = targets_of(&sealed, targets)
    {
        prepared = Some(prepare(&context, topic, &unchanged, sealed).await);
    }
    Looked {
        seen: look.seen,
        targets,
        refusals,
        prepared,
    }
}

/// In the order of their names. `None` if one no longer has the plan that its rows were built by.
fn targets_of<'a>(sealed: &Sealed, targets: &'a Targets) -> Option<Vec<&'a Target>> {
    let each = sealed.tables.iter().map(|(table, rows)| {
        let target = targets.get(table)?.as_ref().ok()?;
        Arc::ptr_eq(&rows.plan, &target.plan).then_some(target)
    });
    each.collect()
}

async fn prepare(
    context: &Context,
    topic: &str,
    targets: &[&Target],
    mut sealed: Sealed,
) -> Result<Prepared, TargetError> {
    let (clickhouse, config) = (&context.clickhouse, &context.config);
    let route = config.route_of(topic);
    let mut intent = Intent {
        routing: route.digest(),
        ..blank_intent(sealed.ranges.clone())
    };
    let (batch, time_ms, row_count) = (intent.batch, intent.time_ms, sealed.row_count());
    let (mut cargo, mut broken) = (Vec::new(), BTreeMap::new());
    let mut completer = Completer::new(context, topic, batch, true);
    let mut load = |part: Part, state: &TargetState, has_views| {
        (intent.inserts).push(Insert::new(part.table.clone(), part.fingerprint, state));
        cargo.push(Cargo {
            part,
            has_views,
            suspect: None,
            turn: None,
        });
    };
    // The rows go first. If a table refuses the first of them, the batch is withdrawn.
    for target in targets {
        let mut rows = sealed.take_rows(&target.plan);
        match completer.look_up(&mut rows, target.has_views).await {
            Ok(()) => {}
            Err(LookupError::Violations(found)) => {
                broken.extend(found);
                continue;
            }
            Err(LookupError::TooLarge) => return Ok(Prepared::Throws(row_count)),
            Err(LookupError::Target(error)) => return Err(error),
        }
        let block = rows.seal();
        match violations(clickhouse, config, &block, time_ms).await {
            Err(TargetError::Sink(error)) if error.is_about_a_value() => {
                let Some(record) = block.only_record() else {
                    return Ok(Prepared::Throws(row_count));
                };
                broken.insert(record, Rejection::Uncheckable(error.to_string().into()));
            }
            checked => broken.extend(checked?),
        }
        let part = block.part(time_ms, config.selection());
        if part.fingerprint.rows > 0 {
            load(part, &target.state, target.has_views);
        }
    }
    if !broken.is_empty() {
        return Ok(Prepared::Violations(broken));
    }
    if sealed.has_letters() {
        let table = config.dead_letter_table_of(topic);
        if route.table() == Some(&table) {
            let cure = "Set WEIR_DEAD_LETTER_TABLE to another table";
            return Err(TargetError::Unusable(format!(
                "{table} is the target itself. {cure}"
            )));
        }
        let found = clickhouse
            .ready_for_dead_letters(&table, config.tables.may_alter)
            .await?;
        context.name_lines(&mut sealed.letters).await;
        let part = sealed.letters_part(table, [topic, &config.kafka.group], batch, time_ms);
        load(part, &found.state, found.has_views);
    }
    let turn = completer.finish();
    if let Some(first) = cargo.first_mut() {
        first.turn = turn;
    }
    Ok(Prepared::Ready(intent, cargo))
}

pub fn blank_intent(ranges: Vec<Range>) -> Intent {
    Intent {
        batch: Digest(getrandom::u64().expect("the operating system gives random numbers")),
        time_ms: jiff::Timestamp::now().as_millisecond(),
        ranges,
        inserts: Vec::new(),
        routing: None,
    }
}
