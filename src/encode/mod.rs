//! Row changes to ClickHouse's Native columns. No IO and no clock.
