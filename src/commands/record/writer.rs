//! Writes an ordinary perf.data file that is readable at every moment, even if we are killed.

use super::sampler::OpenedEvent;
use crate::base::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::base::id::{Boot, Pid, Stamp};
use crate::base::text::Name;
use crate::capture::env::Env;
use crate::perfdata::attr::Event;
use crate::perfdata::features::{self, KERNEL, encode_build_id, encode_string};
use crate::perfdata::header::Header;
use crate::perfdata::record::{self, Mmap};
use crate::perfdata::{CpuMode, kind, pair, put_record, words};
use crate::proc::{Process, boot, modules};
use crate::store::Store;
use crate::symbols::kallsyms;
use crate::sys::atomic::AtomicFile;
use crate::sys::bpf;
use crate::sys::perf_event::online_cpus;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

/// perf gives the kernel's mappings the pid -1.
const KERNEL_PID: Pid = Pid::MAX;

pub(super) struct RecordingWriter {
    file: File,
    header: Header,
    /// Zeros for the `sample_id` fields that end each synthesized record. To perf, time 0 means "from the start".
    trailer: Vec<u8>,
}

impl RecordingWriter {
    /// An earlier recording at `path` becomes `path.old`, as with perf.
    pub fn create(path: &Path, events: &[OpenedEvent]) -> io::Result<Self> {
        let mut atomic_file = AtomicFile::beside(path)?;
        let mut writer = Self::start(&mut atomic_file, events)?;
        // An empty round makes the file a valid recording before it gets its name.
        writer.append(&mut Vec::new())?;
        if path.is_file() {
            std::fs::rename(path, path.with_added_extension("old"))?;
        }
        atomic_file.replace(path)?;
        Ok(writer)
    }

    /// Writes the start of a recording to a file that has no name yet.
    pub fn start(file: &mut AtomicFile, events: &[OpenedEvent]) -> io::Result<Self> {
        let events: Vec<_> = events
            .iter()
            .map(|event| (event.attr_in_file.as_bytes(), event.ids.clone()))
            .collect();
        let (header, start) = Header::start(&events);
        file.file().write_all(&start)?;
        let trailer_size = match events.first() {
            Some((attr, _)) => Event::parse(attr).trailer_size(),
            None => 0,
        };
        Ok(Self {
            file: file.file().try_clone()?,
            header,
            trailer: vec![0; trailer_size],
        })
    }

    /// Writes `records` as one round, and clears them. The header comes last, so that it never claims more data than
    /// is there.
    pub fn append(&mut self, records: &mut Vec<u8>) -> io::Result<()> {
        put_record(records, kind::FINISHED_ROUND, 0, &[]);
        self.file.write_all_at(records, self.header.data.end.0)?;
        self.header.data.end = self.header.data.end.plus(records.len() as u64);
        records.clear();
        self.write_header()
    }

    /// Whether the file still has this name. Another recording may have taken it.
    pub fn is_at(&self, path: &Path) -> bool {
        match (self.file.metadata(), path.metadata()) {
            (Ok(ours), Ok(named)) => Stamp::from(&ours).inode == Stamp::from(&named).inode,
            _ => false,
        }
    }

    fn write_header(&self) -> io::Result<()> {
        self.file.write_all_at(&self.header.encode(), 0)
    }

    /// Synthesizes the records for a process that is running already.
    /// `with_data` adds the mappings of files that hold no code.
    pub fn describe_process(&self, process: &Process, with_data: bool, out: &mut Vec<u8>) {
        let pid = process.id.pid;
        for (tid, comm) in process.threads() {
            record::write_comm(out, pid, tid, &comm, &self.trailer);
        }
        for mapping in process.mappings().unwrap_or_default() {
            let is_file = mapping.inode.number != 0;
            if mapping.executable || (with_data && is_file) {
                Mmap::of_mapping(&mapping, pid, &self.trailer).write(out);
            }
        }
    }

    /// Synthesizes the record with which perf gives the total of all that was lost.
    pub fn describe_losses(&self, total: u64, out: &mut Vec<u8>) {
        put_record(
            out,
            kind::LOST_SAMPLES,
            0,
            &[&words(&[total]), &self.trailer],
        );
    }

    /// Synthesizes the records for the kernel, its modules and its BPF programs.
    pub fn describe_kernel(&self, env: &Env, boot: &Boot, out: &mut Vec<u8>) {
        let kallsyms = read_kallsyms(env, boot).unwrap_or_default();
        let (symbol, start) = boot.kernel_base().unwrap_or(("_text", ProcessAddr(0)));
        let end = end_of_kernel_text(&kallsyms).unwrap_or(start);
        // perf relocates the kernel by the symbol that ends the name, and takes the offset for that symbol's address.
        let name = format!("{KERNEL}{symbol}");
        self.describe_kernel_mapping(Span { start, end }, FileOffset(start.0), name, out);

        for module in modules::loaded(&env.proc) {
            self.describe_kernel_mapping(module.span, FileOffset(0), module.name.to_string(), out);
        }
        for (span, name) in bpf::programs() {
            record::write_bpf_symbol(out, span, name.as_bytes(), &self.trailer);
        }
    }

    fn describe_kernel_mapping(
        &self,
        span: Span<ProcessAddr>,
        offset: FileOffset,
        name: String,
        out: &mut Vec<u8>,
    ) {
        let name = Name::new(name);
        Mmap::new(
            KERNEL_PID,
            CpuMode::Kernel,
            span,
            offset,
            name,
            &self.trailer,
        )
        .write(out);
    }

    /// Writes the feature sections, which follow the data and describe the machine.
    pub fn finish(mut self, boot: &Boot) -> io::Result<()> {
        let mut sections = Vec::new();
        if let Some(id) = boot.kernel_build_id {
            let build_ids = encode_build_id(CpuMode::Kernel, id, KERNEL.as_bytes());
            sections.push((features::BUILD_IDS, build_ids));
        }
        let cpus = online_cpus();
        let version = [features::OUR_RECORDER, env!("CARGO_PKG_VERSION")].concat();
        for (feature, text) in [
            (features::HOSTNAME, &*boot::hostname()),
            (features::OS_RELEASE, &*boot.os_release),
            (features::VERSION, &version),
            (features::ARCH, std::env::consts::ARCH),
        ] {
            sections.push((feature, encode_string(text.as_bytes())));
        }
        let cpus_available = cpus.last().map_or(1, |last| last + 1);
        let cpu_counts = pair(cpus_available, cpus.len() as u32);
        sections.push((features::CPU_COUNTS, words(&[cpu_counts])));

        let encoded = self.header.finish(&sections);
        self.file.write_all_at(&encoded, self.header.data.end.0)?;
        self.write_header()
    }
}

fn read_kallsyms(env: &Env, boot: &Boot) -> Option<Vec<u8>> {
    // The store's copy is a hundred times quicker to read than the kernel's.
    if env.save_kallsyms().is_ok()
        && let Ok(store) = env.store()
        && let Some(stored) = Store::kallsyms(&store.boot_directory())
    {
        return Some(stored);
    }
    // Without the kernel's base, the addresses in its list are hidden from us.
    boot.kernel_base()?;
    env.proc.read("kallsyms").ok()
}

/// The address of `_etext`, found without parsing the other lines.
fn end_of_kernel_text(kallsyms: &[u8]) -> Option<ProcessAddr> {
    const END_OF_LINE: &[u8] = b" _etext\n";
    let found = memchr::memmem::find(kallsyms, END_OF_LINE)?;
    let line_start = memchr::memrchr(b'\n', &kallsyms[..found]).map_or(0, |newline| newline + 1);
    let line_end = found + END_OF_LINE.len() - 1;
    let line = kallsyms::parse_line(&kallsyms[line_start..line_end])?;
    Some(ProcessAddr(line.addr.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_s_text_ends_at_etext() {
        for (kallsyms, end) in [
            (
                "10 T _text\n20 T not_etext\n30 T _etext\n40 D x\n",
                Some(0x30),
            ),
            ("30 T _etext\n", Some(0x30)),
            ("10 T _text\n", None),
        ] {
            let found = end_of_kernel_text(kallsyms.as_bytes());
            assert_eq!(found, end.map(ProcessAddr), "{kallsyms}");
        }
    }
}
