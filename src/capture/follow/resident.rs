//! Reads only those pages of a process that are in memory.
//!
//! Reading any other would swap it in, or make the process's page tables grow. `/proc/PID/pagemap` has a word for each
//! page, which says whether it is there.

use crate::base::addr::{ProcessAddr, Span};
use crate::proc::Process;
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const ENTRY_SIZE: usize = 8;
/// What is known of pages is kept for this many together, with a bit for each.
const PAGES_PER_BLOCK: u64 = u64::BITS as u64;
/// How many entries are read at a time in a survey of a mapping.
const SURVEY_ENTRIES: u64 = 8192;
/// How many bytes of address space may be surveyed. Each of Node's threads reserves up to 512 MB for its code.
const MOST_SURVEYED: u64 = 256 << 30;

/// The memory of a process as it is now. Make a new one for each walk.
pub(super) struct ResidentMemory {
    memory: File,
    pagemap: File,
    page_size: u64,
    blocks: RefCell<FxHashMap<u64, u64>>,
}

fn is_present(entry: [u8; ENTRY_SIZE]) -> bool {
    u64::from_ne_bytes(entry) >> 63 == 1
}

impl ResidentMemory {
    pub fn open(process: &Process) -> io::Result<Self> {
        Ok(Self {
            memory: process.open_memory()?,
            pagemap: process.open_pagemap()?,
            page_size: rustix::param::page_size() as u64,
            blocks: RefCell::default(),
        })
    }

    /// Fills `bytes` from within one page, and says whether it could.
    pub fn read(&self, addr: u64, bytes: &mut [u8]) -> bool {
        let page = addr / self.page_size;
        let mut blocks = self.blocks.borrow_mut();
        let block = page / PAGES_PER_BLOCK;
        let present = *blocks
            .entry(block)
            .or_insert_with(|| self.read_block(block));
        present >> (page % PAGES_PER_BLOCK) & 1 == 1
            && self.memory.read_exact_at(bytes, addr).is_ok()
    }

    fn read_block(&self, block: u64) -> u64 {
        let mut entries = [[0; ENTRY_SIZE]; PAGES_PER_BLOCK as usize];
        let mut present = 0;
        if self.read_entries(block * PAGES_PER_BLOCK, &mut entries) {
            for (index, entry) in entries.into_iter().enumerate() {
                present |= u64::from(is_present(entry)) << index;
            }
        }
        present
    }

    fn read_entries(&self, first_page: u64, entries: &mut [[u8; ENTRY_SIZE]]) -> bool {
        let offset = first_page * ENTRY_SIZE as u64;
        let bytes = entries.as_flattened_mut();
        self.pagemap.read_exact_at(bytes, offset).is_ok()
    }

    /// The aligned chunks of `size` bytes that overlap one of `spans`, and whose first page is there. Both are in order.
    pub fn chunks_in(&self, spans: &[Span<ProcessAddr>], size: u64) -> Vec<u64> {
        let pages_per_chunk = (size / self.page_size).max(1) as usize;
        let mut entries = vec![[0; ENTRY_SIZE]; SURVEY_ENTRIES as usize];
        let mut chunks = Vec::new();
        let mut left = MOST_SURVEYED;
        for span in spans {
            let start = span.start.0 - span.start.0 % size;
            let Some(rest) = left.checked_sub(span.end.0.saturating_sub(start)) else {
                continue;
            };
            left = rest;
            let end_page = span.end.0 / self.page_size;
            for first_page in (start / self.page_size..end_page).step_by(entries.len()) {
                let entries = &mut entries[..(end_page - first_page).min(SURVEY_ENTRIES) as usize];
                if !self.read_entries(first_page, entries) {
                    break;
                }
                for index in (0..entries.len()).step_by(pages_per_chunk) {
                    if is_present(entries[index]) {
                        chunks.push((first_page + index as u64) * self.page_size);
                    }
                }
            }
        }
        chunks.dedup();
        chunks
    }
}
