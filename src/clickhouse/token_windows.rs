//! Giving a table the token windows by which ClickHouse recognizes a resent insert.

use super::{Client, Inspection, TargetError};
use crate::error::{Diagnosis, Hint};

/// Alters each table in the inspection that lacks a window, and then inspects it again.
pub async fn ensure_token_windows(
    client: &Client,
    inspection: Inspection,
    may_alter: bool,
) -> Result<Inspection, TargetError> {
    if inspection.windowless.is_empty() {
        return Ok(inspection);
    }
    if !may_alter {
        return Err(no_window(&inspection, "WEIR_ALTER_TABLES is false"));
    }
    for (_, statement) in &inspection.windowless {
        let refusal = |error| no_window(&inspection, &format!("weir cannot set one ({error})"));
        (client.execute(statement).await).map_err(|error| error.blame_table(refusal))?;
        tracing::info!("set a deduplication window: {statement}");
    }
    let inspection = client.catalog().inspect(&inspection.table.name).await?;
    if !inspection.windowless.is_empty() {
        return Err(no_window(&inspection, "the one that weir set is gone"));
    }
    Ok(inspection)
}

/// The inspection must have a table that lacks a window. `why` says why weir does not set it.
fn no_window(inspection: &Inspection, why: &str) -> TargetError {
    let (tables, statements): (Vec<_>, Vec<_>) = inspection.windowless.iter().cloned().unzip();
    let mut cause = format!(
        "{} has no deduplication window, so a resent batch would be stored twice, and {why}",
        tables[0]
    );
    if (inspection.state.stores.iter()).any(|store| store.shard.is_some()) {
        cause += ". With no Keeper, leave out ON CLUSTER and do it on each shard";
    }
    TargetError::NoWindow(Diagnosis::new(cause, Hint::Run(statements.join("; "))))
}
