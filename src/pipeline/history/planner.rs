//! The threads that draft a load, fetch the group's, watch its commits, and close it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::News;
use super::drafting::Findings;
use super::stops::Holdup;
use crate::backfill::{HistoryTable, Need, Reading, Splits, stored_of};
use crate::observe::HistoryStatus;
use crate::pipeline::Context;
use crate::pipeline::jobs::{Mailbox, Report};
use crate::record::Partition;

const MAX_REST: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// It bounds how late a process learns that another has stored the last file.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// Dropping it tells its thread to end.
pub struct Errand(Arc<AtomicBool>);

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub struct Planner {
    pub(super) context: Arc<Context>,
    mailbox: Mailbox,
    pub(super) reading: Reading,
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl Planner {
    pub fn new(context: Arc<Context>, mailbox: Mailbox, reading: Reading) -> Self {
        Self {
            context,
            mailbox,
            reading,
            is_cancelled: Arc::default(),
        }
    }

    pub fn meet(self, need: Need) -> Errand {
        let mut findings = Findings::default();
        self.repeat(RETRY_INTERVAL, move |planner| match need {
            Need::Draft => planner.draft(&mut findings),
            Need::Load(id) => Ok(News::Load(planner.wait(planner.table().fetch(id))?.into())),
        })
    }

    /// For a process that starts after the switch.
    pub fn recall(self) -> Errand {
        self.repeat(RETRY_INTERVAL, |planner| {
            match planner.wait(planner.table().last_switch()) {
                Err(error) if error.is_transient() => Err(Holdup::Quiet),
                found => Ok(News::Recalled(found.ok().flatten())),
            }
        })
    }

    pub fn watch(self, partitions: Vec<Partition>) -> Errand {
        self.repeat(WATCH_INTERVAL, move |planner| {
            planner.tell_commits(&partitions);
            Err(Holdup::Quiet)
        })
    }

    /// While this fails, another process may succeed and switch.
    pub fn close(
        self,
        splits: Arc<Splits>,
        status: HistoryStatus,
        partitions: Vec<Partition>,
    ) -> Errand {
        self.repeat(RETRY_INTERVAL, move |planner| {
            let closed = planner.close_load(&splits.load, &status);
            closed.inspect_err(|_| planner.tell_commits(&partitions))
        })
    }

    fn tell_commits(&self, partitions: &[Partition]) {
        if let Ok(commits) = self.context.metadata.committed(partitions) {
            self.tell(News::Commits(stored_of(&commits, &self.reading.topic)));
        }
    }

    fn repeat(
        self,
        interval: Duration,
        mut attempt: impl FnMut(&Self) -> Result<News, Holdup> + Send + 'static,
    ) -> Errand {
        let errand = Errand(self.is_cancelled.clone());
        thread::spawn(move || {
            while !self.is_cancelled.load(Ordering::Relaxed) {
                let begun = Instant::now();
                match attempt(&self) {
                    Ok(news) => return self.tell(news),
                    Err(Holdup::Quiet) => {}
                    Err(holdup) => self.tell(News::Holdup(holdup)),
                }
                // An attempt may have read a large file up to its damage.
                let rest = if interval < RETRY_INTERVAL {
                    interval
                } else {
                    begun.elapsed() * 2
                };
                thread::sleep(rest.clamp(interval, MAX_REST));
            }
        });
        errand
    }

    pub(super) fn tell(&self, news: News) {
        if !self.is_cancelled.load(Ordering::Relaxed) {
            self.mailbox.send(Report::History(news));
        }
    }

    pub(super) fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        self.context.runtime.block_on(work)
    }

    pub(super) fn table(&self) -> HistoryTable<'_> {
        let Context {
            clickhouse, config, ..
        } = &*self.context;
        HistoryTable::new(clickhouse, config, &self.reading.topic)
    }
}
