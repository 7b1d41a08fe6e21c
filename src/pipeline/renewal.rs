//! Making the member and the reader again, after Kafka's certificates have been rotated.
//!
//! It takes the path of a member that the group has replaced, which is safe at any moment. Batches
//! in flight are given time to end first, only to spare them a rebuild.

use anyhow::Result;

use super::driver::Pipeline;
use super::group::HANDOVER_TIMEOUT;
use crate::delivery::Moment;
use crate::kafka::Kafka;

pub struct Renewal {
    tls_generation: u64,
    /// When the clients go at the latest.
    deadline: Option<Moment>,
}

impl Renewal {
    /// Call before the clients are made.
    pub fn new(kafka: &Kafka) -> Self {
        Self {
            tls_generation: kafka.auth.tls_generation(),
            deadline: None,
        }
    }

    /// Then no batch is sealed.
    pub fn is_waiting(&self) -> bool {
        self.deadline.is_some()
    }
}

impl Pipeline {
    pub(super) fn renew_clients(&mut self) -> Result<()> {
        let renewed = Renewal::new(&self.context.config.kafka);
        if renewed.tls_generation == self.renewal.tls_generation || self.context.is_stopping() {
            self.renewal.deadline = None;
            return Ok(());
        }
        let now = self.context.now();
        let deadline = *(self.renewal.deadline).get_or_insert(now + HANDOVER_TIMEOUT);
        let is_in_flight =
            (self.delivery.partitions()).any(|it| self.delivery.is_in_flight(it.partition));
        if is_in_flight && now < deadline {
            return Ok(());
        }
        tracing::info!("joining the group again, with the new certificates");
        self.renewal = renewed;
        self.give_up_all()?;
        let reader = Self::new_reader(&self.context.config, &self.workers)?;
        std::mem::replace(&mut self.reader, reader).close_in_background();
        Ok(())
    }
}
