//! Short fault runs. `make chaos` does long ones.

use crate::support::chaos::{self, GroupProtocol, Plan, Workload};
use crate::support::workloads::events::Audit;

fn survive(workload: Workload, protocol: GroupProtocol) {
    let report = chaos::run(Plan {
        workload,
        protocol,
        faults: 25,
        records: 100_000,
        seed: 1,
        with_engine: false,
    });
    assert_eq!(report.weir, Audit::default(), "{report}");
}

/// In turn, since three brokers that restart at once on two cores may each take minutes.
#[test]
fn nothing_is_lost_or_doubled_under_either_protocol_or_with_lookups() {
    survive(Workload::Events, GroupProtocol::Classic);
    survive(Workload::Events, GroupProtocol::Consumer);
    survive(Workload::Upserts, GroupProtocol::Classic);
}
