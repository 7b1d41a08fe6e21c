//! The targets, and whether each is met.

use super::report::Table;

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

#[derive(Default)]
pub struct Targets(Vec<[String; 4]>);

impl Targets {
    /// A ratio has no unit.
    pub fn add(
        &mut self,
        what: impl Into<String>,
        bound: Bound,
        measured: Option<f64>,
        unit: &str,
    ) {
        let (words, limit, holds): (_, _, fn(&f64, &f64) -> bool) = match bound {
            Bound::AtLeast(limit) => ("at least", limit, f64::ge),
            Bound::AtMost(limit) => ("at most", limit, f64::le),
            Bound::Under(limit) => ("under", limit, f64::lt),
        };
        let (figure, verdict) = match measured {
            None => (String::new(), "not measured"),
            Some(value) => {
                let places = [1.0, 10.0, 100.0].iter().filter(|it| value < **it).count();
                let verdict = if holds(&value, &limit) {
                    "met"
                } else {
                    "not met"
                };
                (format!("{value:.places$}{unit}"), verdict)
            }
        };
        let target = format!("{words} {limit}{unit}");
        self.0.push([what.into(), target, figure, verdict.into()]);
    }

    pub fn print(mut self) {
        if self.0.is_empty() {
            return;
        }
        // Each target's workloads stand together.
        let subject = |row: &[String; 4]| row[0].split(',').next().map(str::to_owned);
        let subjects = Vec::from_iter(self.0.iter().map(subject));
        self.0
            .sort_by_key(|row| subjects.iter().position(|it| *it == subject(row)));
        let mut table = Table::new(["", "Target", "Measured", ""]);
        for row in self.0 {
            table.add(row);
        }
        table.print("Targets");
    }
}
