//! `kcat` piped to one JSONEachRow insert.

use std::process::{Command, Stdio};
use std::time::Instant;

use super::figures::{Figures, per_record};
use super::trial::Trial;
use crate::support::process::own_cpu_time;

/// The whole run is timed. The pipe joins no group and waits for no timer, and it reads so far
/// ahead that a span within the run would miss much of its work.
pub fn drain(trial: &Trial) -> Figures {
    let Trial {
        sandbox,
        backlog,
        target,
        ..
    } = trial;
    let (start, own, clickhouse) = (Instant::now(), own_cpu_time(), trial.clickhouse_cpu());
    let mut kcat = Command::new("kcat")
        .args([
            "-C",
            "-e",
            "-q",
            "-b",
            &sandbox.brokers,
            "-t",
            &backlog.topic.name,
        ])
        .args(["-o", &trial.offset.to_string()])
        // librdkafka rests for a second whenever this queue is full.
        .args(["-X", "queued.min.messages=2000000"])
        .args(["-X", "queued.max.messages.kbytes=524288"])
        .args(["-X", "fetch.wait.max.ms=10"])
        .stdout(Stdio::piped())
        .spawn()
        .expect("kcat starts");
    let url = format!(
        "{}/?database={}&async_insert=0&query=INSERT+INTO+{}+FORMAT+JSONEachRow",
        sandbox.url, sandbox.database, target.table
    );
    let curl = Command::new("curl")
        .args(["-sS", "--fail-with-body", "--noproxy", "*", "-H", "Expect:"])
        .args(["-X", "POST", "-T", "-", &url])
        .stdin(kcat.stdout.take().expect("a pipe"))
        .status();
    let kcat = kcat.wait().expect("kcat can be waited for");
    assert!(
        curl.expect("curl starts").success() && kcat.success(),
        "the pipe failed"
    );
    trial.finish(Figures {
        speed: Some(trial.records() as f64 / start.elapsed().as_secs_f64()),
        client_cpu: per_record(own_cpu_time() - own, trial.records()),
        clickhouse_cpu: per_record(trial.clickhouse_cpu() - clickhouse, trial.records()),
        ..Figures::default()
    })
}
