//! Text from a target, made safe to show.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// `bytes` as text on one line, with control characters and invalid UTF-8 written as `\xNN`.
pub(crate) fn printable(bytes: &[u8]) -> Cow<'_, str> {
    match std::str::from_utf8(bytes) {
        Ok(text) if is_plain(bytes, b' ') => Cow::Borrowed(text),
        _ => Cow::Owned(escape(bytes, false)),
    }
}

/// Whether it holds only printable ASCII and `separator`.
#[inline]
pub(crate) fn is_plain(bytes: &[u8], separator: u8) -> bool {
    // No early exit, so that it vectorizes: this runs on every symbol name.
    bytes.iter().fold(true, |plain, &byte| plain & ((b' '..=b'~').contains(&byte) | (byte == separator)))
}

fn escape(bytes: &[u8], backslashes: bool) -> String {
    fn hex(out: &mut String, bytes: &[u8]) {
        bytes.iter().for_each(|byte| _ = write!(out, "\\x{byte:02x}"));
    }
    let mut out = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            // Line separators, direction overrides, and the two characters that XML forbids.
            let unruly = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
            if c.is_control() || unruly || (backslashes && c == '\\') {
                hex(&mut out, c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                out.push(c);
            }
        }
        hex(&mut out, chunk.invalid());
    }
    out
}

/// The lines of a file as people save it: trimmed, without a byte-order mark or blank lines.
pub(crate) fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let (mut start, ends) = (0, memchr::memchr2_iter(b'\n', b'\r', bytes).chain([bytes.len()]));
    let lines = ends.map(move |end| &bytes[std::mem::replace(&mut start, end + 1)..end]);
    lines.map(<[u8]>::trim_ascii).filter(|line| !line.is_empty())
}

/// Splits off the first word, and the blanks after it.
pub(crate) fn word(line: &[u8]) -> (&[u8], &[u8]) {
    let end = line.iter().position(u8::is_ascii_whitespace).unwrap_or(line.len());
    (&line[..end], line[end..].trim_ascii_start())
}

/// A hexadecimal number in either case, with or without `0x`.
pub(crate) fn hex(word: &[u8]) -> Option<u64> {
    let digits = word.strip_prefix(b"0x").or(word.strip_prefix(b"0X")).unwrap_or(word);
    u64::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()
}

/// The bytes before the first NUL.
pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// `word` as a shell would need it typed.
pub(crate) fn shell_word(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    if word.chars().all(|c| c.is_alphanumeric() || "/._-+:,=@".contains(c)) {
        return word.into_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

/// `3 samples`, or `1 sample`.
pub(crate) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number if noun.ends_with('s') => format!("{number} {noun}es"),
        number => format!("{number} {noun}s"),
    }
}

/// `part` as a percentage of `whole`; 0 of nothing.
pub(crate) fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 { 0.0 } else { 100.0 * part as f64 / whole as f64 }
}

/// A path or comm from a target: any bytes, always shown escaped.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Name(Arc<[u8]>);

impl Name {
    pub fn new(bytes: impl AsRef<[u8]>) -> Self {
        Self(bytes.as_ref().into())
    }

    pub fn of_path(path: &Path) -> Self {
        Self::new(path.as_os_str().as_bytes())
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// The part after the last slash.
    pub fn base(&self) -> Self {
        Self::new(self.rsplit(|&byte| byte == b'/').next().unwrap_or_default())
    }

    pub fn without_suffix(&self, suffix: &str) -> Self {
        self.strip_suffix(suffix.as_bytes()).map_or_else(|| self.clone(), Self::new)
    }
}

impl std::ops::Deref for Name {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&printable(self))
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Stored with backslashes escaped too, so that every byte comes back.
impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&escape(self, true))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let mut parts = text.split("\\x");
        let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
        for part in parts {
            let (code, rest) = part.as_bytes().split_at_checked(2).unwrap_or_default();
            bytes.push(hex(code).ok_or_else(|| serde::de::Error::custom("bad escape"))? as u8);
            bytes.extend(rest);
        }
        Ok(Self::new(bytes))
    }
}
