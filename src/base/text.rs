//! Text from a target, made safe to show, and small helpers for reading and writing text.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// `bytes` as text on one line, with control characters and invalid UTF-8 written as `\xNN`.
pub(crate) fn printable(bytes: &[u8]) -> Cow<'_, str> {
    match str::from_utf8(bytes) {
        Ok(text) if is_plain(bytes, b' ') => Cow::Borrowed(text),
        _ => Cow::Owned(escape(bytes, is_unsafe_to_show)),
    }
}

/// Whether it holds only printable ASCII and `separator`.
#[inline]
pub(crate) fn is_plain(bytes: &[u8], separator: u8) -> bool {
    // This runs on every symbol name. It has no early exit, so that the compiler vectorizes it.
    bytes.iter().fold(true, |plain, &byte| {
        plain & ((b' '..=b'~').contains(&byte) | (byte == separator))
    })
}

/// Control characters, line separators, direction overrides, and the two characters that XML forbids.
fn is_unsafe_to_show(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Writes invalid UTF-8, and the characters that `needs_escape` picks, as `\xNN` for each byte.
///
/// Stored names have this form, so the standard library's escapes cannot stand in for it: `escape_ascii` also escapes
/// letters such as `é`, and both it and `escape_debug` write `\n` and escape quotes.
fn escape(bytes: &[u8], needs_escape: impl Fn(char) -> bool) -> String {
    let mut out = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if needs_escape(c) {
                push_escaped(&mut out, c.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                out.push(c);
            }
        }
        push_escaped(&mut out, chunk.invalid());
    }
    out
}

fn push_escaped(out: &mut String, bytes: &[u8]) {
    for byte in bytes {
        _ = write!(out, "\\x{byte:02x}");
    }
}

/// Undoes [`escape`] for text whose backslashes were escaped too. `None` if an escape is malformed.
fn unescape(text: &str) -> Option<Vec<u8>> {
    let mut parts = text.split("\\x");
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.as_bytes().split_at_checked(2)?;
        bytes.push(hex(digits)? as u8);
        bytes.extend(rest);
    }
    Some(bytes)
}

/// The lines of a file as people save it: trimmed, without a byte-order mark or blank lines.
pub(crate) fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
    let bytes = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    let ends = memchr::memchr2_iter(b'\n', b'\r', bytes).chain([bytes.len()]);
    let mut start = 0;
    let lines = ends.map(move |end| {
        let line = &bytes[start..end];
        start = end + 1;
        line.trim_ascii()
    });
    lines.filter(|line| !line.is_empty())
}

/// Splits off the first word, and the blanks after it.
pub(crate) fn word(line: &[u8]) -> (&[u8], &[u8]) {
    let end = line
        .iter()
        .position(u8::is_ascii_whitespace)
        .unwrap_or(line.len());
    (&line[..end], line[end..].trim_ascii_start())
}

/// A hexadecimal number in either case, with or without `0x`.
pub(crate) fn hex(word: &[u8]) -> Option<u64> {
    let digits = word
        .strip_prefix(b"0x")
        .or(word.strip_prefix(b"0X"))
        .unwrap_or(word);
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// The bytes before the first NUL.
pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// The part of a path after its last slash.
pub(super) fn base_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
}

/// `word` as a shell would need it typed.
pub(crate) fn shell_word(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    // Quoting fails only for a NUL, which no path or argument can have.
    shlex::try_quote(&word).unwrap_or_default().into_owned()
}

/// A URL as it may be shown: without the user and the password that it may have. Other text stays as it is.
pub(crate) fn without_credentials(url: &str) -> String {
    if let Some((scheme, rest)) = url.split_once("://")
        && let Some(at) = rest.split('/').next().and_then(|host| host.rfind('@'))
    {
        return format!("{scheme}://USER:PASSWORD{}", &rest[at..]);
    }
    url.into()
}

/// `3 samples`, or `1 sample`.
pub(crate) fn count(number: impl TryInto<u64>, noun: &str) -> String {
    match number.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        number if noun.ends_with('s') => format!("{number} {noun}es"),
        number => format!("{number} {noun}s"),
    }
}

/// `part` as a percentage of `whole`, or 0 if that is 0.
pub(crate) fn percent(part: u64, whole: u64) -> f64 {
    if whole == 0 {
        0.0
    } else {
        100.0 * part as f64 / whole as f64
    }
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
        Self::new(base_name(self))
    }

    pub fn without_suffix(&self, suffix: &str) -> Self {
        match self.strip_suffix(suffix.as_bytes()) {
            Some(rest) => Self::new(rest),
            None => self.clone(),
        }
    }
}

impl Deref for Name {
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

/// A name is stored with its backslashes escaped too, so that every byte comes back.
impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&escape(self, |c| c == '\\' || is_unsafe_to_show(c)))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        match unescape(&text) {
            Some(bytes) => Ok(Self::new(bytes)),
            None => Err(D::Error::custom("bad escape")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_shown_on_one_line_and_stored_without_loss() {
        for (bytes, shown, stored) in [
            ("é 'a'".as_bytes(), "é 'a'", "é 'a'"),
            (b"a\nb\x1b", r"a\x0ab\x1b", r"a\x0ab\x1b"),
            (b"\xff\\x41", r"\xff\x41", r"\xff\x5cx41"),
            ("\u{202e}".as_bytes(), r"\xe2\x80\xae", r"\xe2\x80\xae"),
        ] {
            let name = Name::new(bytes);
            assert_eq!(name.to_string(), shown);
            let json = serde_json::to_value(&name).unwrap();
            assert_eq!(json, stored);
            assert_eq!(serde_json::from_value::<Name>(json).unwrap(), name);
        }
        assert_eq!(unescape(r"\x4"), None);
        assert_eq!(unescape(r"\xzz"), None);
    }
}
