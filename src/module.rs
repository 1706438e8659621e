//! Kernel modules. The kernel writes no record when one comes or goes, so only our looks show that.

use crate::addr::{ProcessAddr, Span};
use crate::history::Look;
use crate::id::BuildId;
use crate::text::Name;
use serde::{Deserialize, Serialize};

/// One build of a module at one place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Module {
    /// As kallsyms has it: `[nf_nat]`.
    pub name: Name,
    pub span: Span<ProcessAddr>,
    pub build_id: Option<BuildId>,
}

/// What a look found to be different from the one before.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ModuleChange {
    /// The time of the look before, if the same watcher made it.
    pub after: Option<i64>,
    pub look: Look,
    pub went: Vec<Module>,
    /// Each with its lines of kallsyms.
    pub came: Vec<(Module, String)>,
}

impl ModuleChange {
    /// What turns `history` into `loaded`, with no times or symbols yet.
    pub fn between(history: &[Self], loaded: &[Module]) -> Option<Self> {
        let mut known = Vec::new();
        for change in history {
            known.retain(|module| !change.went.contains(module));
            known.extend(change.came.iter().map(|(module, _)| module.clone()));
        }
        let new = loaded.iter().filter(|module| !known.contains(module));
        let came: Vec<_> = new.map(|module| (module.clone(), String::new())).collect();
        known.retain(|module| !loaded.contains(module));
        (!came.is_empty() || !known.is_empty()).then(|| Self { went: known, came, ..Self::default() })
    }
}

/// `/lib/modules/…/nf-nat.ko.xz` or `[nf_nat.ko]` as kallsyms calls it.
pub(crate) fn name_of(path: &Name) -> Name {
    let base = path.base();
    let Some(end) = memchr::memmem::find(&base, b".ko") else { return base };
    let stem = base[..end].iter().filter(|&&byte| byte != b'[').map(|&byte| if byte == b'-' { b'_' } else { byte });
    Name::new([b'['].into_iter().chain(stem).chain([b']']).collect::<Vec<_>>())
}
