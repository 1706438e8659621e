//! The keys of `--sort`. Each is a column of the table, and a field of a row in JSON.

use crate::report::profile::{Location, SampleContext};

/// What a cell shows for a process that is in no container, or in no pod.
const ABSENT: &str = "-";

/// What rows are told apart by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum SortKey {
    Comm,
    Pid,
    Tid,
    /// Its ID
    Container,
    #[value(alias = "container_name", alias = "name")]
    ContainerName,
    Pod,
    #[value(alias = "library")]
    Dso,
    #[value(alias = "sym")]
    Symbol,
    Srcline,
}

impl SortKey {
    /// The heading of its column in a table.
    pub fn heading(self) -> &'static str {
        match self {
            Self::Comm => "Command",
            Self::Pid => "Pid",
            Self::Tid => "Tid",
            Self::Container => "Container",
            Self::ContainerName => "Container Name",
            Self::Pod => "Pod",
            Self::Dso => "Shared Object",
            Self::Symbol => "Symbol",
            Self::Srcline => "Source:Line",
        }
    }

    /// The name of its field in JSON.
    pub fn field(self) -> &'static str {
        match self {
            Self::Comm => "comm",
            Self::Pid => "pid",
            Self::Tid => "tid",
            Self::Container => "container",
            Self::ContainerName => "container_name",
            Self::Pod => "pod",
            Self::Dso => "library",
            Self::Symbol => "symbol",
            Self::Srcline => "srcline",
        }
    }

    /// The cell for this key, if the key is about who was running.
    pub(super) fn context_cell(self, context: &SampleContext) -> Option<String> {
        let cell = match (self, &context.container) {
            (Self::Comm, _) => context.comm.clone(),
            (Self::Pid, _) => (context.pid as i32).to_string(),
            (Self::Tid, _) => (context.tid? as i32).to_string(),
            (Self::Container, Some(container)) => container.short_id(),
            (Self::ContainerName, Some(container)) => {
                container.name.clone().unwrap_or(container.short_id())
            }
            (Self::Container | Self::ContainerName, None) => ABSENT.into(),
            (Self::Pod, _) => context.pod().unwrap_or(ABSENT).into(),
            (Self::Dso | Self::Symbol | Self::Srcline, _) => return None,
        };
        Some(cell)
    }

    /// The cell for this key, if the key is about the code.
    pub(super) fn location_cell(self, location: &Location) -> Option<String> {
        match self {
            Self::Dso => Some(location.library_name().into()),
            Self::Symbol => Some(location.frame.function.clone()),
            Self::Srcline => Some(location.source_line().unwrap_or("??:0".into())),
            _ => None,
        }
    }
}
