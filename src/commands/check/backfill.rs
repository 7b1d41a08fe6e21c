//! Checks the files that a new group would backfill.

use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use tokio::runtime::Handle;

use super::Report;
use crate::backfill::{Content, ListedFile, Lister, PlanError, SwitchBasis};
use crate::commands::GroupOffsets;
use crate::commands::output::counted;
use crate::config::Config;

pub fn check(
    report: &mut Report,
    config: &Config,
    group_offsets: Option<&GroupOffsets>,
) -> Result<()> {
    let settings = &config.backfill;
    let Some(topic) = config.backfill_topic() else {
        return Ok(());
    };
    report.heading("History")?;
    if group_offsets.is_some_and(|it| !it.commits.is_empty()) {
        return report.ok("the group has offsets, so WEIR_HISTORY is not listed again");
    }
    let lister = Lister {
        reading: &config.backfill_reading(topic, &Handle::current()),
        is_cancelled: &AtomicBool::new(false),
    };
    let describe = || -> Result<Vec<ListedFile>, PlanError> {
        let lists = lister.list(settings.entries())?;
        lister.describe(settings, &lists, false)
    };
    // The stores block, which a thread of the runtime must not.
    let described = std::thread::scope(|scope| scope.spawn(describe).join());
    let files = match described.map_err(|_| anyhow!("listing the files has failed"))? {
        Ok(files) => files,
        Err(error) => return report.fail(error.to_string()),
    };
    for (entry, files) in
        (settings.entries().iter()).zip(files.chunk_by(|one, next| one.entry == next.entry))
    {
        let content = if files
            .iter()
            .any(|it| it.line_format.content == Content::Records)
        {
            "archived records"
        } else {
            "plain rows"
        };
        let offsets = if files.iter().any(|it| it.line_format.has_offsets) {
            "with"
        } else {
            "without"
        };
        report.ok(format!(
            "{} has {} of {content}, {offsets} offsets: {}",
            entry.pattern,
            counted(files.len(), "file"),
            ByteSize(files.iter().map(|it| it.file.size).sum())
        ))?;
    }
    let (field, count) = (
        settings.time_field.as_ref(),
        group_offsets.map(|it| it.partitions.len()),
    );
    match count.map(|count| SwitchBasis::of(&settings.switch_at, field, &files, count)) {
        Some(Err(error)) => report.fail(error.to_string()),
        _ => Ok(()),
    }
}
