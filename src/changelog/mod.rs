//! A record's envelope to row changes. No IO and no clock.
