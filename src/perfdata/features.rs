//! What a recording says about its events and the machine that made it.

use super::attr::Events;
use super::{Fields, Mode, Raw, kind, padded, put_record};
use crate::id::BuildId;
use crate::text::{Name, printable, until_nul};
use rustc_hash::FxHashMap;

pub(crate) const BUILD_IDS: usize = 2;
pub(crate) const HOSTNAME: usize = 3;
pub(crate) const OS_RELEASE: usize = 4;
pub(crate) const ARCH: usize = 6;
pub(crate) const CPU_COUNTS: usize = 7;
pub(crate) const EVENT_NAMES: usize = 12;
pub(crate) const AUXTRACE_INDEX: usize = 18;
pub(crate) const FOLDER_FORMAT: usize = 24;
pub(crate) const COMPRESSION: usize = 27;

const UPDATE_OF_NAME: u64 = 2;

/// perf's name for the kernel's own code.
pub(crate) const KERNEL: &str = "[kernel.kallsyms]";

#[derive(Clone, Default)]
pub(crate) struct Facts {
    pub events: Events,
    pub hostname: Option<String>,
    pub os_release: Option<String>,
    pub arch: Option<String>,
    /// The build ID of what perf found at each path when the recording ended; `None` if it found several.
    pub build_ids: FxHashMap<Name, Option<BuildId>>,
    pub kernel_build_id: Option<BuildId>,
    /// Whether it holds a hardware trace, whose addresses only perf can decode.
    pub has_trace: bool,
}

fn string(fields: &mut Fields<'_>) -> Option<String> {
    let len = fields.u32()?;
    Some(printable(until_nul(fields.take(len.into())?)).into_owned())
}

pub(crate) fn encode_string(text: &[u8]) -> Vec<u8> {
    let text = padded(text, 64);
    [&(text.len() as u32).to_le_bytes()[..], &text].concat()
}

pub(crate) fn encode_kernel_build_id(id: BuildId) -> Vec<u8> {
    const KERNEL_WITH_SIZE: u16 = 1 | 1 << 15;
    let (mut bytes, mut out) = ([0; 24], Vec::new());
    bytes[..id.as_bytes().len()].copy_from_slice(id.as_bytes());
    bytes[20] = id.as_bytes().len() as u8;
    put_record(&mut out, 0, KERNEL_WITH_SIZE, &[&(-1i32).to_le_bytes(), &bytes, &padded(KERNEL.as_bytes(), 64)]);
    out
}

impl Facts {
    pub const WANTED: [usize; 5] = [BUILD_IDS, HOSTNAME, OS_RELEASE, ARCH, EVENT_NAMES];

    pub fn add_feature(&mut self, feature: usize, bytes: &[u8]) {
        let mut fields = Fields(bytes);
        match feature {
            BUILD_IDS => _ = self.add_build_ids(bytes),
            HOSTNAME => self.hostname = string(&mut fields),
            OS_RELEASE => self.os_release = string(&mut fields),
            ARCH => self.arch = string(&mut fields),
            EVENT_NAMES => _ = self.add_event_names(fields),
            _ => {}
        }
    }

    /// Takes in the records that stand for the header in pipe mode.
    pub fn learn(&mut self, record: Raw<'_>) -> Option<()> {
        let mut body = record.body();
        match record.kind() {
            kind::HEADER_ATTR => {
                // A size of 0 means the first version, of 64 bytes.
                let attr = body.take(body.at(4).u32()?.max(64).into())?;
                self.events.add(attr, body.words());
            }
            kind::HEADER_FEATURE => self.add_feature(usize::try_from(body.u64()?).ok()?, body.0),
            kind::HEADER_BUILD_ID => self.add_build_id(record)?,
            kind::EVENT_UPDATE if body.u64()? == UPDATE_OF_NAME => {
                let index = self.events.with_id(body.u64()?)?;
                self.events.list[index].rename(printable(until_nul(body.0)).into_owned());
            }
            kind::AUXTRACE => self.has_trace = true,
            _ => {}
        }
        Some(())
    }

    /// Names the tracepoints that nothing else has named, from the formats that perf copied out of tracefs.
    pub fn add_tracing_data(&mut self, bytes: &[u8]) -> Option<()> {
        fn text<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
            fields.take(until_nul(fields.0).len() as u64 + 1).map(until_nul)
        }
        fn file<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
            fields.u64().and_then(|size| fields.take(size))
        }
        let mut fields = Fields(bytes.strip_prefix(b"\x17\x08\x44tracing")?);
        // A version, the sizes of a word and a page, two named files, and ftrace's own formats.
        text(&mut fields).and(fields.take(6))?;
        (0..2).try_for_each(|_| text(&mut fields).and(file(&mut fields)).map(drop))?;
        (0..fields.u32()?).try_for_each(|_| file(&mut fields).map(drop))?;
        let mut names = FxHashMap::default();
        for _ in 0..fields.u32()? {
            let system = text(&mut fields).filter(|system| system.len() < 256)?;
            for _ in 0..fields.u32()? {
                let mut lines = crate::text::lines(file(&mut fields)?);
                let mut value = |key: &[u8]| lines.next()?.strip_prefix(key).filter(|value| value.len() < 256);
                let (name, id) = (value(b"name: ")?, printable(value(b"ID: ")?).parse::<u64>().ok()?);
                names.insert(id, format!("{}:{}", printable(system), printable(name)));
            }
        }
        for event in &mut self.events.list {
            if let Some(name) = event.unnamed_tracepoint.and_then(|id| names.get(&id)) {
                event.rename(name.clone());
            }
        }
        Some(())
    }

    fn add_build_ids(&mut self, mut table: &[u8]) -> Option<()> {
        loop {
            let entry = Raw::split(table).next()?;
            self.add_build_id(entry);
            table = &table[entry.0.len()..];
            // Early perf 6.12 wrote zeros after each entry, which its size leaves out.
            table = table.strip_prefix(&[0; 36]).unwrap_or(table);
        }
    }

    fn add_build_id(&mut self, entry: Raw<'_>) -> Option<()> {
        let mut body = entry.body().at(4);
        let bytes = body.array::<24>()?;
        let len = if entry.misc() & 1 << 15 != 0 { usize::from(bytes[20]).min(20) } else { 20 };
        let (id, name) = (BuildId::new(&bytes[..len])?, Name::new(until_nul(body.0)));
        if Mode::of(entry.misc()) == Mode::Kernel
            && (*name == *KERNEL.as_bytes() || name.base().starts_with(b"vmlinux"))
        {
            self.kernel_build_id = Some(id);
        }
        let known = self.build_ids.entry(name).or_insert(Some(id));
        *known = known.filter(|&known| known == id);
        Some(())
    }

    fn add_event_names(&mut self, mut fields: Fields<'_>) -> Option<()> {
        let (count, attr_size) = (fields.u32()?, fields.u32()?);
        for position in 0..count as usize {
            fields.take(attr_size.into())?;
            let (ids, name) = (fields.u32()?, string(&mut fields)?);
            let first_id = Fields(fields.take(8 * u64::from(ids))?).u64();
            let index = first_id.and_then(|id| self.events.with_id(id)).unwrap_or(position);
            self.events.list.get_mut(index)?.rename(name);
        }
        Some(())
    }
}
