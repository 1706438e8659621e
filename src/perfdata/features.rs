//! What a recording says about its events and the machine that made it.
//!
//! A file has that in its header's feature sections. In pipe mode the same sections come as records.

use super::attr::Events;
use super::command_line::NotedOptions;
use super::fields::{Fields, padded};
use super::raw::{CpuMode, RawRecord, kind, misc, put_record};
use super::tracing_data::tracepoints;
use crate::base::id::BuildId;
use crate::base::text::{Name, printable, until_nul};
use perf_event_open_sys::bindings::PERF_ATTR_SIZE_VER0;
use rustc_hash::FxHashMap;

// The numbers of the feature sections.
pub(crate) const TRACING_DATA: usize = 1;
pub(crate) const BUILD_IDS: usize = 2;
pub(crate) const HOSTNAME: usize = 3;
pub(crate) const OS_RELEASE: usize = 4;
pub(crate) const VERSION: usize = 5;
pub(crate) const ARCH: usize = 6;
pub(crate) const CPU_COUNTS: usize = 7;
const COMMAND_LINE: usize = 11;
pub(crate) const EVENT_NAMES: usize = 12;
pub(crate) const AUXTRACE_INDEX: usize = 18;
pub(crate) const DIRECTORY_FORMAT: usize = 24;
pub(crate) const BPF_PROGRAMS: usize = 25;
pub(crate) const BPF_TYPES: usize = 26;
pub(crate) const COMPRESSION: usize = 27;
const CLOCK_DATA: usize = 29;

/// perf's name for the kernel's own code.
pub(crate) const KERNEL: &str = "[kernel.kallsyms]";

/// What our own recorder puts before its version, where perf puts only a number.
pub(crate) const OUR_RECORDER: &str = "perfmap-gen ";

/// The type of an EVENT_UPDATE record that gives an event its name.
const EVENT_UPDATE_NAME: u64 = 2;
/// perf pads the strings in its header to a multiple of this.
const NAME_ALIGN: usize = 64;

// An entry in the table of build IDs is a record's header, a pid, a field for the ID, and a path.
// The byte after the longest ID has the size of this one.
const PID_SIZE: usize = 4;
const HOST_PID: i32 = -1;
const ID_FIELD_SIZE: usize = 24;
pub(super) const MAX_BUILD_ID_SIZE: usize = 20;
/// Early perf 6.12 wrote these zeros after each entry, and left them out of its size.
const STRAY_ZEROS: [u8; 36] = [0; 36];

#[derive(Clone, Default)]
pub(crate) struct RecordingInfo {
    pub events: Events,
    pub hostname: Option<String>,
    pub os_release: Option<String>,
    pub arch: Option<String>,
    pub(super) perf_version: Option<String>,
    /// Whether `perfmap-gen record` made it, and has added the callers that its call chains skipped.
    pub is_from_our_recorder: bool,
    pub(super) options: NotedOptions,
    /// The build ID of what perf found at each path when the recording ended; `None` if it found several.
    pub build_ids: FxHashMap<Name, Option<BuildId>>,
    pub kernel_build_id: Option<BuildId>,
    /// Whether it holds a hardware trace, whose addresses only perf can decode.
    pub has_trace: bool,
    /// The IDs of the cgroups whose paths it lists.
    pub cgroups: Vec<u64>,
    /// How far the wall clock was ahead of the recording's. perf notes that with `-k`.
    pub wall_offset: Option<i64>,
}

fn take_string(fields: &mut Fields<'_>) -> Option<String> {
    let len = fields.u32()?;
    let text = until_nul(fields.take(len.into())?);
    Some(printable(text).into_owned())
}

fn take_strings(fields: &mut Fields<'_>) -> Option<Vec<String>> {
    let count = fields.u32()?;
    (0..count).map(|_| take_string(fields)).collect()
}

fn wall_offset(mut fields: Fields<'_>) -> Option<i64> {
    let version = fields.u32()?;
    let _clock = fields.u32()?;
    let wall = fields.u64()?;
    let recorded = fields.u64()?;
    if version != 1 {
        return None;
    }
    wall.checked_signed_diff(recorded)
}

pub(crate) fn encode_string(text: &[u8]) -> Vec<u8> {
    let text = padded(text, NAME_ALIGN);
    [&(text.len() as u32).to_le_bytes()[..], &text].concat()
}

/// An entry for the table of build IDs.
pub(crate) fn encode_build_id(mode: CpuMode, id: BuildId, path: &[u8]) -> Vec<u8> {
    let id = id.as_bytes();
    let mut id_field = [0; ID_FIELD_SIZE];
    id_field[..id.len()].copy_from_slice(id);
    id_field[MAX_BUILD_ID_SIZE] = id.len() as u8;
    let mut entry = Vec::new();
    put_record(
        &mut entry,
        0,
        misc::BUILD_ID_SIZE | mode.to_misc(),
        &[
            &HOST_PID.to_le_bytes(),
            &id_field,
            &padded(path, NAME_ALIGN),
        ],
    );
    entry
}

fn id_of_entry(entry: RawRecord<'_>) -> Option<BuildId> {
    let field = entry.body().at(PID_SIZE).array::<ID_FIELD_SIZE>()?;
    let mut size = MAX_BUILD_ID_SIZE;
    if entry.misc() & misc::BUILD_ID_SIZE != 0 {
        size = size.min(field[MAX_BUILD_ID_SIZE].into());
    }
    BuildId::new(&field[..size])
}

fn path_of_entry(entry: RawRecord<'_>) -> Name {
    Name::new(until_nul(entry.body().at(PID_SIZE + ID_FIELD_SIZE).0))
}

/// A table of build IDs without the programs and libraries whose paths are not `wanted`.
/// `None` if the table is not plainly one entry after another.
pub(crate) fn retain_build_ids(table: &[u8], wanted: impl Fn(&Name) -> bool) -> Option<Vec<u8>> {
    let size_of_entries: usize = RawRecord::split(table).map(|entry| entry.0.len()).sum();
    if size_of_entries != table.len() {
        return None;
    }
    let mut kept = Vec::new();
    for entry in RawRecord::split(table) {
        if CpuMode::of(entry.misc()) != CpuMode::User || wanted(&path_of_entry(entry)) {
            kept.extend(entry.0);
        }
    }
    Some(kept)
}

impl RecordingInfo {
    /// The features that [`Self::add_feature`] has a use for.
    pub const WANTED: [usize; 9] = [
        VERSION,
        COMMAND_LINE,
        TRACING_DATA,
        BUILD_IDS,
        HOSTNAME,
        OS_RELEASE,
        ARCH,
        EVENT_NAMES,
        CLOCK_DATA,
    ];

    /// Whether perf was told to record in a way that may miss a mapping. perf 7.3 leaves its arguments out of the
    /// header, so its events are asked too. Only perf's can be judged so.
    pub fn misses_mappings(&self) -> bool {
        let mut events = self.events.list.iter();
        self.options.miss_mappings
            || (self.perf_version.is_some() && events.any(|event| event.misses_mappings))
    }

    /// Takes in as much of a feature section as is intact.
    pub fn add_feature(&mut self, feature: usize, bytes: &[u8]) {
        let mut fields = Fields(bytes);
        match feature {
            TRACING_DATA => _ = self.add_tracing_data(bytes),
            BUILD_IDS => self.add_build_ids(bytes),
            HOSTNAME => self.hostname = take_string(&mut fields),
            OS_RELEASE => self.os_release = take_string(&mut fields),
            VERSION => match take_string(&mut fields) {
                Some(ours) if ours.starts_with(OUR_RECORDER) => self.is_from_our_recorder = true,
                version => self.perf_version = version,
            },
            // The sections come in the order of their numbers, so the version is known by now.
            COMMAND_LINE => {
                let words = take_strings(&mut fields).unwrap_or_default();
                self.options = NotedOptions::of(&words, self.perf_version.as_deref());
            }
            ARCH => self.arch = take_string(&mut fields),
            EVENT_NAMES => _ = self.add_event_names(fields),
            CLOCK_DATA => self.wall_offset = wall_offset(fields),
            _ => {}
        }
    }

    /// Takes in a record that describes the recording, such as those that stand for the header in pipe mode.
    /// `None` if it is damaged.
    pub fn learn(&mut self, record: RawRecord<'_>) -> Option<()> {
        let mut body = record.body();
        match record.kind() {
            kind::HEADER_ATTR => {
                // The second field of an attribute is its size, which is 0 in the first version. Its IDs follow it.
                let size = body.at(4).u32()?.max(PERF_ATTR_SIZE_VER0);
                let attr = body.take(size.into())?;
                self.events.add(attr, body.words());
            }
            kind::HEADER_FEATURE => {
                let feature = usize::try_from(body.u64()?).ok()?;
                self.add_feature(feature, body.0);
            }
            kind::HEADER_BUILD_ID => self.add_build_id(record)?,
            kind::EVENT_UPDATE => self.update_event(body)?,
            kind::AUXTRACE => self.has_trace = true,
            kind::CGROUP => self.cgroups.push(body.u64()?),
            _ => {}
        }
        Some(())
    }

    fn update_event(&mut self, mut body: Fields<'_>) -> Option<()> {
        if body.u64()? == EVENT_UPDATE_NAME {
            let index = self.events.with_id(body.u64()?)?;
            let name = printable(until_nul(body.0)).into_owned();
            self.events.list[index].rename(name);
        }
        Some(())
    }

    /// Takes in the formats that perf copied out of tracefs. They name the tracepoints that nothing else has named.
    pub fn add_tracing_data(&mut self, bytes: &[u8]) -> Option<()> {
        let tracepoints = tracepoints(bytes)?;
        for event in &mut self.events.list {
            let Some(tracepoint) = event.tracepoint.and_then(|id| tracepoints.get(&id)) else {
                continue;
            };
            event.named_tasks = Some(tracepoint.named_tasks.clone());
            if !event.is_named {
                event.rename(tracepoint.name.clone());
            }
        }
        Some(())
    }

    fn add_build_ids(&mut self, mut table: &[u8]) {
        while let Some(entry) = RawRecord::split(table).next() {
            self.add_build_id(entry);
            table = &table[entry.0.len()..];
            table = table.strip_prefix(&STRAY_ZEROS).unwrap_or(table);
        }
    }

    fn add_build_id(&mut self, entry: RawRecord<'_>) -> Option<()> {
        let id = id_of_entry(entry)?;
        let path = path_of_entry(entry);
        if CpuMode::of(entry.misc()) == CpuMode::Kernel
            && (*path == *KERNEL.as_bytes() || path.base().starts_with(b"vmlinux"))
        {
            self.kernel_build_id = Some(id);
        }
        let known = self.build_ids.entry(path).or_insert(Some(id));
        if *known != Some(id) {
            *known = None;
        }
        Some(())
    }

    fn add_event_names(&mut self, mut fields: Fields<'_>) -> Option<()> {
        let event_count = fields.u32()?;
        let attr_size = fields.u32()?;
        for position in 0..event_count as usize {
            let _attr = fields.take(attr_size.into())?;
            let id_count = fields.u32()?;
            let name = take_string(&mut fields)?;
            let first_id = Fields(fields.take(8 * u64::from(id_count))?).u64();
            let index = first_id.and_then(|id| self.events.with_id(id));
            let event = self.events.list.get_mut(index.unwrap_or(position))?;
            event.rename(name);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(byte: u8) -> BuildId {
        BuildId::new(&[byte; 16]).unwrap()
    }

    #[test]
    fn a_path_with_two_build_ids_has_none() {
        let table = [
            encode_build_id(CpuMode::Kernel, id(1), KERNEL.as_bytes()),
            encode_build_id(CpuMode::User, id(2), b"/once"),
            STRAY_ZEROS.to_vec(),
            encode_build_id(CpuMode::User, id(3), b"/twice"),
            encode_build_id(CpuMode::User, id(4), b"/twice"),
        ];
        let mut info = RecordingInfo::default();
        info.add_feature(BUILD_IDS, &table.concat());
        assert_eq!(info.kernel_build_id, Some(id(1)));
        assert_eq!(info.build_ids[&Name::new("/once")], Some(id(2)));
        assert_eq!(info.build_ids[&Name::new("/twice")], None);
    }
}
