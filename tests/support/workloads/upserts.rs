//! Numbered upserts for the tables of `sql/domains.sql`, and the audit of what became of them.
//!
//! A change's number decides its key, table and row, so the committed numbers give the source.

use std::collections::BTreeMap;

use rdkafka::Message;
use rdkafka::message::{Header, Headers, OwnedHeaders};

use crate::support::clients::clickhouse::ClickHouse;
use crate::support::workloads::events::{Audit, Tally, numbers};
use crate::support::{Launch, Producer, Topic};

const TABLES: [&str; 2] = ["domains", "signed_domains"];
const USERS: u64 = 50;

/// A source with this many keys.
#[derive(Clone, Copy)]
pub struct Upserts(pub u64);

fn scatter(number: u64, salt: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&number.to_le_bytes(), salt)
}

/// `None` for a delete. The row's visits are the change's number.
fn user_of(change: u64) -> Option<u64> {
    (!scatter(change, 1).is_multiple_of(10)).then(|| scatter(change, 2) % USERS)
}

fn table_of(id: u64) -> usize {
    (scatter(id, 3) % 2) as usize
}

impl Upserts {
    /// One topic for both tables, from which changes that come again are dropped.
    pub fn settings(launch: &Launch) -> Launch {
        (launch.set("WEIR_FORMAT", "upsert"))
            .set("WEIR_TABLE", "{header:table}")
            .set("WEIR_DEDUP_BY", "header:change")
    }

    fn id_of(self, change: u64) -> u64 {
        scatter(change, 0) % self.0
    }

    pub fn send(self, topic: &Topic, producer: &Producer, changes: impl IntoIterator<Item = u64>) {
        for change in changes {
            let (id, number) = (self.id_of(change), change.to_string());
            let key = format!(r#"{{"id":{id}}}"#);
            let row =
                user_of(change).map(|user| format!(r#"{{"user_id":{user},"visits":{change}}}"#));
            let header = |key, value| Header {
                key,
                value: Some(value),
            };
            let headers = (OwnedHeaders::new().insert(header("change", number.as_str())))
                .insert(header("table", TABLES[table_of(id)]));
            let mut record = producer.record((id % topic.partitions as u64) as i32);
            record.payload = row.as_deref().map(str::as_bytes);
            producer.send_record(record.key(key.as_bytes()).headers(headers));
        }
    }

    /// The changes that a `read_committed` consumer finds, each once.
    pub fn committed(topic: &Topic) -> Vec<u64> {
        let mut changes = topic.read(|record| {
            let number = record.headers().and_then(|headers| headers.get(0).value);
            let number = str::from_utf8(number.expect("a header")).expect("digits");
            number.parse().expect("a number")
        });
        changes.sort();
        changes.dedup();
        changes
    }

    /// A source row that is missing counts as lost, and a stale or second row as doubled.
    pub fn audit(self, clickhouse: &ClickHouse, changes: &[u64]) -> Audit {
        let latest: BTreeMap<_, _> = changes.iter().map(|it| (self.id_of(*it), *it)).collect();
        let (mut rows, mut totals) = (BTreeMap::new(), BTreeMap::new());
        for (id, change) in latest {
            let Some(user) = user_of(change) else {
                continue;
            };
            rows.insert([table_of(id) as u64, id, user, change], 1_i64);
            if table_of(id) == 1 {
                let [count, visits] = totals.entry(user).or_insert([0_i64; 2]);
                (*count, *visits) = (*count + 1, *visits + change as i64);
            }
        }
        let stored = "SELECT toUInt64(0), id, user_id, visits, toInt64(1) FROM domains FINAL \
            UNION ALL SELECT toUInt64(1), id, user_id, visits, sum(_sign) AS alive \
            FROM signed_domains GROUP BY id, user_id, visits HAVING alive != 0";
        for [row @ .., count] in numbers(clickhouse, stored).as_chunks::<5>().0 {
            *rows.entry(*row).or_default() -= *count as i64;
        }
        let stored = "SELECT user_id, domains, visits FROM user_totals";
        for [user, count, visits] in numbers(clickhouse, stored).as_chunks().0 {
            let total = totals.entry(*user).or_default();
            *total = [total[0] - *count as i64, total[1] - *visits as i64];
        }
        Audit {
            table: tally(rows.into_values().map(|missing| [missing, 0])),
            view: tally(totals.into_values()),
        }
    }
}

/// From how many rows are missing, and how much of their sum.
fn tally(differences: impl Iterator<Item = [i64; 2]>) -> Tally {
    let mut tally = Tally::default();
    for [rows, sum] in differences {
        tally.lost += rows.max(0) as u64;
        tally.doubled += (-rows).max(0) as u64;
        tally.wrong += u64::from(rows == 0 && sum != 0);
    }
    tally
}
