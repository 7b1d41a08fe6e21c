//! The number that orders a row's changes. Tables store it, so its layout never changes.
//!
//! ```text
//! top 8 bits   bits 64 to 191     bits 14 to 55   bits 1 to 13           bit 0
//! epoch        source position    Kafka offset    change in the record   1 for a new row
//! ```

use ethnum::U256;

const EPOCH_BITS: usize = 8;
const STEP_BITS: u32 = 14;
const MAX_OFFSET: i64 = (1 << 42) - 1;

#[derive(Clone, Copy)]
pub struct Version {
    pub epoch: u8,
    /// Zero unless the column has 32 bytes.
    pub position: u128,
    pub offset: i64,
    pub change: usize,
    pub is_new_row: bool,
}

impl Version {
    /// For a column of 8, 16 or 32 bytes. `None` if the offset has no room.
    pub fn number(self, bytes: usize) -> Option<U256> {
        let offset = (0..=MAX_OFFSET)
            .contains(&self.offset)
            .then_some(self.offset as u64)?;
        // Of rows with equal versions ClickHouse keeps the last, and a record's rows stay in order.
        let step = (2 * self.change + usize::from(self.is_new_row)).min((1 << STEP_BITS) - 1);
        let low = U256::from(offset << STEP_BITS | step as u64);
        Some(
            U256::from(self.epoch) << (8 * bytes - EPOCH_BITS)
                | U256::from(self.position) << 64
                | low,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_the_documented_one() {
        let version = Version {
            epoch: 1,
            position: 0,
            offset: 1042,
            change: 2,
            is_new_row: true,
        };
        let hex =
            |version: Version, bytes| format!("{:01$x}", version.number(bytes).unwrap(), 2 * bytes);
        assert_eq!(hex(version, 8), "0100000001048005");
        assert_eq!(hex(version, 16), "01000000000000000000000001048005");
        assert_eq!(
            hex(
                Version {
                    position: 0xAB << 120 | 0xCD,
                    ..version
                },
                32
            ),
            "0100000000000000ab0000000000000000000000000000cd0000000001048005"
        );
        let last = Version {
            epoch: 255,
            offset: MAX_OFFSET,
            change: 1_000_000,
            ..version
        };
        assert_eq!(hex(last, 8), "ffffffffffffffff");
        assert_eq!(
            Version {
                offset: MAX_OFFSET + 1,
                ..last
            }
            .number(8),
            None
        );
    }
}
