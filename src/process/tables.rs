//! The tables of one topic: an encoder for each, and the router that chooses among them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::route::{BadRoute, Destination, Route, Router};
use crate::encode::{Encoder, Plan};
use crate::format::Decoded;
use crate::sql::TableName;

/// Where records choose among many tables, each names this many unknown fields in the log.
const MAX_UNKNOWN_NAMES: usize = 16;
/// These estimate the memory of a plan and its encoder.
const TABLE_BYTES: usize = 8 << 10;
const COLUMN_BYTES: usize = 1 << 10;

#[derive(Default)]
pub struct Tables {
    /// `None` if the records are routed already.
    router: Option<Router>,
    /// Every record goes to one table, so the router need not read it.
    is_direct: bool,
    /// Records choose their tables, so there may be many.
    is_open_ended: bool,
    /// New tables count against `WEIR_MAX_TABLES`.
    is_capped: bool,
    encoders: Vec<Encoder>,
    index: FxHashMap<TableName, usize>,
    /// The encoder that holds the scratch space, which all of them share.
    last: usize,
    bytes: usize,
}

impl Tables {
    pub(super) fn routed(route: Route) -> Self {
        Self {
            is_direct: route.table().is_some() && !route.reads_source(),
            is_open_ended: route.table().is_none(),
            router: Some(Router::new(route)),
            ..Self::default()
        }
    }

    pub(super) fn sole(encoder: Encoder) -> Self {
        let mut tables = Self {
            is_direct: true,
            ..Self::default()
        };
        tables.push(encoder);
        tables
    }

    /// Rejects the records that name more tables than `WEIR_MAX_TABLES`. A reader of records that
    /// were accepted before must not do that.
    pub fn enforce_cap(&mut self) {
        self.is_capped = true;
    }

    pub fn plan(&self, table: &TableName) -> Option<&Arc<Plan>> {
        Some(self.encoders[*self.index.get(table)?].plan())
    }

    pub fn encoder_of(&mut self, table: &TableName) -> Option<&mut Encoder> {
        Some(&mut self.encoders[*self.index.get(table)?])
    }

    /// The table must have no plan yet.
    pub fn add(&mut self, plan: Arc<Plan>) {
        self.push(Encoder::with_lookups(plan));
    }

    /// The memory of the plans, if records choose how many there are.
    pub fn bytes(&self) -> usize {
        if self.is_open_ended { self.bytes } else { 0 }
    }

    /// Counts a table that has no plan against the cap, if there is one.
    pub(super) fn admit(&self, table: &TableName) -> Result<(), BadRoute> {
        match &self.router {
            Some(router) if self.is_capped => router.route().admit(table),
            _ => Ok(()),
        }
    }

    pub(super) fn retain(&mut self, keeps: impl Fn(&Arc<Plan>) -> bool) {
        let last = self.encoders.get(self.last).map(|it| it.plan().clone());
        self.encoders.retain(|encoder| keeps(encoder.plan()));
        let plans = || self.encoders.iter().map(Encoder::plan);
        let names = plans().map(|plan| plan.table().name.clone());
        self.index = names.zip(0..).collect();
        self.bytes = plans().map(|plan| bytes_of(plan)).sum();
        let last = last.and_then(|plan| self.index.get(&plan.table().name));
        self.last = last.copied().unwrap_or(0);
    }

    pub(super) fn sole_plan(&self) -> Option<&Arc<Plan>> {
        let encoder = self.encoders.first().filter(|_| self.is_direct);
        encoder.map(Encoder::plan)
    }

    /// Finds the index of the record's encoder.
    #[inline]
    pub(super) fn find(&mut self, decoded: &Decoded) -> Result<Destination<usize>, BadRoute> {
        match &mut self.router {
            Some(router) if !self.is_direct || self.encoders.is_empty() => {
                router.destination(decoded, |table| self.index.get(table).copied())
            }
            _ => Ok(Destination::Known(0)),
        }
    }

    /// Like `find`, but among the caller's tables.
    pub(super) fn route<T>(
        &mut self,
        decoded: &Decoded,
        find: impl FnOnce(&TableName) -> Option<T>,
    ) -> Result<Destination<T>, BadRoute> {
        let destination = match &mut self.router {
            Some(router) => router.destination(decoded, find)?,
            None => {
                let table = &self.encoders[0].plan().table().name;
                find(table).map_or_else(|| Destination::New(table.clone()), Destination::Known)
            }
        };
        if let Destination::New(table) = &destination {
            self.admit(table)?;
        }
        Ok(destination)
    }

    /// Gives the encoder at an index from `find`, with the shared scratch space.
    #[inline]
    pub(super) fn encoder(&mut self, index: usize) -> &mut Encoder {
        if index != self.last {
            if let Ok([encoder, last]) = self.encoders.get_disjoint_mut([index, self.last]) {
                encoder.take_space_of(last);
            }
            self.last = index;
        }
        &mut self.encoders[index]
    }

    fn push(&mut self, mut encoder: Encoder) {
        let plan = encoder.plan();
        (self.index).insert(plan.table().name.clone(), self.encoders.len());
        self.bytes += bytes_of(plan);
        if self.is_open_ended {
            encoder.limit_unknown_names(MAX_UNKNOWN_NAMES);
        }
        self.encoders.push(encoder);
    }
}

fn bytes_of(plan: &Plan) -> usize {
    TABLE_BYTES + plan.table().columns.len() * COLUMN_BYTES
}
