//! This checkout's weir finishes what the binary of an earlier release has left half done.
//!
//! `make test-upgrade` builds that binary. Each test starts it on real servers, kills it at a chosen
//! request, and then starts this checkout's binary with the same settings.

#[path = "../support/mod.rs"]
pub mod support;

mod backfill;
mod batches;
mod changelogs;
mod handover;
mod redrive;
mod source;
mod tables;
