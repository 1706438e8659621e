//! Which distribution and package a binary is from, and so where its debug file is to be had.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Deref;

/// The public debuginfod server of each distribution, by its `ID` in os-release. A target's own files name servers
/// too, but a target must not choose whom we call.
const SERVERS: [(&str, &str); 6] = [
    ("arch", "https://debuginfod.archlinux.org"),
    ("centos", "https://debuginfod.centos.org"),
    ("debian", "https://debuginfod.debian.net"),
    ("fedora", "https://debuginfod.fedoraproject.org"),
    ("opensuse-tumbleweed", "https://debuginfod.opensuse.org"),
    ("ubuntu", "https://debuginfod.ubuntu.com"),
];

/// A name or a version from a target's files. It goes into commands that we print, so it has nothing that a shell or
/// a package manager would take for anything else.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Word(String);

impl Word {
    const LONGEST: usize = 128;

    pub fn new(bytes: &[u8]) -> Option<Self> {
        let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"+-.:_~^".contains(byte);
        if !bytes.first()?.is_ascii_alphanumeric()
            || bytes.len() > Self::LONGEST
            || !bytes.iter().all(is_allowed)
        {
            return None;
        }
        Some(Self(String::from_utf8_lossy(bytes).into()))
    }
}

impl TryFrom<String> for Word {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::new(text.as_bytes()).ok_or("it is not the name or version of a package")
    }
}

impl Deref for Word {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Distribution {
    /// Its `ID` in os-release, such as `debian`.
    pub id: Word,
    pub version: Option<Word>,
}

impl Distribution {
    pub fn debuginfod_server(&self) -> Option<&'static str> {
        let (_, server) = SERVERS.iter().find(|(id, _)| *id == &*self.id)?;
        Some(server)
    }
}

impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.version {
            Some(version) => write!(f, "{} {version}", self.id),
            None => write!(f, "{}", self.id),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PackageFormat {
    Deb,
    Apk,
    Rpm,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Package {
    pub format: PackageFormat,
    pub name: Word,
    pub version: Word,
    /// The package that has its debug files, by the distribution's custom.
    pub debug_package: Option<Word>,
}

/// What is known of where a binary comes from. It is empty for one that no distribution has built.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Packaging {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distribution: Option<Distribution>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub package: Option<Package>,
    /// Whether a recording's own names are all that there is of the binary here. A debug file is of no use then.
    #[serde(skip)]
    pub is_binary_missing: bool,
}

impl Packaging {
    pub fn new(distribution: Option<Distribution>, package: Option<Package>) -> Self {
        Self {
            distribution,
            package,
            is_binary_missing: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.distribution.is_none() && self.package.is_none()
    }

    pub fn debuginfod_server(&self) -> Option<&'static str> {
        self.distribution.as_ref()?.debuginfod_server()
    }

    /// `package zlib1g 1:1.2.13 of debian 12, debug package zlib1g-dbgsym`, as far as that is known.
    pub fn description(&self) -> Option<String> {
        let Some(package) = &self.package else {
            return Some(format!("from {}", self.distribution.as_ref()?));
        };
        let mut text = format!("package {} {}", package.name, package.version);
        if let Some(distribution) = &self.distribution {
            text += &format!(" of {distribution}");
        }
        if let Some(debug_package) = &package.debug_package {
            text += &format!(", debug package {debug_package}");
        }
        Some(text)
    }

    /// The description as it follows a line about the binary, or nothing.
    pub fn in_parentheses(&self) -> String {
        match self.description() {
            Some(description) => format!(" ({description})"),
            None => String::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_safe_to_paste_into_a_shell() {
        for good in [
            "libstdc++6",
            "1:1.2.13.dfsg-1",
            "252.38-1~deb12u1",
            "x86_64",
        ] {
            assert_eq!(Word::new(good.as_bytes()).as_deref(), Some(good));
        }
        let long = "a".repeat(129);
        for bad in ["", "-o", "~root", "a b", "a;b", "$(a)", "a/b", "a\n", &long] {
            assert_eq!(Word::new(bad.as_bytes()), None, "{bad}");
            assert!(serde_json::from_value::<Word>(bad.into()).is_err());
        }
    }
}
