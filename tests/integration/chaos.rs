//! Short fault runs. `make chaos` does long ones.

use crate::support::chaos::{self, GroupProtocol, Plan, Workload};
use crate::support::events::Audit;

fn survive(workload: Workload, protocol: GroupProtocol) {
    let report = chaos::run(Plan {
        workload,
        protocol,
        faults: 25,
        records: 100_000,
        seed: 1,
    });
    assert_eq!(report.weir, Audit::default(), "{report}");
}

#[test]
fn nothing_is_lost_or_doubled_under_the_classic_protocol() {
    survive(Workload::Events, GroupProtocol::Classic);
}

#[test]
fn nothing_is_lost_or_doubled_under_the_consumer_protocol() {
    survive(Workload::Events, GroupProtocol::Consumer);
}

#[test]
fn tables_that_need_old_rows_stay_equal_to_their_source() {
    survive(Workload::Upserts, GroupProtocol::Classic);
}
