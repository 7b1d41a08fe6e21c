//! The fuzz target for the format in `WEIR_FORMAT`. The script `run` builds and starts it.
//!
//! It compiles the decoder and the encoder from their sources. So the library need not export
//! them, and only this crate is instrumented, while its dependencies are those of the other tests.

#![no_main]
#![allow(
    dead_code,
    unused_imports,
    reason = "the rest of weir uses more of these modules"
)]

mod checks;
#[path = "../../src/columns/mod.rs"]
mod columns;
#[path = "../../src/encode/mod.rs"]
mod encode;
#[path = "../../src/format/mod.rs"]
mod format;
#[path = "../../src/json/mod.rs"]
mod json;
#[path = "../../src/record.rs"]
mod record;
#[path = "../../src/sql/mod.rs"]
mod sql;

use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use clap::ValueEnum;
use format::Format;

static FORMAT: LazyLock<Format> = LazyLock::new(|| {
    let name = std::env::var("WEIR_FORMAT").expect("WEIR_FORMAT must be set");
    Format::from_str(&name, false).expect("WEIR_FORMAT must name a format")
});
static CHECKER: LazyLock<Mutex<checks::Checker>> =
    LazyLock::new(|| Mutex::new(checks::Checker::new(encode::Encoder::with_lookups)));

/// Puts the format's fixtures where the fuzzer keeps its inputs.
fn write_seeds() {
    let inputs =
        PathBuf::from(std::env::var_os("WEIR_FUZZ_INPUTS").expect("WEIR_FUZZ_INPUTS must be set"));
    let seeds =
        checks::seeds(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/changelogs").as_ref());
    for (number, seed) in seeds
        .iter()
        .enumerate()
        .filter(|(_, seed)| seed[0] == *FORMAT as u8)
    {
        std::fs::write(inputs.join(format!("fixture-{number}")), &seed[1..]).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    CHECKER.lock().unwrap().check(&[&[*FORMAT as u8], input].concat());
});
