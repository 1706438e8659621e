//! What the resolver says about a mapping.

use crate::base::addr::{Address, ProcessAddr, Span, containing};
use crate::base::reason::{Miss, Reason};
use crate::symbols::mapped_binary::MappedBinary;

/// Whether the code at some addresses of a mapping is proven, unproven or unknown.
///
/// The code is proven or unproven as [`MappedBinary::is_proven`] says, and unknown if there is a [`Miss`].
#[derive(Clone)]
pub(crate) struct Resolution {
    pub span: Span<ProcessAddr>,
    pub outcome: Result<MappedBinary, Miss>,
}

impl Resolution {
    /// The same for some of its addresses.
    pub fn part(&self, span: Span<ProcessAddr>) -> Self {
        let distance = span.start.since(self.span.start);
        let outcome = match &self.outcome {
            Ok(binary) => Ok(binary.advanced(distance)),
            Err(miss) => Err(miss.clone()),
        };
        Self { span, outcome }
    }
}

/// The resolutions that together cover one mapping, in address order.
pub(crate) struct Resolutions(pub Vec<Resolution>);

impl Resolutions {
    pub(super) fn one(span: Span<ProcessAddr>, outcome: Result<MappedBinary, Miss>) -> Self {
        Self(vec![Resolution { span, outcome }])
    }

    pub fn containing(&self, addr: ProcessAddr) -> Option<&Resolution> {
        containing(&self.0, addr, |resolution| resolution.span)
    }

    /// The code at `addr`, and how far into it that is.
    pub fn at(&self, addr: ProcessAddr) -> Result<(&MappedBinary, u64), Reason> {
        let resolution = self.containing(addr).ok_or(Reason::NotMapped)?;
        match &resolution.outcome {
            Ok(binary) => Ok((binary, addr.since(resolution.span.start))),
            Err(miss) => Err(miss.reason),
        }
    }

    pub fn binaries(&self) -> impl Iterator<Item = &MappedBinary> + Clone {
        self.0
            .iter()
            .filter_map(|resolution| resolution.outcome.as_ref().ok())
    }
}
