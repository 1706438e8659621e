//! An ordinary perf.data file that is readable at every moment.

use crate::addr::{Address, FileOffset, ProcessAddr, Span};
use crate::env::Env;
use crate::id::{Boot, Pid};
use crate::perfdata::attr::Event;
use crate::perfdata::features::{self, KERNEL};
use crate::perfdata::header::Header;
use crate::perfdata::record::{self, Mmap};
use crate::perfdata::{Mode, kind, pair, put_record, words};
use crate::process::Process;
use crate::process::{boot, modules};
use crate::store::Store;
use crate::symbols::kallsyms;
use crate::sys::atomic::Draft;
use crate::sys::bpf;
use crate::sys::perf_event::{Attr, online_cpus};
use crate::text::Name;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(super) struct Writer {
    file: File,
    header: Header,
    /// Zeros in place of the fields that end each record: time 0 means "from the start".
    trailer: Vec<u8>,
}

impl Writer {
    /// An earlier recording at `path` becomes `path.old`, as with perf.
    pub fn create(path: &Path, events: &[(Attr, Vec<u64>)]) -> io::Result<Self> {
        let events: Vec<_> = events.iter().map(|(attr, ids)| (attr.as_bytes(), ids.clone())).collect();
        let ((header, start), mut draft) = (Header::start(&events), Draft::beside(path)?);
        draft.file().write_all(&start)?;
        let trailer = vec![0; events.first().map_or(0, |(attr, _)| Event::parse(attr).trailer_size())];
        let mut writer = Self { file: draft.file().try_clone()?, header, trailer };
        writer.append(&mut Vec::new())?;
        if path.is_file() {
            std::fs::rename(path, path.with_added_extension("old"))?;
        }
        draft.replace(path).map(|()| writer)
    }

    /// Writes `records` as one round, and then the header, so that it never claims more than is there.
    pub fn append(&mut self, records: &mut Vec<u8>) -> io::Result<()> {
        put_record(records, kind::FINISHED_ROUND, 0, &[]);
        self.file.write_all_at(records, self.header.data.end.0)?;
        self.header.data.end = self.header.data.end.plus(records.len() as u64);
        records.clear();
        self.file.write_all_at(&self.header.encode(), 0)
    }

    /// The records for a process that was running already. `data` adds the mappings that hold no code.
    pub fn describe(&self, process: &Process, data: bool, out: &mut Vec<u8>) {
        let pid = process.id.pid;
        process.threads().iter().for_each(|(tid, comm)| record::write_comm(out, pid, *tid, comm, &self.trailer));
        let all = process.mappings().unwrap_or_default();
        for mapping in all.iter().filter(|mapping| mapping.executable || (data && mapping.inode.number != 0)) {
            Mmap::of_mapping(mapping, pid, &self.trailer).write(out);
        }
    }

    /// The records for the kernel, its modules and its BPF programs.
    pub fn describe_kernel(&self, env: &Env, boot: &Boot, out: &mut Vec<u8>) {
        let mut add = |span: Span<ProcessAddr>, offset: u64, name: String| {
            Mmap::new(Pid::MAX, Mode::Kernel, span, FileOffset(offset), Name::new(name), &self.trailer).write(out);
        };
        // The store's copy is a hundred times quicker to read than the kernel's.
        let stored = env.save_kallsyms().ok().and_then(|()| Store::kallsyms(&env.store().ok()?.boot_folder()));
        let list = stored.or_else(|| boot.kernel_base().and(env.proc.read("kallsyms").ok())).unwrap_or_default();
        let end = memchr::memmem::find(&list, b" _etext\n").and_then(|at| {
            kallsyms::parse_line(&list[memchr::memrchr(b'\n', &list[..at]).map_or(0, |start| start + 1)..at + 7])
        });
        let (symbol, start) = boot.kernel_base().unwrap_or(("_text", ProcessAddr(0)));
        add(
            Span { start, end: end.map_or(start, |end| ProcessAddr(end.addr.0)) },
            start.0,
            format!("{KERNEL}{symbol}"),
        );
        modules::loaded(&env.proc).iter().for_each(|module| add(module.span, 0, module.name.to_string()));
        bpf::programs()
            .iter()
            .for_each(|(span, name)| record::write_bpf_symbol(out, *span, name.as_bytes(), &self.trailer));
    }

    pub fn finish(mut self, boot: &Boot) -> io::Result<()> {
        let text = |feature, text: &str| (feature, features::encode_string(text.as_bytes()));
        let build_id = boot.kernel_build_id.map(|id| (features::BUILD_IDS, features::encode_kernel_build_id(id)));
        let cpus = online_cpus();
        let machine = [
            text(features::HOSTNAME, &boot::hostname()),
            text(features::OS_RELEASE, &boot.os_release),
            text(features::ARCH, std::env::consts::ARCH),
            (features::CPU_COUNTS, words(&[pair(cpus.last().map_or(1, |last| last + 1), cpus.len() as u32)])),
        ];
        let rest = self.header.finish(&build_id.into_iter().chain(machine).collect::<Vec<_>>());
        self.file.write_all_at(&rest, self.header.data.end.0)?;
        self.file.write_all_at(&self.header.encode(), 0)
    }
}
