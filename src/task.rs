//! Work that runs beside the main loop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::AbortHandle;

/// The owner polls it for results, and the thread that started it is unparked for each one.
/// Dropping it cancels the work, so a result can never reach an owner that has moved on.
pub struct Task<T> {
    results: mpsc::Receiver<T>,
    is_cancelled: Arc<AtomicBool>,
    future: Option<AbortHandle>,
    is_finished: bool,
}

/// The working end of a [`Task`].
pub struct TaskSender<T> {
    results: mpsc::Sender<T>,
    is_cancelled: Arc<AtomicBool>,
    owner: Thread,
}

impl<T: Send + 'static> Task<T> {
    /// Runs a future, whose output is the one result.
    pub fn spawn(runtime: &Handle, work: impl Future<Output = T> + Send + 'static) -> Self {
        let (mut task, sender) = Self::channel();
        let future = runtime.spawn(async move { sender.send(work.await) });
        task.future = Some(future.abort_handle());
        task
    }

    /// Runs blocking work, which may send any number of results. It should end once it is cancelled.
    pub fn spawn_thread(work: impl FnOnce(TaskSender<T>) + Send + 'static) -> Self {
        let (task, sender) = Self::channel();
        thread::spawn(move || work(sender));
        task
    }

    #[cfg(test)]
    pub fn finished(result: T) -> Self {
        let (task, sender) = Self::channel();
        sender.send(result);
        task
    }

    fn channel() -> (Self, TaskSender<T>) {
        let ((sender, results), is_cancelled) = (mpsc::channel(), Arc::<AtomicBool>::default());
        let sender = TaskSender {
            results: sender,
            is_cancelled: is_cancelled.clone(),
            owner: thread::current(),
        };
        let task = Self {
            results,
            is_cancelled,
            future: None,
            is_finished: false,
        };
        (task, sender)
    }

    pub fn poll(&mut self) -> Option<T> {
        let result = self.results.try_recv();
        self.is_finished = matches!(result, Err(mpsc::TryRecvError::Disconnected));
        result.ok()
    }

    pub fn wait(&mut self, timeout: Duration) -> Option<T> {
        self.results.recv_timeout(timeout).ok()
    }

    /// Whether the last poll found that no more results will come.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        self.future.iter().for_each(AbortHandle::abort);
    }
}

impl<T> TaskSender<T> {
    pub fn send(&self, result: T) {
        // The owner may have dropped the task.
        self.results.send(result).ok();
        self.owner.unpark();
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }

    /// The same as a flag, for work that is spread over several threads.
    pub fn cancellation(&self) -> &AtomicBool {
        &self.is_cancelled
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn dropping_a_task_drops_its_future() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let (alive, ended) = mpsc::channel::<()>();
        let task = Task::spawn(runtime.handle(), async move {
            std::future::pending::<()>().await;
            drop(alive);
        });
        assert_eq!(ended.try_recv(), Err(mpsc::TryRecvError::Empty));
        drop(task);
        let outcome = ended.recv_timeout(TIMEOUT);
        assert_eq!(outcome, Err(mpsc::RecvTimeoutError::Disconnected));
    }

    #[test]
    fn a_thread_sends_results_until_it_is_cancelled() {
        let (report, ended) = mpsc::channel();
        let mut task = Task::spawn_thread(move |sender| {
            sender.send(7);
            while !sender.is_cancelled() {
                thread::yield_now();
            }
            report.send("cancelled").unwrap();
        });
        assert_eq!(task.wait(TIMEOUT), Some(7));
        assert_eq!((task.poll(), task.is_finished()), (None, false));
        drop(task);
        assert_eq!(ended.recv_timeout(TIMEOUT), Ok("cancelled"));
    }
}
