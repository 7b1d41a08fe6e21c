//! Waiting for conditions instead of fixed times.

use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long a wait lasts before it fails. It is generous because tests share few cores.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// The first value that `probe` gives within `limit`.
pub fn within<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = probe();
        if found.is_some() || start.elapsed() > limit {
            return found;
        }
        sleep((start.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(200)));
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match within(PATIENCE, probe) {
        Some(found) => found,
        None => panic!("gave up waiting for {what}"),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Like [`wait_until`], but a failure shows the last value seen.
#[track_caller]
pub fn wait_until_equal<T, U>(what: &str, expected: U, mut probe: impl FnMut() -> T)
where
    T: PartialEq<U> + Debug,
    U: Debug,
{
    if within(PATIENCE, || (probe() == expected).then_some(())).is_none() {
        assert_eq!(probe(), expected, "gave up waiting for {what}");
    }
}
