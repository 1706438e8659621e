//! Compares the name that one sample got with the truth.

use super::builds::{Build, BuildKind};
use super::perf::{Perf, SimSample, our_time};
use super::story::Story;
use super::world::{BOOTED, Rootfs, SimMapping, World};
use crate::base::id::BuildId;
use crate::base::proof::Proof;
use crate::perfdata::record::FileId;

/// Two times that are this many nanoseconds apart have a certain order, whatever the doubt between the clocks.
const MARGIN: i64 = 20_000_000;

/// The build whose names the resolver gives a sample, and its evidence for that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Named {
    pub build: Build,
    pub proof: Proof,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug)]
pub(super) enum Outcome {
    Right,
    Unnamed,
    MarkedRight,
    MarkedWrong,
    /// The marked name is wrong, in a history that [`Story::is_deceptive`].
    MarkedWrongByDeception,
    /// The plain name is wrong because perf read another file's build ID, and nothing shows that it did.
    ExcusedByMisreadId,
    /// The plain name is wrong because two builds have one ID.
    ExcusedBySharedId,
    /// A fault: the plain name is wrong, with no excuse.
    Wrong,
    /// A fault: stock perf would show another build's names than we do.
    PerfDisagrees,
    /// A fault: the name has the mark, although it can be proven.
    NeedlesslyMarked,
    /// A fault: there is no name, although one can be proven.
    NeedlesslyUnnamed,
}

impl Outcome {
    pub fn is_fault(self) -> bool {
        matches!(
            self,
            Self::Wrong | Self::PerfDisagrees | Self::NeedlesslyMarked | Self::NeedlesslyUnnamed
        )
    }
}

/// One sample, and all that is true of it.
pub(super) struct Case<'a> {
    pub story: &'a Story,
    pub perf: &'a Perf,
    pub sample: &'a SimSample,
    /// The build ID that the recording gives for the sample's mapping.
    pub stated_id: Option<BuildId>,
    /// The last time in the recording, by our clock.
    pub recording_end: i64,
}

impl Case<'_> {
    fn world(&self) -> &World {
        &self.story.world
    }

    pub fn mapping(&self) -> &SimMapping {
        &self.world().mappings[self.sample.mapping]
    }

    /// The build that was running.
    pub fn truth(&self) -> Build {
        self.mapping().build
    }

    /// Judges the resolver's answer. `by_perf` is the build whose names stock perf would show after `inject`.
    pub fn outcome(&self, named: Option<Named>, by_perf: Option<Build>) -> Outcome {
        if by_perf.is_some() && by_perf != named.map(|named| named.build) {
            return Outcome::PerfDisagrees;
        }
        match named {
            Some(named) if named.proof.proves_names() => self.outcome_of_plain_name(named.build),
            Some(named) => self.outcome_of_marked_name(named.build),
            None if self.can_be_proven() => Outcome::NeedlesslyUnnamed,
            None => Outcome::Unnamed,
        }
    }

    fn outcome_of_marked_name(&self, named: Build) -> Outcome {
        if self.can_be_proven() {
            Outcome::NeedlesslyMarked
        } else if named == self.truth() {
            Outcome::MarkedRight
        } else if self.story.is_deceptive() {
            Outcome::MarkedWrongByDeception
        } else {
            Outcome::MarkedWrong
        }
    }

    /// A wrong name is excused only if the history broke an assumption about the world, and left no trace of that.
    fn outcome_of_plain_name(&self, named: Build) -> Outcome {
        if named == self.truth() {
            return Outcome::Right;
        }
        if self.can_be_proven() {
            return Outcome::Wrong;
        }
        if self.is_id_misread() {
            let file_has_named_build = self.world().files[self.mapping().file].build == named;
            if self.was_id_read_outside_its_container() || file_has_named_build {
                return Outcome::ExcusedByMisreadId;
            }
        } else if named.id().is_some() && named.id() == self.truth().id() {
            return Outcome::ExcusedBySharedId;
        }
        Outcome::Wrong
    }

    fn can_be_proven(&self) -> bool {
        self.was_scanned() || self.is_on_disk()
    }

    /// Whether a scan of the sampled process saw this very mapping, at a time that ties it to the record.
    fn was_scanned(&self) -> bool {
        self.scan_times().into_iter().any(|time| {
            self.mapping().seen.contains(&(self.sample.pid, time)) && self.is_tied_by_scan_at(time)
        })
    }

    /// The times of the sampled process's stored scans, and of the resolver's own if the process still runs.
    fn scan_times(&self) -> Vec<i64> {
        let world = self.world();
        let id = self.sample.process.id;
        let mut times = Vec::new();
        if let Some(snapshot) = world.snapshots.get(&id) {
            times.extend(snapshot.scans.iter().map(|scan| scan.time));
        }
        if world
            .processes
            .get(&self.sample.pid)
            .is_some_and(|live| live.id == id)
        {
            times.push(world.now);
        }
        times
    }

    /// A program and its libc stay mapped, so any scan will do. A plugin can be swapped for another at the same address.
    /// Its scan must follow the sample, either while perf still records, or with a file that cannot be another.
    fn is_tied_by_scan_at(&self, time: i64) -> bool {
        if self.truth().kind() != BuildKind::Plugin {
            return true;
        }
        let after_sample = our_time(self.sample.time) + MARGIN;
        if (after_sample..self.recording_end - MARGIN).contains(&time) {
            return true;
        }
        time > after_sample && self.is_unchanged_since_sample() && self.is_file_identified()
    }

    /// Whether the record says which file was mapped: by its inode, or because the file is older than the recording.
    fn is_file_identified(&self) -> bool {
        self.has_inode_on_record()
            || (self.is_unchanged_since(self.perf.started) && !self.is_id_misread())
    }

    /// Whether its inode is on record, and is still at its path on the host, unchanged.
    fn is_on_disk(&self) -> bool {
        let mapping = self.mapping();
        let is_at_path =
            self.world().paths.get(&(Rootfs::Host, mapping.path)) == Some(&mapping.file);
        is_at_path && self.is_unchanged_since_sample() && self.has_inode_on_record()
    }

    fn has_inode_on_record(&self) -> bool {
        matches!(self.sample.record.file, FileId::Inode { .. })
    }

    fn is_unchanged_since_sample(&self) -> bool {
        self.is_unchanged_since(our_time(self.sample.time))
    }

    fn is_unchanged_since(&self, time: i64) -> bool {
        let file = &self.world().files[self.mapping().file];
        file.state.times.changed + MARGIN < BOOTED + time
    }

    fn is_id_misread(&self) -> bool {
        self.stated_id.is_some() && self.stated_id != self.truth().id()
    }

    /// Whether perf synthesized the record when it started, and took the build ID from the host's file at that path.
    fn was_id_read_outside_its_container(&self) -> bool {
        let was_read_at_start = matches!(self.sample.record.file, FileId::Build(_))
            && self.mapping().made < self.perf.started;
        let could_not_enter =
            self.sample.process.root == Rootfs::Container && !self.perf.options.enters;
        was_read_at_start && could_not_enter
    }
}
