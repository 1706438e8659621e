//! A recording: its files, its timeline, and where its samples are.
//!
//! [`Recording::open`] reads every record once, and gives two things:
//!
//! - The [`Recording`] is the files, as perf wrote them. If we have rewritten them before, `original` takes that back,
//!   and what that run found out is kept as [`findings::Findings`].
//! - The [`Session`] is what the records add up to. Its [`timeline::Timeline`] says what each process had mapped at
//!   each time, and its [`sample_counts::SampleCounts`] say how many samples each address has.
//!
//! Samples are not held in memory, but for a few [`picks`]. Whoever needs more than their counts reads them again, and looks their addresses
//! up with a [`Cursor`]. [`Usage`] lists the addresses that need names, [`SampledMappings`] is a quick estimate of that,
//! and [`Subjects`] decides which processes the recording is about.

mod callers;
mod cursor;
mod deferred;
mod errors;
mod files;
pub(crate) mod findings;
mod first_pass;
pub(crate) mod frame_layout;
mod input;
mod original;
mod outer;
mod picks;
pub(crate) mod sample_counts;
mod sampled_mappings;
mod seen_words;
mod session;
mod subjects;
pub(crate) mod timeline;
mod usage;

pub(crate) use callers::CallerScan;
pub(crate) use cursor::{Cursor, JitIndex};
pub(crate) use errors::{cut_short, unreadable};
pub(crate) use files::Recording;
pub(crate) use findings::Containers;
pub(crate) use first_pass::TracingData;
pub(crate) use input::{Input, MAIN_PART, ends_with_timestamp, part_number, spool, switched_files};
pub(crate) use original::{Appendix, restore_rest, stated_span};
pub(crate) use sample_counts::SampleKey;
pub(crate) use sampled_mappings::SampledMappings;
pub(crate) use session::Session;
pub(crate) use subjects::{Subjects, Topic};
pub(crate) use usage::{Usage, UsageCounter};
