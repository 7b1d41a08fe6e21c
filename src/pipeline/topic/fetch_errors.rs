//! Tells a fetch error that passes from one that keeps coming back at one offset.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::delivery::Moment;

/// An error lasts once it has recurred for this long, and is over after this long without it.
const SPAN: Duration = Duration::from_secs(10);

/// It serves one topic, so partitions go by their numbers here.
#[derive(Default)]
pub struct FetchErrors(BTreeMap<i32, FetchError>);

struct FetchError {
    offset: i64,
    message: String,
    first: Moment,
    last: Moment,
}

impl FetchErrors {
    /// Says whether this is the first error at the offset.
    pub fn add(&mut self, partition: i32, offset: i64, message: &str, at: Moment) -> bool {
        let earlier = self.0.get(&partition).filter(|it| it.offset == offset);
        let first = earlier.map(|earlier| earlier.first);
        let error = FetchError {
            offset,
            message: message.to_owned(),
            first: first.unwrap_or(at),
            last: at,
        };
        self.0.insert(partition, error);
        first.is_none()
    }

    pub fn lasting(&mut self, now: Moment) -> impl Iterator<Item = (i32, &str)> {
        self.0.retain(|_, error| now < error.last + SPAN);
        let lasting = self.0.iter().filter(|(_, it)| it.last > it.first + SPAN);
        lasting.map(|(partition, error)| (*partition, &*error.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_lasts_only_while_it_recurs_at_one_offset() {
        let (mut errors, second) = (FetchErrors::default(), Moment::from_secs);
        assert!(errors.add(0, 7, "bad checksum", second(0)));
        assert!(!errors.add(0, 7, "bad checksum", second(9)));
        assert_eq!(errors.lasting(second(9)).count(), 0);
        errors.add(0, 7, "bad checksum", second(11));
        assert!(errors.lasting(second(12)).eq([(0, "bad checksum")]));
        assert_eq!(errors.lasting(second(21)).count(), 0);

        errors.add(0, 7, "bad checksum", second(30));
        assert!(errors.add(0, 8, "bad checksum", second(41)));
        assert_eq!(errors.lasting(second(41)).count(), 0);
    }
}
