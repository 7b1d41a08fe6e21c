mod listing;
mod mock;
mod parquet;
mod remote;
mod text;

use std::fs;
use std::sync::LazyLock;

use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{File, FileError, FileFault, FileKind, FileSpan, Lines, ReadLimits, Stores};

const ROOMY: ReadLimits = ReadLimits {
    chunk_bytes: 1 << 16,
    line_bytes: 1 << 20,
    memory: 1 << 20,
};

/// A line's number in its file, its text, and whether it is cut.
type Numbered = (u64, Vec<u8>, bool);

/// Stores that see these variables and no others.
fn stores(variables: &[(&str, &str)]) -> Stores {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    let owned = |(name, value): &(&str, &str)| (name.to_string(), value.to_string());
    Stores::with_variables(
        RUNTIME.handle().clone(),
        variables.iter().map(owned).collect(),
    )
}

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Config::default()
    }
}

fn list(stores: &Stores, pattern: &str) -> Result<Vec<File>, FileError> {
    stores.list(&pattern.parse().unwrap(), 100)
}

fn written(home: &TempDir, name: &str, content: &[u8]) -> File {
    let path = home.path().join(name);
    fs::write(&path, content).unwrap();
    list(&stores(&[]), path.to_str().unwrap())
        .unwrap()
        .remove(0)
}

fn read_span(
    stores: &Stores,
    (file, kind, span): (&File, FileKind, FileSpan),
    skip: u64,
    limits: ReadLimits,
) -> Result<Vec<Numbered>, FileError> {
    let before = stores.lines_before(file, kind, span)?;
    let mut reader = stores.open(file, kind, span, skip, limits)?;
    let (mut lines, mut bytes_read) = (Vec::new(), 0);
    while let Some(chunk) = reader.next_chunk()? {
        assert!((1..=limits.chunk_lines()).contains(&chunk.lines.len()));
        assert!((bytes_read..=span.bytes).contains(&chunk.bytes_read));
        bytes_read = chunk.bytes_read;
        for line in chunk.lines {
            let text = chunk.text[line.range].to_vec();
            lines.push((before + line.index + 1, text, line.is_cut));
        }
    }
    Ok(lines)
}

/// The last line that a damaged span gives, which no limit or start changes, and the error.
fn stop_of(stores: &Stores, file: &File) -> (u64, FileError) {
    let (kind, spans) = stores.split(file, u64::MAX).unwrap();
    let stop = |skip, chunk_bytes, memory| {
        let limits = ReadLimits {
            chunk_bytes,
            memory,
            ..ROOMY
        };
        let (mut reader, mut count) = (stores.open(file, kind, spans[0], skip, limits).unwrap(), 0);
        loop {
            match reader.next_chunk() {
                Ok(chunk) => count = chunk.unwrap().lines.last().unwrap().index + 1,
                Err(error) => return (count, error),
            }
        }
    };
    let first = stop(0, 1 << 20, 1 << 26);
    assert_eq!(stop(7, 1000, 1), first);
    assert_eq!(stop(first.0 - 1, 70_000, 1 << 20), first);
    first
}

fn read(
    stores: &Stores,
    file: &File,
    split_bytes: u64,
    limits: ReadLimits,
) -> Result<Vec<Numbered>, FileError> {
    let (kind, spans) = stores.split(file, split_bytes)?;
    assert_eq!(spans.iter().map(|span| span.bytes).sum::<u64>(), file.size);
    let mut lines = Vec::new();
    for span in spans {
        lines.extend(read_span(stores, (file, kind, span), 0, limits)?);
    }
    Ok(lines)
}

/// What a text's lines are, worked out with all of it at hand.
fn lines_of(text: &[u8], line_bytes: usize) -> Vec<Numbered> {
    let numbered = (1..).zip(text.split(|byte| *byte == b'\n'));
    let lines = numbered.filter_map(|(number, line)| {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let kept = line[..line.len().min(line_bytes)].to_vec();
        (!line.trim_ascii().is_empty()).then_some((number, kept, line.len() > line_bytes))
    });
    lines.collect()
}

/// JSON Lines that compress poorly.
fn records(count: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let record = |id| format!("{{\"id\":{id},\"noise\":\"{:x}\"}}\n", random.u128(..));
    (0..count).map(record).collect::<String>().into_bytes()
}

#[track_caller]
fn assert_says(error: &impl ToString, words: &str) {
    let message = error.to_string();
    assert!(message.contains(words), "{words:?} is not in: {message}");
}

/// A changed file has `x` in it, which [`records`] have not.
fn assert_stops_as_changed(stores: &Stores, file: &File, mut reader: Lines) {
    let error = loop {
        match reader.next_chunk() {
            Ok(chunk) => assert!(!chunk.unwrap().text.contains(&b'x')),
            Err(error) => break error,
        }
    };
    assert!(error.fault == FileFault::Changed, "{error}");
    assert_says(&error, &file.url);
    assert_eq!(reader.next_chunk().unwrap_err(), error);
    assert!(matches!(
        stores.check(file),
        Err(FileError {
            fault: FileFault::Changed,
            ..
        })
    ));
}
