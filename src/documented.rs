//! The docs name every setting, metric and reason, and nothing that does not exist.

use std::collections::BTreeSet;
use std::path::Path;

use regex::Regex;

fn matches_in(file: &str, pattern: &str) -> BTreeSet<String> {
    let text = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).unwrap();
    let pattern = Regex::new(pattern).unwrap();
    let found: BTreeSet<_> = pattern
        .captures_iter(&text)
        .map(|it| it[1].to_owned())
        .collect();
    assert!(!found.is_empty(), "{file} has no {pattern}");
    found
}

#[test]
fn settings() {
    let mut documented = matches_in("docs/settings.md", r"`(WEIR_[A-Z_]*[A-Z])[`=]");
    documented.retain(|name| !name.contains("_OPT_") && !name.contains("_SETTING_"));
    assert_eq!(documented, crate::config::variables().into_iter().collect());
}

#[test]
fn metrics() {
    let documented = matches_in("docs/monitoring.md", r"`(weir_[a-z_]+)`");
    assert_eq!(
        documented,
        matches_in("src/observe/metrics.rs", r#""(weir_[a-z_]+)""#)
    );
}

#[test]
fn reasons() {
    let documented = matches_in("docs/runbook.md", r"(?m)^## ([a-z_]+)$");
    let documented = documented.iter().map(|name| name.replace('_', ""));
    let variants = matches_in("src/observe/status.rs", r"(?m)^    ([A-Z][A-Za-z]+),$");
    let variants = variants.iter().map(|name| name.to_lowercase());
    assert_eq!(documented.collect::<BTreeSet<_>>(), variants.collect());
}
