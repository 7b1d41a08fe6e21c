//! Checks the files that a new group would backfill.

use std::sync::atomic::AtomicBool;

use bytesize::ByteSize;
use tokio::runtime::Handle;

use super::CheckReport;
use crate::backfill::{Content, ListedFile, Lister, PlanError, SwitchBasis};
use crate::commands::GroupOffsets;
use crate::commands::output::counted;
use crate::config::Config;

pub fn check(report: &CheckReport, config: &Config, group_offsets: Option<&GroupOffsets>) {
    let settings = &config.backfill;
    let Some(topic) = config.backfill_topic() else {
        return;
    };
    report.print("History");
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
    let files = match described {
        Ok(Ok(files)) => files,
        Ok(Err(error)) => return report.fail(error.to_string()),
        Err(_) => return report.fail("listing the files has failed"),
    };
    let by_entry = files.chunk_by(|one, next| one.entry == next.entry);
    for (entry, files) in settings.entries().iter().zip(by_entry) {
        let formats = || files.iter().map(|file| &file.line_format);
        let content = if formats().any(|format| format.content == Content::Records) {
            "archived records"
        } else {
            "plain rows"
        };
        let has_offsets = formats().any(|format| format.has_offsets);
        let offsets = if has_offsets { "with" } else { "without" };
        report.ok(format!(
            "{} has {} of {content}, {offsets} offsets: {}",
            entry.pattern,
            counted(files.len(), "file"),
            ByteSize(files.iter().map(|it| it.file.size).sum())
        ));
    }
    let field = settings.time_field.as_ref();
    if let Some(count) = group_offsets.map(|it| it.partitions.len())
        && let Err(error) = SwitchBasis::of(&settings.switch_at, field, &files, count)
    {
        report.fail(error.to_string());
    }
}
