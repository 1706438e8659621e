//! Where in a function the frame pointer leads to its caller. A recording carries this, so that its call chains can
//! be checked without the binaries.

use serde::{Deserialize, Serialize};

/// What a call chain finds in a function that is at some instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum FrameState {
    /// The frame pointer is the function's own, so the chain's next address is its caller's.
    Made,
    /// The register has an outer function's frame pointer, or any other value. The chain skips a caller or invents one.
    Missing,
    /// On arm64, the frame pointer is still the caller's and the return address is in the link register.
    InLinkRegister,
    /// The function starts a program or a thread, so the stack is whole.
    Outermost,
    #[serde(other)]
    Unknown,
}

/// The state from each offset in a function on, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct FrameLayout(Vec<(u64, FrameState)>);

impl FrameLayout {
    /// A hostile table could change the state at every byte. After this many changes, it is unknown.
    const MOST_CHANGES: usize = 4096;

    pub fn throughout(state: FrameState) -> Self {
        let mut layout = Self::default();
        layout.set_from(0, state);
        layout
    }

    /// Whether the state is unknown everywhere.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn changes(&self) -> &[(u64, FrameState)] {
        &self.0
    }

    pub fn at(&self, offset: u64) -> FrameState {
        let after = self.0.partition_point(|&(from, _)| from <= offset);
        match self.0[..after].last() {
            Some(&(_, state)) => state,
            None => FrameState::Unknown,
        }
    }

    /// Sets the state from `offset` to the function's end.
    pub fn set_from(&mut self, offset: u64, mut state: FrameState) {
        let before = self.0.partition_point(|&(from, _)| from < offset);
        self.0.truncate(before);
        if before >= Self::MOST_CHANGES {
            state = FrameState::Unknown;
        }
        if self.at(offset) != state {
            self.0.push((offset, state));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FrameState::*;
    use super::*;

    #[test]
    fn only_changes_are_kept_and_a_later_one_replaces_what_it_covers() {
        let mut layout = FrameLayout::throughout(Unknown);
        assert!(layout.is_empty());
        for (offset, state) in [(2, Missing), (3, Missing), (4, Outermost), (4, Made)] {
            layout.set_from(offset, state);
        }
        assert_eq!(layout.changes(), [(2, Missing), (4, Made)]);
        let states = [1, 2, 3, 4, 99].map(|offset| layout.at(offset));
        assert_eq!(states, [Unknown, Missing, Missing, Made, Made]);
    }

    #[test]
    fn the_state_is_unknown_past_the_limit_and_for_a_later_release_s_word() {
        let mut layout = FrameLayout::default();
        for offset in 0..10_000 {
            layout.set_from(offset, [Made, Missing][offset as usize % 2]);
        }
        assert_eq!(layout.changes().len(), FrameLayout::MOST_CHANGES + 1);
        assert_eq!(layout.at(9_000), Unknown);
        let stored: FrameLayout = serde_json::from_str(r#"[[0,"made"],[4,"new"]]"#).unwrap();
        assert_eq!(stored.changes(), [(0, Made), (4, Unknown)]);
    }
}
