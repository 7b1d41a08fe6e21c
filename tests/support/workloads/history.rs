//! History files and a topic that overlap by a third, for the table of `sql/events.sql`.

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::{TempDir, tempdir};

use crate::support::{Launch, Sandbox, Topic, workloads::events};

pub const PARTITIONS: i32 = 3;
/// The files have the ids before 4,000, and the topic those from 2,000 on.
pub const FILED: Range<u64> = 0..4000;
pub const PRODUCED: Range<u64> = 2000..6000;
/// 2026-01-01T00:00:00Z.
const FIRST_TIME_MS: u64 = 1_767_225_600_000;
/// The time of ids 2,900 to 3,099, and of some on either side.
pub const BOUNDARY: &str = "2026-01-01T00:50:00Z";

/// A second for each id, but for two plateaus. One of them is the files' last time, which the topic
/// has more of. Every seventh id is half a minute late, and every eleventh as early.
pub fn time_of(id: u64) -> u64 {
    let seconds = match id {
        2900..3100 => 3000,
        3900..4100 => 4030,
        _ if id.is_multiple_of(7) => id.saturating_sub(30),
        _ if id.is_multiple_of(11) => id + 30,
        _ => id,
    };
    FIRST_TIME_MS + 1000 * seconds
}

/// An event with its time in the field `at`.
pub fn record(id: u64) -> String {
    let event = events::record(id);
    format!(r#"{},"at":{}}}"#, event.trim_end_matches('}'), time_of(id))
}

pub fn lines(ids: Range<u64>) -> String {
    ids.map(|id| record(id) + "\n").collect()
}

pub fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_ref()).expect("room in memory");
    encoder.finish().expect("room in memory")
}

/// The names and contents of files of each kind, with the oddities that text may have.
pub fn files(sandbox: &Sandbox) -> Vec<(&'static str, Vec<u8>)> {
    let untidy = lines(0..1500).replace("0}\n", "0}\r\n\n");
    let structure = "id UInt64, day Date, account UInt64, amount UInt32, at UInt64";
    let parquet = format!(
        "SELECT * REPLACE fromUnixTimestamp64Milli(toInt64(at), 'UTC') AS at \
         FROM format(JSONEachRow, '{structure}', '{}') \
         SETTINGS output_format_parquet_row_group_size = 200, max_block_size = 200 FORMAT Parquet",
        lines(3200..FILED.end)
    );
    let zstd = zstd::encode_all(lines(2500..3200).as_bytes(), 1).expect("room in memory");
    vec![
        (
            "part-1.jsonl",
            format!("\u{feff}{}", untidy.trim_end()).into(),
        ),
        ("part-2.jsonl.gz", gzip(lines(1500..2500))),
        ("part-3.jsonl", Vec::new()),
        ("part-9.jsonl.zst", zstd),
        ("part-10.parquet", sandbox.bytes(&parquet)),
    ]
}

pub fn write_files(folder: &Path, files: &[(&str, Vec<u8>)]) {
    for (name, content) in files {
        std::fs::write(folder.join(name), content).expect("a writable folder");
    }
}

/// A temporary folder that holds these files, and its path.
pub fn folder_of(files: &[(&str, Vec<u8>)]) -> (TempDir, String) {
    let folder = tempdir().expect("a temporary folder");
    write_files(folder.path(), files);
    let path = folder.path().canonicalize().expect("the folder exists");
    (folder, path.display().to_string())
}

pub fn produce(topic: &Topic, ids: Range<u64>) {
    let producer = topic.producer();
    for id in ids {
        let value = record(id);
        let record = producer.record((id % PARTITIONS as u64) as i32);
        producer.send_record(
            record
                .payload(value.as_bytes())
                .timestamp(time_of(id) as i64),
        );
    }
    producer.flush();
}

/// The topic, filled, and a weir that first loads `history` and cuts by the time field.
pub fn overlapping(sandbox: &Sandbox, history: &str) -> (Topic, Launch) {
    let topic = sandbox.topic_with("events", PARTITIONS, &[("retention.ms", "-1")]);
    produce(&topic, PRODUCED);
    let launch = (sandbox.weir(&topic, "events").set("WEIR_HISTORY", history))
        .set("WEIR_HISTORY_TIME_FIELD", "at")
        .set("WEIR_HISTORY_SPLIT_BYTES", "20KiB");
    (topic, launch)
}

/// Loads `history`, which has [`files`], with this `WEIR_SWITCH_AT`, and expects each event once.
#[track_caller]
pub fn assert_each_arrives_once(history: &str, switch_at: &str, settings: &[(&str, &str)]) {
    let sandbox = Sandbox::with(&["events"]);
    let (topic, launch) = overlapping(&sandbox, history);
    let launch = (settings.iter()).fold(launch, |launch, (name, value)| launch.set(name, value));
    launch.set("WEIR_SWITCH_AT", switch_at).drain();
    sandbox.assert_events(FILED.start..PRODUCED.end);
    assert_eq!(topic.committed(), topic.ends());
    assert_eq!(topic.metadata(), [""; PARTITIONS as usize]);
}
