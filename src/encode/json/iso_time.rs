//! Reads the ISO 8601 time that nearly every producer writes, straight from the record. As in
//! [`super::fast_path`], `None` only means that the general parser must decide.

use crate::columns::{DAY, POWERS_OF_TEN, WallClock};

/// Reads `"2026-01-15"`, optionally with `T10:20:30`, a fraction and a `Z`. Also returns the length
/// of the string, quotes included.
#[inline(always)]
pub fn quoted_clock(text: &[u8]) -> Option<(WallClock, usize)> {
    let [b'"', high @ b'0'..=b'9', low @ b'0'..=b'9', rest @ ..] = text else {
        return None;
    };
    let century = u32::from((high - b'0') * 10 + (low - b'0'));
    let (date, mut rest) = rest.split_first_chunk()?;
    let [year, month, day] = pairs(*date, b'-')?;
    let mut clock = WallClock {
        seconds: days_since_1970(century * 100 + year, month, day)? * DAY,
        nanoseconds: 0,
        offset: None,
    };
    if let [b'T' | b' ', after @ ..] = rest {
        let (time, after) = after.split_first_chunk()?;
        let [hour @ ..24, minute @ ..60, second @ ..60] = pairs(*time, b':')? else {
            return None;
        };
        clock.seconds += i64::from(hour * 3600 + minute * 60 + second);
        rest = after;
        if let [b'.', digits @ ..] = rest {
            let (mut fraction, mut count) = (0, 0);
            while let Some(digit @ b'0'..=b'9') = digits.get(count).filter(|_| count < 9) {
                (fraction, count) = (fraction * 10 + u32::from(digit - b'0'), count + 1);
            }
            clock.nanoseconds = fraction * POWERS_OF_TEN[9 - count] as u32;
            rest = digits.get(count..).filter(|_| count > 0)?;
        }
        if let [b'Z', after @ ..] = rest {
            (clock.offset, rest) = (Some(0), after);
        }
    }
    (rest.first() == Some(&b'"')).then(|| (clock, text.len() - rest.len() + 1))
}

/// Reads three two-digit numbers that are separated by `mark`.
#[inline(always)]
fn pairs(bytes: [u8; 8], mark: u8) -> Option<[u32; 3]> {
    let zeros = [b'0', b'0', mark, b'0', b'0', mark, b'0', b'0'];
    let values = u64::from_le_bytes(bytes) ^ u64::from_le_bytes(zeros);
    // Adding this sets the high bit of any digit above 9, and of any separator that differs.
    let excess = u64::from_le_bytes([0x76, 0x76, 0x7F, 0x76, 0x76, 0x7F, 0x76, 0x76]);
    if (values.wrapping_add(excess) | values) & u64::from_le_bytes([0x80; 8]) != 0 {
        return None;
    }
    let joined = values * 10 + (values >> 8);
    Some([0, 24, 48].map(|shift| (joined >> shift) as u32 & 0xFF))
}

#[inline(always)]
fn days_since_1970(year: u32, month: u32, day: u32) -> Option<i64> {
    /// The days before each month, in a year of 365 days.
    const DAYS_BEFORE: [u32; 13] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365];
    /// The days from 0001-01-01 to 1970-01-01.
    const DAYS_TO_1970: i64 = 719_162;
    let index = (month as usize)
        .checked_sub(1)
        .filter(|index| *index < 12)?;
    // The 29th of February is left to the general parser, so only earlier leap days matter.
    if day == 0 || day > DAYS_BEFORE[index + 1] - DAYS_BEFORE[index] {
        return None;
    }
    let past_years = year.checked_sub(1)?;
    let past_februaries = past_years + u32::from(month > 2);
    let leap_days = past_februaries / 4 - past_februaries / 100 + past_februaries / 400;
    Some(i64::from(past_years * 365 + leap_days + DAYS_BEFORE[index] + day - 1) - DAYS_TO_1970)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::columns::wall_clock;

    /// Compares the two parsers, and returns whether the fast one took the text.
    fn agrees(content: &[u8]) -> bool {
        let text = [b"\"", content, b"\"}"].concat();
        let Some((short, length)) = quoted_clock(&text) else {
            return false;
        };
        let parts = |clock: WallClock| (clock.seconds, clock.nanoseconds, clock.offset);
        let long = wall_clock(&text[1..length - 1]).ok().map(parts);
        assert_eq!(Some(parts(short)), long, "{}", text.escape_ascii());
        assert_eq!(text[length - 1], b'"');
        true
    }

    #[test]
    fn every_day_but_the_leap_day_is_read_as_the_long_way_reads_it() {
        for year in (0..10_000).step_by(25).chain(1960..2040).chain([1, 9999]) {
            let dates = (0..14).flat_map(|month| (0..33).map(move |day| (month, day)));
            let read = dates
                .filter(|(month, day)| agrees(format!("{year:04}-{month:02}-{day:02}").as_bytes()));
            assert_eq!(read.count(), if year == 0 { 0 } else { 365 }, "{year}");
        }
    }

    #[test]
    fn any_other_byte_gives_what_the_long_way_gives_or_nothing() {
        let samples = [
            "2026-01-15",
            "1969-12-31 23:59:59",
            "2024-03-01T20:00:50.5Z",
            "2026-10-30T10:20:30.123456789",
        ];
        for sample in samples.map(str::as_bytes) {
            assert!(agrees(sample));
            for at in 0..=sample.len() {
                agrees(&sample[..at]);
                for byte in 0..=u8::MAX {
                    for after in [at, sample.len().min(at + 1)] {
                        agrees(&[&sample[..at], &[byte], &sample[after..]].concat());
                    }
                }
            }
        }
    }
}
