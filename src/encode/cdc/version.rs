//! The number that orders a row's changes. Tables store it, so its layout never changes.
//!
//! ```text
//! top 8 bits   bits 64 to 191     bits 14 to 55   bits 1 to 13           bit 0
//! epoch        source position    Kafka offset    change in the record   1 for a new row
//! ```
//!
//! A backfill line has the previous epoch, so every change from Kafka is higher. Its rank is in
//! bits 4 to 55, and the last two fields are in bits 0 to 3. The rank's top 4 bits number the entry
//! of `WEIR_HISTORY`. A 32-byte version repeats them above the source position, in bits 192 to 195.

use ethnum::U256;

use crate::encode::{ChangelogOptions, VersionSource};
use crate::format::Source;
use crate::record::{FileOrigin, Record};

const EPOCH_BITS: usize = 8;
const STEP_BITS: u32 = 14;
const BACKFILL_STEP_BITS: u32 = 4;
const MAX_OFFSET: i64 = (1 << 42) - 1;

#[derive(Clone, Copy)]
pub struct Version {
    pub epoch: u8,
    /// The source position, which is zero unless the column has 32 bytes.
    pub position: u128,
    pub offset: i64,
    /// The rank of a backfill line, which takes the place of the offset.
    pub rank: Option<u64>,
    pub change: usize,
    pub is_new_row: bool,
}

impl Version {
    /// Returns the lowest version of a record's rows, or `None` if the settings ask for a source
    /// position that it lacks.
    #[inline(always)]
    pub fn lowest(options: &ChangelogOptions, record: &Record, source: &Source) -> Option<Self> {
        Some(Self {
            epoch: options.version_epoch,
            position: match options.version_source {
                VersionSource::Offset => 0,
                VersionSource::SourcePosition => source.rank()?,
            },
            offset: record.offset,
            rank: record.file_origin.map(|file_origin| file_origin.rank),
            change: 0,
            is_new_row: false,
        })
    }

    /// Packs the version for a column of 8, 16 or 32 bytes. Returns `None` if the offset is too
    /// high.
    #[inline(always)]
    pub fn number(self, bytes: usize) -> Option<U256> {
        // The step may saturate: ClickHouse keeps the last of equal versions, and rows stay in
        // order.
        let step = (2 * self.change + usize::from(self.is_new_row)) as u64;
        let with_step = |high: u64, bits: u32| U256::from(high << bits | step.min((1 << bits) - 1));
        let on_top = |epoch: u8| U256::from(epoch) << (8 * bytes - EPOCH_BITS);
        if let Some(rank) = self.rank {
            let entry = if bytes == 32 {
                rank >> FileOrigin::PLACE_BITS
            } else {
                0
            };
            let middle = U256::from(entry) << 192 | U256::from(self.position) << 64;
            return Some(
                on_top(self.epoch.checked_sub(1)?) | middle | with_step(rank, BACKFILL_STEP_BITS),
            );
        }
        let offset = (0..=MAX_OFFSET)
            .contains(&self.offset)
            .then_some(self.offset as u64)?;
        Some(on_top(self.epoch) | U256::from(self.position) << 64 | with_step(offset, STEP_BITS))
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
            rank: None,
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
        let file_origin = |rank, change| Version {
            rank: Some(rank),
            change,
            ..version
        };
        assert_eq!(hex(file_origin(0xAB, 2), 8), "0000000000000ab5");
        assert_eq!(hex(file_origin((1 << 52) - 1, 99), 8), "00ffffffffffffff");
        let position = 0xCD;
        assert_eq!(
            hex(
                Version {
                    position,
                    ..file_origin(3 << 48 | 0xAB, 2)
                },
                32
            ),
            "0000000000000003000000000000000000000000000000cd0030000000000ab5"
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
