//! Follows files that are replaced while weir runs.

use std::thread;
use std::time::Duration;

use super::{Contents, Sources};

const INTERVAL: Duration = Duration::from_millis(500);
/// Each try of refused contents is a failed login, so tries are up to this many polls apart.
const MAX_PAUSE: u32 = 8;

/// Offers changed contents to `adopt`, on a thread of its own, until it takes them.
pub fn watch(
    sources: Sources,
    in_use: Contents,
    mut adopt: impl FnMut(&Contents) -> Result<(), String> + Send + 'static,
) {
    let mut watcher = SecretWatcher::new(sources, in_use);
    if watcher.sources.is_empty() {
        return;
    }
    thread::spawn(move || {
        loop {
            thread::sleep(INTERVAL);
            match watcher.poll(&mut adopt) {
                Some(Ok(message)) => tracing::info!("{message}"),
                Some(Err(warning)) => tracing::warn!("{warning}"),
                None => {}
            }
        }
    });
}

struct SecretWatcher {
    sources: Sources,
    in_use: Contents,
    last_seen: (Contents, Option<String>),
    /// How many polls in a row have found `last_seen` again.
    repeats: u32,
    last_warning: Option<String>,
    /// Some of several servers may have taken the contents that were last refused.
    is_unsettled: bool,
}

impl SecretWatcher {
    fn new(sources: Sources, in_use: Contents) -> Self {
        Self {
            sources: sources.rotating(),
            last_seen: (in_use.clone(), None),
            in_use,
            repeats: 0,
            last_warning: None,
            is_unsettled: false,
        }
    }

    /// Returns what is worth a line in the log.
    fn poll(
        &mut self,
        adopt: &mut impl FnMut(&Contents) -> Result<(), String>,
    ) -> Option<Result<String, String>> {
        let seen = self.sources.read_again(&self.in_use);
        // A writer may be between two writes or two files, so one poll decides nothing.
        if seen != self.last_seen {
            (self.last_seen, self.repeats) = (seen, 0);
            return None;
        }
        self.repeats = self.repeats.wrapping_add(1);
        if !self.repeats.is_power_of_two() && !self.repeats.is_multiple_of(MAX_PAUSE) {
            return None;
        }
        let (contents, problem) = seen;
        let warning = match self.offer(contents, adopt) {
            Ok(Some(message)) => return Some(Ok(message)),
            Ok(None) => problem.map(|why| format!("keeping what the file held before: {why}")),
            Err(refusal) => Some(refusal),
        };
        let before = std::mem::replace(&mut self.last_warning, warning.clone());
        warning.filter(|it| Some(it) != before.as_ref()).map(Err)
    }

    fn offer(
        &mut self,
        contents: Contents,
        adopt: &mut impl FnMut(&Contents) -> Result<(), String>,
    ) -> Result<Option<String>, String> {
        let steps = self.in_use.steps_towards(&contents);
        if steps.is_empty() {
            self.is_unsettled = self.is_unsettled && adopt(&contents).is_err();
            return Ok(None);
        }
        self.is_unsettled = true;
        let adopted = match adopt(&contents) {
            Ok(()) => contents,
            Err(why) => {
                // A file that stays wrong must not hold back another, such as a token that expires.
                let mut others = steps.into_iter().filter(|step| *step != contents);
                let changed = self.sources.changed(&self.in_use, &contents);
                (others.find(|step| adopt(step).is_ok())).ok_or(format!(
                    "not yet using the new contents of {changed}: {why}"
                ))?
            }
        };
        let changed = self.sources.changed(&self.in_use, &adopted);
        (self.in_use, self.last_warning, self.is_unsettled) = (adopted, None, false);
        Ok(Some(format!("now using the new contents of {changed}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secrets::SecretSource;

    #[test]
    fn only_settled_contents_that_work_are_adopted() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("secret");
        let write = |text: &str| std::fs::write(&path, text).unwrap();
        write("old\n");
        let mut sources = Sources::default();
        sources.add("secret", SecretSource::file("WEIR_X_FILE", &path));
        let mut watcher = SecretWatcher::new(sources.clone(), sources.read().unwrap());
        let mut offers = Vec::new();
        let mut polls = |count: usize, accepted: &str| -> Vec<_> {
            let mut adopt = |contents: &Contents| {
                offers.push(contents.text("secret").unwrap());
                if contents.text("secret").unwrap() == accepted {
                    Ok(())
                } else {
                    Err("refused".to_owned())
                }
            };
            let lines = (0..count).filter_map(|_| watcher.poll(&mut adopt));
            lines.map(|it| it.unwrap_or_else(|it| it)).collect()
        };

        write("ne");
        assert!(polls(1, "ne").is_empty());
        write("");
        let empty = "keeping what the file held before: WEIR_X_FILE names an empty file";
        assert_eq!(polls(20, ""), [empty]);
        std::fs::remove_file(&path).unwrap();
        assert_eq!(polls(20, "").len(), 1);
        write("new\n");
        let refused = "not yet using the new contents of WEIR_X_FILE: refused";
        assert_eq!(polls(20, "old"), [refused]);
        assert_eq!(
            polls(20, "new"),
            ["now using the new contents of WEIR_X_FILE"]
        );
        // A rotation that is withdrawn is undone, once.
        write("newer");
        assert_eq!(polls(2, "new"), [refused]);
        write("new\n");
        assert!(polls(20, "new").is_empty());
        assert_eq!(offers[..6], ["new"; 6]);
        assert_eq!(offers[6..], ["newer", "new"]);
    }

    #[test]
    fn a_file_that_stays_wrong_or_away_holds_back_no_other() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name: &str| directory.path().join(name);
        let mut sources = Sources::default();
        for name in ["away", "token", "wrong"] {
            std::fs::write(path(name), "old").unwrap();
            sources.add(name, SecretSource::file(name, path(name)));
        }
        let mut watcher = SecretWatcher::new(sources.clone(), sources.read().unwrap());
        std::fs::remove_file(path("away")).unwrap();
        std::fs::write(path("token"), "new").unwrap();
        std::fs::write(path("wrong"), "new").unwrap();
        let mut adopt = |contents: &Contents| match contents.bytes("wrong") {
            Some(b"old") => Ok(()),
            _ => Err("refused".to_owned()),
        };
        let lines = Vec::from_iter((0..20).filter_map(|_| watcher.poll(&mut adopt)));
        let refused = Err("not yet using the new contents of wrong: refused".into());
        assert_eq!(
            lines,
            [Ok("now using the new contents of token".into()), refused]
        );
    }
}
