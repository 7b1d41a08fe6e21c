//! What the contenders are fed. To add a workload, add a table to `sql/` and an entry here.

use fastrand::Rng;

pub struct Workload {
    pub name: &'static str,
    /// The target table, and the file in `sql/` that creates it.
    pub table: &'static str,
    pub record: fn(id: u64, rng: &mut Rng) -> Record,
    /// The SQL that gives [`Record::row`] back from a stored row.
    pub row: &'static str,
}

pub struct Record {
    pub json: String,
    /// Every value that the table should hold for this record, as one text.
    pub row: String,
}

pub const ALL: [Workload; 1] = [Workload {
    name: "flat",
    table: "page_views",
    record: page_view,
    row: "concatWithSeparator('|', id, viewed_at, user_id, session, country, device, url, \
          duration_ms, score, signed_in)",
}];

fn page_view(id: u64, rng: &mut Rng) -> Record {
    const COUNTRIES: [&str; 8] = ["US", "DE", "IN", "BR", "JP", "FR", "NG", "AU"];
    const DEVICES: [&str; 4] = ["phone", "desktop", "tablet", "tv"];
    let viewed_at = format!(
        "2026-01-15 {:02}:{:02}:{:02}.{:03}",
        id / 3_600_000 % 24,
        id / 60_000 % 60,
        id / 1000 % 60,
        id % 1000
    );
    let user_id = rng.u32(..5_000_000);
    let session = format!("{:016x}", rng.u64(..));
    let country = COUNTRIES[rng.usize(..COUNTRIES.len())];
    let device = DEVICES[rng.usize(..DEVICES.len())];
    let url = format!(
        "https://shop.example/catalog/{}/items/{}?ref=home",
        rng.u32(..200),
        rng.u32(..100_000)
    );
    let duration_ms = rng.u32(..120_000);
    // Sixteenths are exact in binary, so every parser agrees on them.
    let score = f64::from(rng.u32(..16_000)) / 16.0;
    let signed_in = rng.bool();
    Record {
        json: format!(
            "{{\"id\":{id},\"viewed_at\":\"{viewed_at}\",\"user_id\":{user_id},\
             \"session\":\"{session}\",\"country\":\"{country}\",\"device\":\"{device}\",\
             \"url\":\"{url}\",\"duration_ms\":{duration_ms},\"score\":{score},\
             \"signed_in\":{signed_in}}}"
        ),
        row: format!(
            "{id}|{viewed_at}|{user_id}|{session}|{country}|{device}|{url}|{duration_ms}|{score}|\
             {signed_in}"
        ),
    }
}
