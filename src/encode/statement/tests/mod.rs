//! Tests of blocks and statements. Most need the ClickHouse server at `WEIR_CLICKHOUSE_URL`.

mod blocks;
mod statements;
