//! Tests of lookups. Most need the ClickHouse server at `WEIR_CLICKHOUSE_URL`.

mod deltas;
mod old_rows;
