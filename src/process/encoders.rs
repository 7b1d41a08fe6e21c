//! The encoders of one topic, one for each table, and the way from a record to its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::encode::{EncodedChunk, Encoder, Plan, UnknownFieldCounts};
use crate::process::route::{BadRoute, Destination, Route, Router};
use crate::record::Record;
use crate::sql::TableName;

/// Of the fields with no column that are named in the log, for each table of many.
const UNKNOWN_NAMES: usize = 16;
/// Estimates for a plan and its encoder.
const TABLE_BYTES: usize = 8 << 10;
const COLUMN_BYTES: usize = 1 << 10;

pub struct Tables {
    router: Router,
    /// Every record goes to one table, unread.
    is_direct: bool,
    encoders: Vec<Encoder>,
    index: FxHashMap<TableName, usize>,
    /// The encoder that has the scratch space and the schema caches, which all share.
    last: usize,
    bytes: usize,
    passed: BTreeMap<&'static str, u64>,
}

impl Tables {
    pub fn new(route: Route) -> Self {
        Self {
            is_direct: route.table().is_some() && !route.reads_source(),
            router: Router::new(route),
            encoders: Vec::new(),
            index: FxHashMap::default(),
            last: 0,
            bytes: 0,
            passed: BTreeMap::new(),
        }
    }

    pub fn route(&self) -> &Route {
        self.router.route()
    }

    #[inline]
    pub fn aim(&mut self, record: &Record) -> Result<Destination<&mut Encoder>, BadRoute> {
        match self.is_direct && !self.encoders.is_empty() {
            true => Ok(Destination::Known(&mut self.encoders[0])),
            false => self.aim_by_router(record),
        }
    }

    fn aim_by_router(&mut self, record: &Record) -> Result<Destination<&mut Encoder>, BadRoute> {
        let find = |table: &TableName| self.index.get(table).copied();
        Ok(match self.router.aim(record, find)? {
            Destination::Known(index) => {
                let last = std::mem::replace(&mut self.last, index);
                if let Ok([encoder, last]) = self.encoders.get_disjoint_mut([index, last]) {
                    encoder.take_space_of(last);
                }
                Destination::Known(&mut self.encoders[index])
            }
            Destination::New(table) => Destination::New(table),
            Destination::Passed(kind) => Destination::Passed(kind),
        })
    }

    /// The one that every record goes to, unread.
    pub fn sole_encoder(&self) -> Option<&Encoder> {
        self.encoders.first().filter(|_| self.is_direct)
    }

    /// As [`Encoder::count_in`], for a chunk of the sole encoder's plan.
    pub fn count_in(&mut self, chunk: &EncodedChunk) -> bool {
        self.encoders[0].count_in(chunk)
    }

    pub fn plan(&self, table: &TableName) -> Option<&Arc<Plan>> {
        Some(self.encoders[*self.index.get(table)?].plan())
    }

    /// The table must have no plan.
    pub fn add(&mut self, plan: Arc<Plan>) {
        (self.index).insert(plan.table().name.clone(), self.encoders.len());
        self.bytes += bytes_of(&plan);
        let mut encoder = Encoder::with_lookups(plan);
        if self.route().table().is_none() {
            encoder.limit_unknown_names(UNKNOWN_NAMES);
        }
        self.encoders.push(encoder);
    }

    /// Keeps the plans that `keeps` says to.
    pub fn retain(&mut self, keeps: impl Fn(&Arc<Plan>) -> bool) {
        let last = self.encoders.get(self.last).map(|it| it.plan().clone());
        for mut encoder in self.encoders.extract_if(.., |it| !keeps(it.plan())) {
            for (kind, count) in encoder.take_passed() {
                *self.passed.entry(kind).or_default() += count;
            }
        }
        let plans = || self.encoders.iter().map(Encoder::plan);
        let names = plans().map(|plan| plan.table().name.clone());
        self.index = names.zip(0..).collect();
        self.bytes = plans().map(|plan| bytes_of(plan)).sum();
        let last = last.and_then(|plan| self.index.get(&plan.table().name));
        self.last = last.copied().unwrap_or(0);
    }

    /// What the plans take, where records choose how many there are.
    pub fn bytes(&self) -> usize {
        self.route().table().map_or(self.bytes, |_| 0)
    }

    pub fn count_passed(&mut self, kind: &'static str) {
        *self.passed.entry(kind).or_default() += 1;
    }

    /// How many records of each kind have given no row since the last call. A kind may repeat.
    pub fn take_passed(&mut self) -> Vec<(&'static str, u64)> {
        let own = std::mem::take(&mut self.passed).into_iter();
        own.chain(self.encoders.iter_mut().flat_map(Encoder::take_passed))
            .collect()
    }

    pub fn take_unknown_fields(&mut self, table: &TableName) -> Option<UnknownFieldCounts> {
        Some(self.encoders[*self.index.get(table)?].take_unknown_fields())
    }
}

fn bytes_of(plan: &Plan) -> usize {
    TABLE_BYTES + plan.table().columns.len() * COLUMN_BYTES
}
