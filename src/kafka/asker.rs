//! A long-lived client for questions, which follows rotated certificates and explains failures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::Kafka;
use super::client::Logging;
use super::hang_up::HangUps;
use super::raw::{self, Enrolled};

type Client = Arc<Enrolled<BaseConsumer<Logging>>>;

pub(super) struct Asker {
    kafka: Kafka,
    defaults: Vec<(&'static str, String)>,
    speaks: bool,
    /// With its TLS generation.
    client: Mutex<(u64, Client)>,
    /// librdkafka says so once, and then lets each question about the group time out.
    is_group_denied: AtomicBool,
}

impl Asker {
    pub fn new(kafka: &Kafka, defaults: &[(&'static str, String)], speaks: bool) -> Result<Self> {
        Ok(Self {
            client: Mutex::new(make(kafka, defaults, speaks)?),
            kafka: kafka.clone(),
            defaults: defaults.to_vec(),
            speaks,
            is_group_denied: AtomicBool::new(false),
        })
    }

    /// A refused login or certificate shows only as a time-out, so its cause takes the error's place.
    pub fn ask<T>(&self, question: impl Fn(&BaseConsumer<Logging>) -> Result<T>) -> Result<T> {
        let client = self.current()?;
        let mut hang_ups = HangUps::new();
        let mut answer = question(&client);
        // The metadata comes once a broker is back, and names the leaders again.
        while hang_ups.calls_for_repeat(&answer)
            && client.fetch_metadata(None, hang_ups.time_left()).is_ok()
        {
            answer = question(&client);
        }
        let denies = |error: &KafkaError| {
            error.rdkafka_error_code() == Some(RDKafkaErrorCode::GroupAuthorizationFailed)
        };
        if raw::serve_events(&client).iter().any(denies) {
            self.is_group_denied.store(true, Ordering::Relaxed);
        }
        if answer.is_err() && !Arc::ptr_eq(&client, &self.current()?) {
            return self.ask(question);
        }
        let security = &self.kafka.security;
        answer
            .inspect(|_| security.note_answer(client.context().asker))
            .map_err(|error| security.fault().map_or(error, |fault| anyhow!(fault)))
    }

    pub fn ask_about_group<T>(
        &self,
        question: impl Fn(&BaseConsumer<Logging>) -> Result<T>,
    ) -> Result<T> {
        let answer = self.ask(question);
        let was_denied = self
            .is_group_denied
            .fetch_and(answer.is_err(), Ordering::Relaxed);
        answer.map_err(|error| match was_denied {
            true => anyhow!(
                "Kafka denies this user the group {:?}. Allow it Read on that group, or correct \
                 WEIR_GROUP",
                self.kafka.group
            ),
            false => error,
        })
    }

    fn current(&self) -> Result<Client> {
        let mut client = self.client.lock();
        if client.0 != self.kafka.security.tls_generation() {
            let new = make(&self.kafka, &self.defaults, self.speaks)?;
            let old = std::mem::replace(&mut *client, new);
            // Closing it may wait for a broker.
            thread::spawn(move || drop(old));
        }
        Ok(client.1.clone())
    }
}

fn make(kafka: &Kafka, defaults: &[(&str, String)], speaks: bool) -> Result<(u64, Client)> {
    let generation = kafka.security.tls_generation();
    let mut logging = kafka.logging(speaks);
    logging.asker = Some(fastrand::u64(..));
    let client = kafka.create(defaults, logging)?;
    Ok((generation, Arc::new(client)))
}
