//! Figures as Markdown on standard output, and progress on standard error.

use std::fmt::Display;
use std::time::Instant;

use super::figures::Figures;

pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut table = Self(Vec::new());
        table.add(header);
        table
    }

    pub fn add(&mut self, row: impl IntoIterator<Item = impl Into<String>>) {
        self.0.push(row.into_iter().map(Into::into).collect());
    }

    pub fn print(&self, title: &str) {
        let width = |column: usize| self.0.iter().map(|row| row[column].chars().count()).max();
        let widths = Vec::from_iter((0..self.0[0].len()).filter_map(width));
        let rule = Vec::from_iter(widths.iter().map(|&width| "-".repeat(width.max(1))));
        println!("\n### {title}\n");
        for row in [&self.0[0], &rule].into_iter().chain(&self.0[1..]) {
            let cells = row.iter().zip(&widths);
            let cells = Vec::from_iter(cells.map(|(cell, &width)| format!("{cell:width$}")));
            println!("| {} |", cells.join(" | "));
        }
        println!();
    }
}

pub fn number(value: Option<f64>, places: usize) -> String {
    value.map_or_else(String::new, |it| format!("{it:.places$}"))
}

pub fn range(spread: Option<[f64; 3]>, places: usize) -> String {
    match spread.map(|it| it.map(|value| number(Some(value), places))) {
        None => String::new(),
        Some([median, least, greatest]) if least == greatest => median,
        Some([median, least, greatest]) => format!("{median} ({least}–{greatest})"),
    }
}

/// Says how a run went.
pub fn progress(label: &impl Display, run: impl FnOnce() -> Figures) -> Figures {
    eprint!("{label}: ");
    let start = Instant::now();
    let figures = run();
    let speed = (figures.speed).map_or_else(String::new, |it| format!("{it:.0} rows/s, "));
    eprintln!(
        "{speed}{:.2} + {:.2} µs a row; checked, after {:.0} s",
        figures.client_cpu,
        figures.clickhouse_cpu,
        start.elapsed().as_secs_f64()
    );
    figures
}
