//! Short fault runs. `make chaos` does long ones.

use crate::support::chaos::{self, GroupProtocol, Plan};
use crate::support::events::Audit;

fn survive(protocol: GroupProtocol) {
    let report = chaos::run(Plan {
        protocol,
        faults: 25,
        records: 100_000,
        seed: 1,
    });
    assert_eq!(report.weir, Audit::default(), "{report}");
}

#[test]
fn nothing_is_lost_or_doubled_under_the_classic_protocol() {
    survive(GroupProtocol::Classic);
}

#[test]
fn nothing_is_lost_or_doubled_under_the_consumer_protocol() {
    survive(GroupProtocol::Consumer);
}
