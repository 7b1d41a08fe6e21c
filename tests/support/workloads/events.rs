//! The records for `sql/events.sql`, and the audit of what became of them.

use std::fmt;

use crate::support::clients::clickhouse::ClickHouse;

const IDS_PER_ACCOUNT: u64 = 10;

fn amount(id: u64) -> u64 {
    id % 1000 + 1
}

/// The event with this id. Neighbouring ids fall on three days, so an insert writes three parts.
pub fn record(id: u64) -> String {
    format!(
        r#"{{"id":{id},"day":"2026-01-0{}","account":{},"amount":{}}}"#,
        id % 7 % 3 + 1,
        id / IDS_PER_ACCOUNT,
        amount(id)
    )
}

pub fn id_of(record: &[u8]) -> u64 {
    let text = std::str::from_utf8(record).expect("an event is UTF-8");
    let id = text.split([':', ',']).nth(1).expect("an event has an id");
    id.parse().expect("an id is a number")
}

/// How a table differs from what was committed to Kafka.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Tally {
    pub lost: u64,
    pub doubled: u64,
    /// In the table, rows that were never committed. In the view, sums that are wrong although
    /// their count is right.
    pub wrong: u64,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Audit {
    pub table: Tally,
    pub view: Tally,
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lost, doubled, wrong) = (self.lost, self.doubled, self.wrong);
        write!(out, "{lost} lost, {doubled} doubled, {wrong} wrong")
    }
}

pub(super) fn numbers(clickhouse: &ClickHouse, query: &str) -> Vec<u64> {
    let bytes = clickhouse.bytes(&format!("{query} FORMAT RowBinary"));
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u64::from_le_bytes).collect()
}

fn slot<T: Default + Clone>(list: &mut Vec<T>, index: u64) -> &mut T {
    let index = index as usize;
    list.resize(list.len().max(index + 1), T::default());
    &mut list[index]
}

/// Compares every id in `table` with the committed ones. An id may be committed more than once.
pub fn audit_table(clickhouse: &ClickHouse, table: &str, committed: &[u64]) -> Tally {
    let mut counts = Vec::<(u32, u32)>::new();
    for &id in committed {
        slot(&mut counts, id).0 += 1;
    }
    for id in numbers(clickhouse, &format!("SELECT id FROM {table}")) {
        slot(&mut counts, id).1 += 1;
    }
    let mut tally = Tally::default();
    for (expected, found) in counts {
        tally.lost += u64::from(expected.saturating_sub(found));
        match expected {
            0 => tally.wrong += u64::from(found),
            _ => tally.doubled += u64::from(found.saturating_sub(expected)),
        }
    }
    tally
}

fn audit_view(clickhouse: &ClickHouse, committed: &[u64]) -> Tally {
    #[derive(Default, Clone)]
    struct Totals {
        events: u64,
        amount: u64,
    }
    let mut accounts = Vec::<(Totals, Totals)>::new();
    for &id in committed {
        let (expected, _) = slot(&mut accounts, id / IDS_PER_ACCOUNT);
        expected.events += 1;
        expected.amount += amount(id);
    }
    let query = "SELECT account, events, amount FROM account_totals";
    for &[account, events, amount] in numbers(clickhouse, query).as_chunks().0 {
        let (_, found) = slot(&mut accounts, account);
        found.events += events;
        found.amount += amount;
    }
    let mut tally = Tally::default();
    for (expected, found) in accounts {
        tally.lost += expected.events.saturating_sub(found.events);
        tally.doubled += found.events.saturating_sub(expected.events);
        tally.wrong +=
            u64::from(expected.events == found.events && expected.amount != found.amount);
    }
    tally
}

/// Audits the table and the view's target of `sql/events.sql`.
pub fn audit(clickhouse: &ClickHouse, committed: &[u64]) -> Audit {
    Audit {
        table: audit_table(clickhouse, "events", committed),
        view: audit_view(clickhouse, committed),
    }
}
