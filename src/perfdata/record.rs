//! The records that describe processes and their memory.

use super::fields::{Fields, padded, pair, words};
pub(crate) use super::mmap::{FileId, Mmap};
use super::raw::{RawRecord, kind, misc, put_record};
use crate::base::addr::{ProcessAddr, Span};
use crate::base::id::Pid;
use crate::base::text::{Name, until_nul};
use perf_event_open_sys::bindings as abi;

const KSYMBOL_TYPE_BPF: u16 = abi::PERF_RECORD_KSYMBOL_TYPE_BPF as u16;
const KSYMBOL_UNREGISTER: u16 = abi::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER as u16;

/// A record that changes what later samples mean.
#[derive(Clone)]
pub(crate) enum Change {
    Mmap(Mmap),
    Comm {
        pid: Pid,
        tid: Pid,
        name: Name,
        exec: bool,
    },
    Fork {
        pid: Pid,
        tid: Pid,
        parent: Pid,
        parent_tid: Pid,
    },
    Exit {
        pid: Pid,
        tid: Pid,
    },
    /// Kernel code that came to be at run time, such as a BPF program.
    KernelSymbol {
        span: Span<ProcessAddr>,
        name: Name,
        removed: bool,
    },
    /// The kernel dropped this many records.
    Lost(u64),
    /// How many of the dropped ones were samples.
    LostSamples(u64),
}

impl Change {
    /// `None` for a record of any other type, and for one that is too short.
    pub fn parse(record: RawRecord<'_>) -> Option<Self> {
        let mut body = record.body();
        // The fields of each variant are written here in the order in which the record has them.
        match record.kind() {
            kind::MMAP | kind::MMAP2 => Mmap::parse(record).map(Self::Mmap),
            kind::COMM => Some(Self::Comm {
                pid: body.u32()?,
                tid: body.u32()?,
                name: Name::new(until_nul(body.0)),
                exec: record.misc() & misc::COMM_EXEC != 0,
            }),
            kind::FORK => Some(Self::Fork {
                pid: body.u32()?,
                parent: body.u32()?,
                tid: body.u32()?,
                parent_tid: body.u32()?,
            }),
            kind::EXIT => {
                let pid = body.u32()?;
                let _parent = body.u32()?;
                let tid = body.u32()?;
                Some(Self::Exit { pid, tid })
            }
            kind::KSYMBOL => Self::parse_kernel_symbol(body),
            kind::LOST => {
                let _event_id = body.u64()?;
                body.u64().map(Self::Lost)
            }
            kind::LOST_SAMPLES if record.misc() & misc::LOST_SAMPLES_BPF == 0 => {
                body.u64().map(Self::LostSamples)
            }
            _ => None,
        }
    }

    fn parse_kernel_symbol(mut body: Fields<'_>) -> Option<Self> {
        let addr = ProcessAddr(body.u64()?);
        let len = body.u32()?;
        let _symbol_type = body.u16()?;
        let flags = body.u16()?;
        Some(Self::KernelSymbol {
            span: Span::sized(addr, len.into()),
            name: Name::new(until_nul(body.0)),
            removed: flags & KSYMBOL_UNREGISTER != 0,
        })
    }
}

pub(crate) fn write_comm(out: &mut Vec<u8>, pid: Pid, tid: Pid, name: &[u8], trailer: &[u8]) {
    let thread = words(&[pair(pid, tid)]);
    let name = padded(name, 8);
    put_record(out, kind::COMM, misc::USER, &[&thread, &name, trailer]);
}

fn write_symbol(
    out: &mut Vec<u8>,
    span: Span<ProcessAddr>,
    flags: u16,
    name: &[u8],
    trailer: &[u8],
) {
    let body = [
        &span.start.0.to_le_bytes()[..],
        &(span.len() as u32).to_le_bytes(),
        &KSYMBOL_TYPE_BPF.to_le_bytes(),
        &flags.to_le_bytes(),
        &padded(name, 8),
        trailer,
    ];
    put_record(out, kind::KSYMBOL, 0, &body);
}

pub(crate) fn write_bpf_symbol(
    out: &mut Vec<u8>,
    span: Span<ProcessAddr>,
    name: &[u8],
    trailer: &[u8],
) {
    write_symbol(out, span, 0, name, trailer);
}

/// Writes a record that makes perf forget the kernel mapping that starts where `span` does, even a module's.
pub(crate) fn write_symbol_removal(out: &mut Vec<u8>, span: Span<ProcessAddr>, trailer: &[u8]) {
    write_symbol(out, span, KSYMBOL_UNREGISTER, b"module", trailer);
}
