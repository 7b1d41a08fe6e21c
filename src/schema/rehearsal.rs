//! The alterations that some records would cause, on a table that exists on no server.

use std::sync::Arc;

use super::{Alteration, Settings, Verdict, Watcher, Workspace};
use crate::encode::{BadRecord, Encoder, Plan, Rows};
use crate::record::Record;

pub struct Rehearsal {
    /// For the table as it would be by now.
    encoder: Encoder,
    watcher: Watcher,
    space: Workspace,
    settings: Arc<Settings>,
    pub alterations: Vec<Arc<Alteration>>,
}

impl Rehearsal {
    pub fn new(plan: Arc<Plan>, settings: Arc<Settings>) -> Self {
        Self {
            watcher: Watcher::new(plan.table().clone(), settings.clone()),
            encoder: Encoder::with_lookups(plan),
            space: Workspace::default(),
            settings,
            alterations: Vec::new(),
        }
    }

    pub fn plan(&self) -> &Arc<Plan> {
        self.encoder.plan()
    }

    /// Fails if the record is a bad one even so.
    pub fn take(&mut self, record: &Record) -> Result<(), Box<BadRecord>> {
        loop {
            let verdict = self.watcher.before(record, &mut self.space).or_else(|| {
                let mut rows = Rows::new(self.encoder.plan());
                let bad = self.encoder.encode(record, &mut rows).err()?;
                Some(self.watcher.after(record, bad))
            });
            let alteration = match verdict {
                None => return Ok(()),
                Some(Verdict::Bad(bad)) => return Err(bad),
                Some(Verdict::Alter(alteration)) => alteration,
            };
            let table = Arc::new(alteration.outcome());
            let plan = Plan::new(table.clone(), &self.settings.options)
                .map_err(|unusable| BadRecord::of_setting(unusable.to_string(), "", ""))?;
            self.encoder = Encoder::with_lookups(Arc::new(plan));
            self.watcher = Watcher::new(table, self.settings.clone());
            self.alterations.push(alteration);
        }
    }
}
