//! Several ClickHouse servers.

mod failover;
mod shards;
