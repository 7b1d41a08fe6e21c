//! The files of a killed ClickHouse, where it died between logging a token and committing the part.
//!
//! It then drops that block of a resend and reports success; see "Not covered" in docs/start/delivery.md.

use std::fs;
use std::path::{Path, PathBuf};

/// A table's folder, and the last part that its token log names.
struct LastToken {
    table: PathBuf,
    log: PathBuf,
    part: String,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    entries.map(|entry| entry.expect("an entry").path())
}

fn name_of(path: &Path) -> &str {
    (path.file_name().and_then(|name| name.to_str())).expect("a plain name")
}

/// The table partition, and the first and last block.
fn blocks_of(part: &str) -> Option<(&str, u64, u64)> {
    let mut pieces = part.split('_');
    let (partition, first, last) = (pieces.next()?, pieces.next()?, pieces.next()?);
    Some((partition, first.parse().ok()?, last.parse().ok()?))
}

fn last_token(table: PathBuf) -> Option<LastToken> {
    let logs = entries(&table.join("deduplication_logs"));
    let logs = logs.filter(|log| log.metadata().is_ok_and(|it| it.len() > 0));
    let log = logs.max_by_key(|log| (name_of(log).len(), log.clone()))?;
    let text = fs::read_to_string(&log).expect("the log is text");
    let (part, _token) = text.lines().last()?.strip_prefix("1\t")?.split_once('\t')?;
    let part = part.to_owned();
    Some(LastToken { table, log, part })
}

/// Leaves the table as if the server had died just before it committed its last part.
pub fn lose_last_part(table: PathBuf) {
    let LastToken { table, part, .. } = last_token(table).expect("the table has logged a token");
    fs::remove_dir_all(table.join(part)).expect("the part is not merged");
}

/// Takes each such token out of its log, and counts them.
pub fn forget_tokens_without_parts(data: &Path) -> u64 {
    let tables = entries(&data.join("store")).flat_map(|group| entries(&group));
    let mut count = 0;
    for LastToken { table, log, part } in tables.filter_map(last_token) {
        let (partition, block, _) = blocks_of(&part).expect("a part's name");
        let has_block = |path: PathBuf| {
            blocks_of(name_of(&path))
                .is_some_and(|it| it.0 == partition && (it.1..=it.2).contains(&block))
        };
        let is_unfinished = |path: PathBuf| name_of(&path).starts_with("tmp_insert_");
        if entries(&table).any(is_unfinished) && !entries(&table).any(has_block) {
            let text = fs::read_to_string(&log).expect("the log is text");
            let entry = format!("1\t{part}\t");
            let lines = text.split_inclusive('\n');
            let others: String = lines.filter(|line| !line.starts_with(&entry)).collect();
            fs::write(log, others).expect("the log is written");
            count += 1;
        }
    }
    count
}
