//! Work that waits for ClickHouse, and the way its results reach the main thread.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};

use tokio::task::AbortHandle;

use super::Context;
use super::history::News;
use super::survey::Survey;
use crate::clickhouse::ClickHouseError;
use crate::delivery::Moment;
use crate::error::StepError;
use crate::write::{InsertError, InsertOutcome, Inspected, RebuiltBatch};

/// With the moment at which it began.
pub type Looked = (Moment, Result<Inspected, ClickHouseError>);

pub enum Report {
    Topics(BTreeSet<Arc<str>>),
    /// With the first question that failed.
    Survey(Survey, anyhow::Result<()>),
    Looked(JobId, Looked),
    Rebuilt(JobId, Result<RebuiltBatch, StepError>),
    Inserted(JobId, Result<InsertOutcome, InsertError>),
    Truncated(JobId, Result<(), StepError>),
    History(News),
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
