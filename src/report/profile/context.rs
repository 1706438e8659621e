//! What a profile keeps of a sample besides its frames.

use crate::base::id::{Container, Pid};

/// The event that was sampled, and the thread that was running.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct SampleContext {
    /// An index into the profile's events.
    pub event: usize,
    pub pid: Pid,
    /// This is `None` unless the report tells threads apart.
    pub tid: Option<Pid>,
    pub comm: String,
    /// The path of the process's program.
    pub program: Option<String>,
    pub container: Option<Container>,
}

impl SampleContext {
    pub fn container_id(&self) -> Option<&str> {
        Some(&self.container.as_ref()?.id)
    }

    pub fn container_name(&self) -> Option<&str> {
        self.container.as_ref()?.name.as_deref()
    }

    pub fn pod(&self) -> Option<&str> {
        self.container.as_ref()?.pod.as_deref()
    }
}
