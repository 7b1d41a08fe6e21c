//! A seeded random history of changes to one table.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::table::Table;

/// Few enough that deleted keys come back and that each row changes often.
pub const KEYS: RangeInclusive<u32> = 1..=200;
pub const SNAPSHOT_ROWS: usize = 100;
const TRANSACTIONS_PER_STEP: usize = 30;

/// Column names with literals; `None` is NULL.
pub type Values = Vec<(&'static str, Option<String>)>;

pub enum Change {
    Insert(u32, Values),
    Update(u32, Values),
    /// Gives the row a new key, and sets other columns in the same statement.
    Move {
        from: u32,
        to: u32,
        set: Values,
    },
    Delete(u32),
}

pub struct Transaction {
    pub changes: Vec<Change>,
    pub commits: bool,
}

pub struct History<'a> {
    table: &'a Table,
    rng: Rng,
    live: BTreeSet<u32>,
}

impl<'a> History<'a> {
    pub fn new(table: &'a Table) -> Self {
        let seed = seed();
        // Each test and each table gets a history of its own from the one seed.
        let owner = format!("{:?} {}", std::thread::current().name(), table.name);
        Self {
            table,
            rng: Rng::with_seed(xxhash_rust::xxh3::xxh3_64_with_seed(owner.as_bytes(), seed)),
            live: BTreeSet::new(),
        }
    }

    /// The rows that are there before the connector starts.
    pub fn snapshot(&mut self) -> Vec<Transaction> {
        let changes = (0..SNAPSHOT_ROWS).map(|_| self.insert()).collect();
        vec![Transaction {
            changes,
            commits: true,
        }]
    }

    pub fn step(&mut self) -> Vec<Transaction> {
        let transactions = (0..TRANSACTIONS_PER_STEP).map(|_| self.transaction());
        transactions.collect()
    }

    fn transaction(&mut self) -> Transaction {
        let before = self.live.clone();
        let changes = (0..self.rng.u8(1..=10)).map(|_| self.change()).collect();
        let commits = self.rng.u8(..10) > 0;
        if !commits {
            self.live = before;
        }
        Transaction { changes, commits }
    }

    fn change(&mut self) -> Change {
        match self.rng.u8(..10) {
            // Inserts and deletes keep the table near its first size.
            0..4 if self.rng.usize(..2 * SNAPSHOT_ROWS - 1) >= self.live.len() => self.insert(),
            0..4 => Change::Delete(self.take_live_key()),
            4..6 => {
                let from = self.take_live_key();
                let to = self.claim_free_key();
                let set = self.some_values();
                Change::Move { from, to, set }
            }
            _ => Change::Update(self.live_key(), self.some_values()),
        }
    }

    fn insert(&mut self) -> Change {
        Change::Insert(self.claim_free_key(), self.values())
    }

    fn live_key(&mut self) -> u32 {
        let index = self.rng.usize(..self.live.len());
        *self.live.iter().nth(index).expect("the index is in range")
    }

    fn take_live_key(&mut self) -> u32 {
        let key = self.live_key();
        self.live.remove(&key);
        key
    }

    fn claim_free_key(&mut self) -> u32 {
        std::iter::repeat_with(|| self.rng.u32(KEYS))
            .find(|&key| self.live.insert(key))
            .expect("the search has no end")
    }

    fn values(&mut self) -> Values {
        let values = self.table.columns[1..].iter().map(|column| {
            let is_null = column.is_nullable() && self.rng.u8(..8) == 0;
            let literal = (!is_null).then(|| (column.draw)(&mut self.rng));
            (column.name, literal)
        });
        values.collect()
    }

    fn some_values(&mut self) -> Values {
        let mut values = self.values();
        self.rng.shuffle(&mut values);
        values.truncate(self.rng.usize(1..=values.len()));
        values
    }

    /// The script for PostgreSQL or MySQL.
    pub fn sql(&mut self, part: fn(&mut Self) -> Vec<Transaction>) -> String {
        let mut script = String::new();
        for transaction in part(self) {
            script += "BEGIN;\n";
            for change in &transaction.changes {
                script += &statement(self.table.name, change);
            }
            script += if transaction.commits {
                "COMMIT;\n"
            } else {
                "ROLLBACK;\n"
            };
        }
        script
    }
}

fn statement(table: &str, change: &Change) -> String {
    fn literal(value: &Option<String>) -> &str {
        value.as_deref().unwrap_or("NULL")
    }
    let assignments = |values: &Values| {
        let pairs = values.iter();
        let pairs = pairs.map(|(name, value)| format!("{name} = {}", literal(value)));
        pairs.collect::<Vec<_>>().join(", ")
    };
    match change {
        Change::Insert(key, values) => {
            let literals: Vec<_> = values.iter().map(|(_, value)| literal(value)).collect();
            let literals = literals.join(", ");
            format!("INSERT INTO {table} VALUES ({key}, {literals});\n")
        }
        Change::Update(key, set) => {
            let set = assignments(set);
            format!("UPDATE {table} SET {set} WHERE id = {key};\n")
        }
        Change::Move { from, to, set } => {
            let set = assignments(set);
            format!("UPDATE {table} SET id = {to}, {set} WHERE id = {from};\n")
        }
        Change::Delete(key) => format!("DELETE FROM {table} WHERE id = {key};\n"),
    }
}

pub fn seed() -> u64 {
    std::env::var("CDC_SEED").map_or(1, |it| it.parse().expect("a whole number"))
}
