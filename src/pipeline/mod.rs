//! `weir run`: the real clients around the pure parts.
//!
//! ```text
//!                  main thread                          tokio and helper threads
//! Member ◄──► Delivery ◄──► Pipeline ◄──► Batchers ◄── Reader
//!                             │ ▲
//!                        jobs ▼ │ reports        look, prepare, insert, rebuild, survey
//! ```
//!
//! All state lives on the main thread, which parks when there is nothing to do.

mod batches;
mod driver;
mod gaps;
mod goal;
mod group;
mod history;
mod intake;
mod jobs;
mod lag;
mod ledger;
mod renewal;
mod report;
mod start;
mod survey;
mod topic;
mod truncate;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};

use crate::backfill::Splits;
use crate::clickhouse::Client;
use crate::clickhouse::FailoverMonitor;
use crate::config::{BadSetting, Config, Listen};
use crate::delivery::Moment;
use crate::kafka::MetadataClient;
use crate::observe::{self, Memory, Metrics, RetryLabel, Shared, Status};
use crate::process::dedup::DedupMemory;
use crate::write::TableWriter;

pub enum Ending {
    Done,
    /// `WEIR_STOP_AT_END` could not reach the end.
    Blocked,
}

/// What the main thread and its jobs have in common.
struct Context {
    config: Arc<Config>,
    clickhouse: Client,
    metadata: Arc<MetadataClient>,
    /// What the dedup windows of all topics have taken.
    dedup_memory: Arc<DedupMemory>,
    shared: Arc<Shared>,
    runtime: Handle,
    epoch: Instant,
    stopping: AtomicBool,
    writer: TableWriter,
    /// The group's history load, once it is known.
    history: Arc<OnceLock<Arc<Splits>>>,
}

impl Context {
    fn now(&self) -> Moment {
        self.epoch.elapsed()
    }

    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    fn count_retry(&self, label: RetryLabel) {
        self.shared.metrics.count_retries(label, 1);
    }

    fn blank_status(&self) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            group: self.config.kafka.group.clone(),
            clickhouse: self.clickhouse.url().to_owned(),
            memory: Memory {
                used_bytes: 0,
                limit_bytes: self.config.memory.limit,
            },
            ..Status::default()
        }
    }
}

pub fn run(config: Config, runtime: &Handle) -> Result<Ending> {
    let clickhouse = Client::new(config.clickhouse.clone());
    let metadata = Arc::new(MetadataClient::new(&config.kafka)?);
    let shared = Arc::new(Shared::new(Metrics::new()?, clickhouse.clone()));
    let (config, epoch, history) = (Arc::new(config), Instant::now(), Arc::new(OnceLock::new()));
    let context = Arc::new(Context {
        writer: TableWriter::new(
            config.clone(),
            clickhouse.clone(),
            metadata.clone(),
            shared.metrics.clone(),
            epoch,
            history.clone(),
        ),
        dedup_memory: DedupMemory::new(config.memory.dedup),
        metadata,
        shared,
        clickhouse,
        config,
        runtime: runtime.clone(),
        epoch,
        stopping: AtomicBool::new(false),
        history,
    });
    context.shared.publish(context.blank_status());
    runtime.block_on(async {
        watch_signals(context.clone())?;
        listen(&context).await
    })?;
    runtime.spawn(FailoverMonitor::new(context.clickhouse.clone()).run());
    let kafka = &context.config.kafka;
    tracing::info!(
        "weir {} reads from {} as group {:?} and writes to {}",
        env!("CARGO_PKG_VERSION"),
        kafka.brokers,
        kafka.group,
        context.clickhouse.url()
    );
    match start::survey_and_check(&context)? {
        Some(beginning) => driver::Pipeline::new(context, beginning)?.run(),
        None => Ok(Ending::Done),
    }
}

fn watch_signals(context: Arc<Context>) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let main = thread::current();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            if context.stopping.swap(true, Ordering::Relaxed) {
                tracing::warn!("stopping at once; the next start finishes any batch in flight");
                std::process::exit(1);
            }
            tracing::info!("stopping once the batches that are read are stored");
            main.unpark();
        }
    });
    Ok(())
}

async fn listen(context: &Context) -> Result<()> {
    let chosen = context.config.http_addr;
    let Listen::On(address) = chosen.unwrap_or(Listen::On(Listen::DEFAULT)) else {
        return Ok(());
    };
    match TcpListener::bind(address).await {
        Ok(listener) => {
            let address = listener.local_addr()?;
            tracing::info!("serving /metrics, /healthz, /readyz and /status on http://{address}");
            tokio::spawn(observe::serve(listener, context.shared.clone()));
        }
        Err(error) => {
            let cause =
                format!("cannot listen on {address} ({error}); give a free host:port, or off");
            match chosen {
                Some(_) => return Err(BadSetting(format!("WEIR_HTTP_ADDR: {cause}")).into()),
                None => tracing::warn!("going on without WEIR_HTTP_ADDR: {cause}"),
            }
        }
    }
    Ok(())
}
