//! A pipe-mode recording, rewritten as it passes.

use super::overlay::Overlays;
use super::plan::{self, Planner};
use super::publish::Publisher;
use super::summary::{Counts, Summary};
use crate::env::Env;
use crate::error::{Context, Result};
use crate::log;
use crate::perfdata::reader::{Form, Item, Reader};
use crate::perfdata::rewrite::write_edited;
use crate::perfdata::sample::Sample;
use crate::perfdata::{Raw, kind};
use crate::recording::timeline::Origin;
use crate::recording::{Counter, Session, unreadable};
use crate::sys::clock;
use std::io::{BufWriter, Read, Write};

/// Records come CPU by CPU, so they are held until the round ends, or until there are this many bytes.
const BATCH: usize = 8 << 20;
const FINISHED_INIT: u32 = 82;

#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    /// The size, form and position of each item.
    items: Vec<(usize, Form, u64)>,
}

impl Batch {
    fn iter(&self) -> impl Iterator<Item = Item<'_>> {
        let mut rest = &self.bytes[..];
        self.items
            .iter()
            .filter_map(move |&(size, form, position)| Some(Item { bytes: rest.split_off(..size)?, form, position }))
    }
}

/// Copies `input`, whose header has been read, to `out`. If fixing fails, the rest still goes
/// through before that is reported: a live recording cannot be made again.
pub(crate) fn run(
    env: &Env,
    header: &[u8],
    input: impl Read,
    out: impl Write,
    before_batch: &dyn Fn(),
) -> Result<Summary> {
    let cannot_write = || "cannot write the output".to_owned();
    let (mut reader, mut out) = (Reader::new(input, false), BufWriter::with_capacity(256 << 10, out));
    let (mut replay, mut planner) = (crate::evidence::replay(env, Session::default()), Planner::default());
    let (mut batch, mut counts, mut publisher) = (Batch::default(), Counts::default(), Publisher::new(env, &env.cache));
    let (mut unpacking, mut failure, mut overlays) = (false, None, Overlays::default());
    out.write_all(header).context(cannot_write)?;
    loop {
        let item = reader.next().map_err(|error| unreadable("the stream", error))?;
        if let Some(item) = item {
            item.record().into_iter().for_each(|record| replay.session.take_in(record, 0, item.position));
            batch.bytes.extend(item.bytes);
            batch.items.push((item.bytes.len(), item.form, item.position));
            let ends_round =
                item.form == Form::Plain && matches!(Raw(item.bytes).kind(), kind::FINISHED_ROUND | FINISHED_INIT);
            if !ends_round && batch.bytes.len() < BATCH {
                continue;
            }
        }
        let ended = item.is_none();
        // Until the first edit, containers go out as they came, and must not be parted from their records.
        if !ended
            && !unpacking
            && batch.items.last().is_some_and(|(_, form, _)| matches!(form, Form::Container | Form::Unpacked))
        {
            unpacking =
                batch.bytes.len() >= 4 * BATCH && batch.items.iter().any(|(_, form, _)| *form == Form::Container);
            if !unpacking && batch.bytes.len() < 4 * BATCH {
                continue;
            }
        }
        before_batch();
        replay.session.written = clock::wall();
        replay.catch_up();
        let choice = planner.choose(&replay, None, plan::Reader::Here);
        let (mut counter, mut cursor) = (Counter::default(), replay.cursor());
        for item in batch.iter() {
            let record = item.record().filter(|record| record.kind() == kind::SAMPLE);
            if let Some(sample) = record.and_then(|record| Sample::parse(record, &replay.session.facts.events)) {
                counter.add(&sample, &mut cursor);
                overlays.add(&replay, &sample, Origin { part: 0, position: item.position, size: 0 }, &mut cursor);
            }
        }
        let planned = if failure.is_none() {
            super::carry_out(&replay, &mut planner, &choice, &mut overlays, &mut publisher)
        } else {
            Ok(Default::default())
        };
        let edits = planned
            .map_err(|error| failure = Some(error))
            .ok()
            .and_then(|mut edits| edits.remove(&0))
            .unwrap_or_default();
        unpacking |= !edits.is_empty();
        for item in batch.iter() {
            if item.form != if unpacking { Form::Container } else { Form::Unpacked } {
                write_edited(item, &edits, &mut out).context(cannot_write)?;
            }
        }
        out.flush().context(cannot_write)?;
        counts.add(&replay, &counter.finish(), &publisher, super::taken(env, &replay));
        replay.session.spots = Default::default();
        replay.session.deferred = Default::default();
        replay.session.before_samples = None;
        batch.bytes.clear();
        batch.items.clear();
        if ended {
            break;
        }
    }
    if reader.was_cut() {
        log::warn("the stream ends inside a record, as when perf is killed; that record is left out");
    }
    failure.map_or_else(|| crate::evidence::check_named_files(env, &replay), Err)?;
    Ok(counts.summary(replay.session.samples, planner.changed))
}
