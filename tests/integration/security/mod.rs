//! TLS, logins and permissions.

mod clickhouse;
mod grants;
mod kafka;
