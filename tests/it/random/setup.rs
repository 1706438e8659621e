//! All that a seed chooses apart from the workload's steps.

use crate::support::{perfs, runscs};
use fastrand::Rng;

/// How the recording is made, and how it gets our names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// `perfmap-gen perf record`.
    Wrapper,
    /// `perfmap-gen record`.
    Record,
    /// Stock perf records beside `watch`, and `inject` runs at the very end.
    Watch,
    /// `perf record -o - | perfmap-gen inject`.
    Pipe,
    /// `perfmap-gen perf record -o -`.
    WrapperPipe,
    /// Stock perf records, and `inject` runs while the workload lives.
    InjectLive,
    /// Stock perf records, and `inject` runs at the very end.
    InjectLater,
    /// The wrapper's recording is packed at the very end, and unpacked in an empty home.
    Pack,
}

pub const ROUTES: [Route; 8] = [
    Route::Wrapper,
    Route::Record,
    Route::Watch,
    Route::Pipe,
    Route::WrapperPipe,
    Route::InjectLive,
    Route::InjectLater,
    Route::Pack,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Host,
    /// It has its own pids and /tmp, and the host has other builds at its paths.
    Container,
    Gvisor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    /// The recorder starts the workload, and ends with it.
    Launch,
    /// The recorder gets `-p`, and the workload takes steps before and after the recording too.
    Attach,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BuildIds {
    Unique,
    Missing,
    /// Some builds have an ID of their own, and the others have none.
    Mixed,
    /// All libraries have one ID, and all programs another. A test may do that only where it leaves a trace. So the
    /// workload runs on the host and deletes nothing, and each path ends with the mapped file or with a changed one.
    Shared,
}

/// How the JIT lists its code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listing {
    /// After an exec, the new program adds to the map, as CPython does.
    AppendedMap,
    /// After an exec, the new program empties the map, as Node does.
    TruncatedMap,
    Jitdump,
}

#[derive(Debug)]
pub struct Setup {
    pub route: Route,
    pub place: Place,
    pub start: Start,
    pub build_ids: BuildIds,
    pub listing: Listing,
    pub randomizes_addresses: bool,
    pub is_position_independent: bool,
    /// The buffers are tiny, and the recorder is stopped for a while.
    pub loses_records: bool,
    pub perf: String,
    pub runsc: String,
    pub perf_option: &'static str,
    pub inject_mode: &'static str,
}

/// One of the choices. A choice that is listed twice is twice as likely.
pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    // One draw for any number of choices keeps a seed's steps the same with another number of perfs.
    let index = rng.u32(..) as usize % choices.len();
    choices[index].clone()
}

impl Setup {
    pub fn choose(seed: u64, rng: &mut Rng) -> Self {
        use BuildIds::{Missing, Mixed, Shared, Unique};
        use Listing::{AppendedMap, Jitdump, TruncatedMap};
        use Place::{Container, Gvisor, Host};

        // The routes take turns, so that a short range of seeds has them all.
        let route = ROUTES[seed as usize % ROUTES.len()];
        let place = pick(rng, &[Host, Host, Host, Container, Container, Gvisor]);
        let start = match route {
            Route::InjectLive => Start::Attach,
            _ => pick(rng, &[Start::Launch, Start::Attach]),
        };
        let build_ids = match place {
            // A stream's record has gone out before a second build with its ID can leave a trace.
            Host if matches!(route, Route::Pipe | Route::WrapperPipe) => {
                pick(rng, &[Unique, Missing, Mixed])
            }
            Host => pick(rng, &[Unique, Missing, Mixed, Shared]),
            Container | Gvisor => pick(rng, &[Unique, Missing, Mixed]),
        };
        Self {
            route,
            place,
            start,
            build_ids,
            listing: pick(rng, &[AppendedMap, TruncatedMap, Jitdump]),
            // gVisor always randomizes its guests' addresses.
            randomizes_addresses: place == Gvisor || rng.bool(),
            is_position_independent: rng.bool(),
            loses_records: pick(rng, &[true, false, false, false]),
            perf: pick(rng, &perfs()),
            runsc: pick(rng, &runscs()),
            perf_option: pick(rng, &["--buildid-mmap", "--no-buildid-mmap"]),
            inject_mode: pick(rng, &["auto", "auto", "auto", "map"]),
        }
    }

    /// The variables that `run.sh` reads.
    pub fn as_shell(&self) -> String {
        let variables = [
            format!("ROUTE={:?}", self.route),
            format!("PLACE={:?}", self.place),
            format!("START={:?}", self.start),
            format!("LISTING={:?}", self.listing),
            format!("RANDOMIZES_ADDRESSES={}", self.randomizes_addresses),
            format!("LOSES_RECORDS={}", self.loses_records),
            format!("STOCK_PERF='{}'", self.perf),
            format!("RUNSC='{}'", self.runsc),
            format!("PERF_OPTION={}", self.perf_option),
            format!("INJECT_MODE={}", self.inject_mode),
        ];
        variables.join("\n")
    }
}
