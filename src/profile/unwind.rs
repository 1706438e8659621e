//! Unwinds a sample's copy of the stack with the binaries' call frame information.

use crate::addr::{Address, ProcessAddr};
use crate::elf::Elf;
use crate::limits;
use crate::perfdata::Fields;
use crate::perfdata::sample::Stack;
use crate::placement::Placement;
use crate::recording::Cursor;
use crate::recording::timeline::ImageId;
use crate::replay::Replay;
use crate::symbols::Binary;
use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress, Module};
use rustc_hash::FxHashMap;
use std::sync::Arc;

type Bytes = Arc<[u8]>;

/// One unwinder for each binary, all with the binary at the same made-up address. Each step is
/// translated to it, so processes share their tables and a mapping's lifetime does not matter.
struct Walker<U: framehop::Unwinder> {
    by_binary: FxHashMap<*const Binary, U>,
    /// For code without a binary, where only frame pointers can help.
    fallback: U,
    cache: U::Cache,
}

const BASE: u64 = 1 << 32;

fn first_address(elf: &Elf) -> u64 {
    elf.loads().next().map_or(0, |segment| segment.addr.0)
}

fn module(binary: &Binary, elf: &Elf) -> Module<Bytes> {
    let range = |name| elf.section(name).map(|section| section.addr.0..section.in_memory().end.0);
    let data = |file: &Elf, name| file.data_of(name).filter(|bytes| !bytes.is_empty()).map(Bytes::from);
    // Go has only .debug_frame, and framehop reads that only where there is no .eh_frame.
    let mut files = [elf].into_iter().chain(&binary.debug().files);
    let debug_frame =
        elf.section(".eh_frame").is_none().then(|| files.find_map(|file| data(file, ".debug_frame"))).flatten();
    let sections = ExplicitModuleSectionInfo {
        base_svma: first_address(elf),
        text_svma: range(".text"),
        got_svma: range(".got"),
        eh_frame_svma: range(".eh_frame"),
        eh_frame: data(elf, ".eh_frame"),
        eh_frame_hdr_svma: range(".eh_frame_hdr"),
        eh_frame_hdr: data(elf, ".eh_frame_hdr"),
        debug_frame,
        ..Default::default()
    };
    Module::new(String::new(), BASE..2 * BASE, BASE, sections)
}

impl<U: framehop::Unwinder<Module = Module<Bytes>, Cache: Default> + Default> Walker<U> {
    fn new() -> Self {
        Self { by_binary: FxHashMap::default(), fallback: U::default(), cache: U::Cache::default() }
    }

    /// The return address of the frame that is executing `distance` bytes into `code`.
    fn step(
        &mut self,
        code: Option<(&Placement, u64)>,
        is_first: bool,
        registers: &mut U::UnwindRegs,
        read: &mut impl FnMut(u64) -> Result<u64, ()>,
    ) -> Option<u64> {
        let known = code.and_then(|(placed, distance)| {
            let elf = placed.elf()?;
            let relative = elf
                .code_addr(placed.offset.plus(distance))?
                .0
                .checked_sub(first_address(elf))
                .filter(|&relative| relative < BASE - 1)?;
            let unwinder = self.by_binary.entry(Arc::as_ptr(&placed.binary)).or_insert_with(|| {
                let mut unwinder = U::default();
                unwinder.add_module(module(&placed.binary, elf));
                unwinder
            });
            Some((&*unwinder, BASE + relative))
        });
        let (unwinder, addr) = known.unwrap_or((&self.fallback, 1));
        let frame = if is_first {
            FrameAddress::from_instruction_pointer(addr)
        } else {
            FrameAddress::from_return_address(addr + 1)?
        };
        unwinder.unwind_frame(frame, registers, &mut self.cache, read).ok()?
    }

    fn walk(
        &mut self,
        replay: &Replay<'_>,
        stack: &Stack<'_>,
        (ip, sp): (u64, u64),
        mut registers: U::UnwindRegs,
        mut map: impl FnMut(ProcessAddr) -> Option<crate::recording::timeline::MapId>,
    ) -> Vec<ProcessAddr> {
        let mut read = |addr: u64| {
            addr.checked_sub(sp).and_then(|at| Fields(stack.memory).at(at.try_into().ok()?).u64()).ok_or(())
        };
        let mut frames = vec![ProcessAddr(ip)];
        while let Some(&last) = frames.last().filter(|_| frames.len() < limits::FRAMES) {
            let is_first = frames.len() == 1;
            let addr = if is_first { last } else { last.plus(u64::MAX) };
            let Some(verdicts) = map(addr).map(|map| replay.verdicts(map)) else {
                // What led here was a guess.
                frames.truncate((frames.len() - 1).max(1));
                break;
            };
            match self.step(verdicts.at(addr).ok(), is_first, &mut registers, &mut read) {
                Some(caller) => frames.push(ProcessAddr(caller)),
                None => break,
            }
        }
        frames
    }
}

enum Machine {
    X86(Walker<UnwinderX86_64<Bytes>>),
    Arm(Walker<UnwinderAarch64<Bytes>>),
    Other,
}

pub(super) struct Unwinder<'a> {
    replay: &'a Replay<'a>,
    machine: Machine,
}

impl<'a> Unwinder<'a> {
    pub fn new(replay: &'a Replay<'a>) -> Self {
        let machine = match replay.session.facts.arch.as_deref().unwrap_or(std::env::consts::ARCH) {
            "x86_64" => Machine::X86(Walker::new()),
            "aarch64" | "arm64" => Machine::Arm(Walker::new()),
            _ => Machine::Other,
        };
        Self { replay, machine }
    }

    /// The user-space stack, starting with the interrupted address.
    pub fn unwind(
        &mut self,
        stack: &Stack<'_>,
        cursor: &mut Cursor<'_>,
        image: ImageId,
        time: u64,
    ) -> Vec<ProcessAddr> {
        let map = |addr| cursor.map(image, addr, time);
        // The numbers are those of the kernel's perf_regs.h.
        match (&mut self.machine, [6, 7, 8, 29, 30, 31, 32].map(|number| stack.register(number))) {
            (Machine::X86(walker), [Some(bp), Some(sp), Some(ip), ..]) => {
                walker.walk(self.replay, stack, (ip, sp), UnwindRegsX86_64::new(ip, sp, bp), map)
            }
            (Machine::Arm(walker), [.., Some(fp), Some(lr), Some(sp), Some(ip)]) => {
                // Pointer authentication signs return addresses in their top bits.
                let registers = UnwindRegsAarch64::new_with_ptr_auth_mask(PtrAuthMask((1 << 48) - 1), lr, sp, fp);
                walker.walk(self.replay, stack, (ip, sp), registers, map)
            }
            _ => {
                crate::log::warn("some stacks are not unwound: that works for 64-bit code on x86-64 and aarch64");
                Vec::new()
            }
        }
    }
}
