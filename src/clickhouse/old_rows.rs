//! The table of sql/old_rows.sql, which keeps what a lookup found until its batch is settled.

use serde::Deserialize;

use super::{ClickHouseError, Client, OwnTable, TargetError};
use crate::columns::{push_string, push_varint};
use crate::delivery::{BatchId, Digest};
use crate::encode::StoredRows;
use crate::sql::TableName;

pub const OLD_ROWS: OwnTable = OwnTable {
    ddl: include_str!("../../sql/old_rows.sql"),
    name_in_ddl: "weir_old_rows",
    purpose: "the old rows of batches in flight",
    hint: "Create it as in sql/old_rows.sql",
};
const FORMAT: u8 = 1;

/// Names one batch's old rows for one table by their content, so a late writer changes nothing.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    pub batch: BatchId,
    pub digest: Digest,
}

pub struct OldRowsTable<'a> {
    pub client: &'a Client,
    pub name: TableName,
}

impl OldRowsTable<'_> {
    /// Stores `found`, and empties the entries of batches that are settled.
    pub async fn keep(
        &self,
        receipt: Receipt,
        found: &StoredRows,
        spent: &[Receipt],
    ) -> Result<(), TargetError> {
        let (batch, mut rows) = (receipt.batch, Vec::new());
        push_row(&mut rows, receipt, found, false);
        for receipt in spent {
            push_row(&mut rows, *receipt, &StoredRows::default(), true);
        }
        let statement = format!(
            "INSERT INTO {} (batch, digest, format, columns, rows, is_spent) FORMAT RowBinary",
            self.name.quoted()
        );
        let purpose = format!("old-rows/{batch}");
        OLD_ROWS
            .write(self.client, &self.name, &statement, rows.into(), &purpose)
            .await
    }

    /// `None` if they are gone, or are not what the receipt names.
    pub async fn load(
        &self,
        Receipt { batch, digest }: Receipt,
    ) -> Result<Option<StoredRows>, ClickHouseError> {
        #[derive(Deserialize)]
        struct Heading {
            names: Vec<String>,
            types: Vec<String>,
        }
        let entry = format!(
            "FROM {} WHERE batch = '{batch}' AND digest = '{digest}' AND format = {FORMAT} \
             AND NOT is_spent LIMIT 1",
            self.name.quoted()
        );
        let heading = format!("SELECT columns.name AS names, columns.type AS types {entry}");
        let heading = match self.client.query::<Heading>(&heading).await {
            Err(error) if error.is_unknown_table() => None,
            found => found?.pop(),
        };
        let Some(Heading { names, types }) = heading else {
            return Ok(None);
        };
        let rows = format!("SELECT rows {entry}");
        let found = StoredRows {
            columns: names.into_iter().zip(types).collect(),
            rows: (self
                .client
                .query_bytes(&rows, "RawBLOB", usize::MAX)
                .await?)
                .unwrap_or_default(),
        };
        Ok((found.digest() == digest.0).then_some(found))
    }
}

fn push_row(
    out: &mut Vec<u8>,
    Receipt { batch, digest }: Receipt,
    found: &StoredRows,
    is_spent: bool,
) {
    for id in [batch, digest] {
        push_string(out, id.to_string().as_bytes());
    }
    out.push(FORMAT);
    push_varint(out, found.columns.len());
    for text in found.columns.iter().flat_map(|(name, kind)| [name, kind]) {
        push_string(out, text.as_bytes());
    }
    push_string(out, &found.rows);
    out.push(is_spent.into());
}
