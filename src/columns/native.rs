//! The integers, counts and strings that the Native and RowBinary formats are made of.

/// Appends the low 1, 2, 4 or 8 bytes. Writing all eight and truncating needs neither a branch nor
/// a call to `memcpy`.
#[inline(always)]
pub fn push_integer(out: &mut Vec<u8>, value: i64, bytes: usize) {
    let end = out.len() + bytes;
    out.extend_from_slice(&value.to_le_bytes());
    out.truncate(end);
}

#[inline(always)]
pub fn push_string(out: &mut Vec<u8>, text: &[u8]) {
    push_varint(out, text.len());
    out.extend_from_slice(text);
}

#[inline(always)]
pub fn push_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Returns the varint at the front, and the bytes after it.
pub fn split_varint(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let length = bytes.iter().take(9).position(|byte| *byte < 0x80)? + 1;
    let (digits, rest) = bytes.split_at(length);
    let fold = |value: usize, byte: &u8| value << 7 | usize::from(byte & 0x7F);
    Some((digits.iter().rfold(0, fold), rest))
}
