//! What our scans keep of the kernel's modules: a log of those that came and went.

use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::BuildId;
use crate::base::scan::Scan;
use crate::base::text::Name;
use serde::{Deserialize, Serialize};

/// One build of a module at one place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Module {
    /// As kallsyms has it: `[nf_nat]`.
    pub name: Name,
    pub span: Span<ProcessAddr>,
    pub build_id: Option<BuildId>,
}

/// What a scan found to be different from the one before.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ModuleChange {
    /// The time of the scan before, if the same watcher made it.
    pub after: Option<i64>,
    #[serde(rename = "look")]
    pub scan: Scan,
    pub went: Vec<Module>,
    /// Each with its lines of kallsyms.
    pub came: Vec<(Module, String)>,
}

impl ModuleChange {
    /// What must be added to `log` for it to end with `loaded`. The change has no times or symbols yet.
    pub fn between(log: &[Self], loaded: &[Module]) -> Option<Self> {
        let mut known = Vec::new();
        for change in log {
            known.retain(|module| !change.went.contains(module));
            known.extend(change.came.iter().map(|(module, _)| module.clone()));
        }
        let mut change = Self::default();
        for module in loaded {
            if !known.contains(module) {
                change.came.push((module.clone(), String::new()));
            }
        }
        known.retain(|module| !loaded.contains(module));
        change.went = known;
        if change.came.is_empty() && change.went.is_empty() {
            return None;
        }
        Some(change)
    }
}

/// `/lib/modules/…/nf-nat.ko.xz` or `[nf_nat.ko]` as kallsyms calls it, which is `[nf_nat]`.
pub(crate) fn name_of(path: &Name) -> Name {
    let base = path.base();
    let Some(end) = memchr::memmem::find(&base, b".ko") else {
        return base;
    };
    let mut name = vec![b'['];
    for &byte in &base[..end] {
        match byte {
            b'[' => {}
            b'-' => name.push(b'_'),
            _ => name.push(byte),
        }
    }
    name.push(b']');
    Name::new(name)
}
