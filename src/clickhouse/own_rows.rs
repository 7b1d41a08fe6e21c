//! Writing to weir's own tables, outside any batch.

use std::time::Instant;

use bytes::Bytes;
use tokio::sync::watch;

use super::{Client, OwnTable, TargetError};
use crate::delivery::Digest;
use crate::sql::TableName;

impl Client {
    /// For rows that are harmless to write twice or late, so that any token and lease will do.
    /// It creates the table if need be.
    pub async fn write_own(
        &self,
        (table, own): (&TableName, &OwnTable),
        statement: &str,
        rows: Bytes,
        purpose: &str,
    ) -> Result<(), TargetError> {
        if self.has_several_urls() {
            self.prove_shared(table, own).await?;
        }
        let rows = [rows];
        let write = || async {
            let token = format!("weir/{purpose}/{}", Digest(fastrand::u64(..)));
            let (_holder, lease) = watch::channel(Instant::now() + self.connection.timeout * 10);
            let written = self.insert(statement, &rows, &token, lease).await;
            written.map_err(|failure| failure.error)
        };
        match write().await {
            Err(error) if error.is_unknown_table() => {
                self.create_own(table, own).await?;
                Ok(write().await?)
            }
            written => Ok(written?),
        }
    }

    /// Only a look shows whether a table may be written through the server in use.
    async fn prove_shared(&self, table: &TableName, own: &OwnTable) -> Result<(), TargetError> {
        match self.inspect(table).await {
            Err(TargetError::Missing(_)) => self.create_own(table, own).await?,
            found => return found.map(drop),
        }
        self.inspect(table).await.map(drop)
    }
}
