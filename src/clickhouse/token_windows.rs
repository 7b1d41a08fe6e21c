//! Giving a table the token windows by which ClickHouse recognizes a resent insert.

use super::{Client, Inspection, TargetError};
use crate::error::{Diagnosis, Hint};

/// Alters each table in the inspection that lacks a window, and then inspects it again.
pub async fn ensure_token_windows(
    client: &Client,
    inspection: Inspection,
    may_alter: bool,
) -> Result<Inspection, TargetError> {
    if !may_alter {
        return require_windows(inspection, "WEIR_ALTER_TABLES is false");
    }
    if inspection.windowless.is_empty() {
        return Ok(inspection);
    }
    for (_, statement) in &inspection.windowless {
        match client.execute(statement).await {
            Ok(()) => tracing::info!("set a deduplication window: {statement}"),
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                return require_windows(inspection, &format!("weir cannot set one ({error})"));
            }
        }
    }
    let inspection = client.catalog().inspect(&inspection.table.name).await?;
    require_windows(inspection, "the one that weir set is gone")
}

/// `why` says why weir does not set the window itself.
fn require_windows(inspection: Inspection, why: &str) -> Result<Inspection, TargetError> {
    let Some((table, _)) = inspection.windowless.first() else {
        return Ok(inspection);
    };
    let mut cause = format!(
        "{table} has no deduplication window, so a resent batch would be stored twice, and {why}"
    );
    if (inspection.state.stores.iter()).any(|store| store.shard.is_some()) {
        cause += ". With no Keeper, leave out ON CLUSTER and do it on each shard";
    }
    let statements: Vec<_> = inspection
        .windowless
        .iter()
        .map(|(_, alter)| &**alter)
        .collect();
    let hint = Hint::Run(statements.join("; "));
    Err(TargetError::NoWindow(Diagnosis::new(cause, hint)))
}
