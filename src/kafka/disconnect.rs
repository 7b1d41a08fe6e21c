//! Asking again after a broker has dropped the connection, as one may at any renewal of a login.
//!
//! librdkafka repeats a fetch by itself, but not every question.

use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, RDKafkaErrorCode};

/// With its last connection librdkafka forgets its brokers, and so the partitions' leaders.
const SIGNS: [RDKafkaErrorCode; 3] = [
    RDKafkaErrorCode::BrokerTransportFailure,
    RDKafkaErrorCode::DestroyBroker,
    RDKafkaErrorCode::UnknownPartition,
];
const MAX_REPEATS: u32 = 3;
/// Below a question's time-out, at which one that has found no broker shows the first sign too.
const PATIENCE: Duration = Duration::from_secs(4);

/// Of one question.
pub(super) struct DisconnectRetry {
    first_asked: Instant,
    repeats: u32,
}

impl DisconnectRetry {
    pub fn new() -> Self {
        Self {
            first_asked: Instant::now(),
            repeats: 0,
        }
    }

    pub fn is_due<T>(&mut self, answer: &anyhow::Result<T>) -> bool {
        let code = match answer.as_ref().err().and_then(|it| it.downcast_ref()) {
            Some(KafkaError::AdminOp(code)) => Some(*code),
            other => other.and_then(KafkaError::rdkafka_error_code),
        };
        self.repeats += 1;
        code.is_some_and(|it| SIGNS.contains(&it))
            && self.repeats <= MAX_REPEATS
            && !self.time_left().is_zero()
    }

    pub fn time_left(&self) -> Duration {
        PATIENCE.saturating_sub(self.first_asked.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    fn failed(code: RDKafkaErrorCode) -> anyhow::Result<()> {
        Err(KafkaError::MetadataFetch(code)).context("cannot ask")
    }

    #[test]
    fn only_a_prompt_hang_up_is_asked_again_and_not_for_ever() {
        let hang_up = failed(RDKafkaErrorCode::BrokerTransportFailure);
        let mut retry = DisconnectRetry::new();
        let repeats = [(); 4].map(|()| retry.is_due(&hang_up));
        assert_eq!(repeats, [true, true, true, false]);

        for answer in [Ok(()), failed(RDKafkaErrorCode::TopicAuthorizationFailed)] {
            assert!(!DisconnectRetry::new().is_due(&answer));
        }
        let mut late = DisconnectRetry::new();
        late.first_asked -= PATIENCE;
        assert!(!late.is_due(&hang_up));
    }
}
