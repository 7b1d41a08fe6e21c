//! Which tables a rebuild builds rows for, and by which route.

use crate::config::Config;
use crate::delivery::{Intent, Remainder};
use crate::error::StepError;
use crate::process::route::Route;
use crate::sql::TableName;

pub struct Scope {
    pub route: Route,
    pub remainder: Remainder,
    listed: Vec<TableName>,
}

impl Scope {
    pub fn of(config: &Config, topic: &str, intent: &Intent) -> Result<Self, StepError> {
        let route = config.route_of(topic);
        if intent.is_rolling() && route.digest() != intent.routing {
            return Err(StepError::Rerouted(intent.batch));
        }
        let remainder = Remainder::of(intent, config.dead_letter_table_of(topic));
        Ok(Self {
            // An intent that lists all its tables goes to those, whatever the settings are now.
            route: match &remainder.sole_table {
                Some(table) => route.fixed_to(table),
                None => route,
            },
            remainder,
            listed: intent.inserts.iter().map(|it| it.table.clone()).collect(),
        })
    }

    /// Marks an error about a table that the intent does not list, since no answer can settle it.
    pub fn blame(&self, table: &TableName, error: StepError) -> StepError {
        if self.listed.contains(table) {
            error
        } else {
            StepError::Unlisted(error.into())
        }
    }
}
