//! Takes an earlier rewrite back, so that every command starts from the records that perf wrote.

use super::findings::Findings;
use crate::base::error::invalid;
use crate::base::{limits, log};
use crate::perfdata::edits::{Edits, splice};
use crate::perfdata::features::BUILD_IDS;
use crate::perfdata::header::{self, Header};
use crate::perfdata::journal::Journal;
use crate::perfdata::reader::Form;
use crate::perfdata::rewrite::{Changes, DataFile};
use crate::perfdata::{RawRecord, appendix};
use crate::sys::blob::Blob;
use serde::{Deserialize, Serialize};
use std::io::{self, BufReader, Read};
use std::ops::Range;

/// An appendix of any size may expand to this much, besides what is allowed for each of its bytes.
const BASE_APPENDIX_BUDGET: u64 = 16 << 20;

/// What we add to a recording. A stream has one of these after each batch of records.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Appendix {
    /// One for each file of the recording.
    pub journals: Vec<Journal>,
    /// The size of the header's table of build IDs without the entries that we added to its end.
    pub build_ids_size: Option<usize>,
    pub findings: Findings,
    /// The recording's time by the wall clock. It is stored ahead of the rest, where [`stated_span`] finds it quickly.
    #[serde(skip_serializing)]
    pub span: Option<Range<i64>>,
}

/// The time that an injected file covers, in nanoseconds since the epoch. This reads only a few bytes of it.
pub(crate) fn stated_span(file: &Blob) -> Option<Range<i64>> {
    const LARGEST_FRAME: u64 = 256;
    let (_, content) = appendix::split(file).ok()??;
    let start = content.read(0, content.len().min(LARGEST_FRAME)).ok()?;
    let frame = zstd::Decoder::with_buffer(&start[..]).ok()?.single_frame();
    serde_json::from_reader::<_, Appendix>(frame.take(LARGEST_FRAME))
        .ok()?
        .span
}

fn write_frame(value: &impl Serialize, out: &mut Vec<u8>) -> io::Result<()> {
    let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
    compressor.include_checksum(true)?;
    out.extend(compressor.compress(&serde_json::to_vec(value)?)?);
    Ok(())
}

impl Appendix {
    /// Empty if there is nothing to say.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        if self.journals.iter().all(Journal::is_empty) && self.findings.is_empty() {
            return Ok(Vec::new());
        }
        let mut content = Vec::new();
        if let Some(span) = &self.span {
            write_frame(&serde_json::json!({ "span": span }), &mut content)?;
        }
        write_frame(self, &mut content)?;
        Ok(content)
    }

    /// Those that `content` has. The last one of a stream that was cut may not be there whole, and is left out.
    fn decode(content: &[u8], may_be_cut: bool) -> io::Result<Vec<Self>> {
        let text = decompress(content, may_be_cut)?;
        let mut all = Vec::new();
        for appendix in serde_json::Deserializer::from_slice(&text).into_iter() {
            match appendix {
                Ok(appendix) => all.push(appendix),
                Err(error) if may_be_cut && error.is_eof() => break,
                Err(error) => return Err(invalid(error.to_string())),
            }
        }
        Ok(all)
    }
}

/// As much of an appendix's text as the limits allow.
fn decompress(content: &[u8], may_be_cut: bool) -> io::Result<Vec<u8>> {
    let budget = (content.len() as u64)
        .saturating_mul(limits::EXPANSION)
        .saturating_add(BASE_APPENDIX_BUDGET)
        .min(limits::TEXT_FILE);
    let mut decoder = BufReader::new(zstd::Decoder::new(content)?).take(budget);
    let mut text = Vec::new();
    match decoder.read_to_end(&mut text) {
        Ok(_) => Ok(text),
        Err(error) if may_be_cut && error.kind() == io::ErrorKind::UnexpectedEof => Ok(text),
        Err(error) => Err(invalid(error.to_string())),
    }
}

/// The files of a recording as they were before we rewrote them, and what we added.
pub(super) struct Original {
    pub files: Vec<Blob>,
    pub findings: Findings,
    /// The content of the appendix, as it is stored.
    pub appendix: Vec<u8>,
}

/// The main file of a recording that we have rewritten, with our appendix taken out of it.
struct RewrittenFile {
    part: DataFile,
    /// The content of the appendix.
    appendix: Vec<u8>,
}

/// The recording called `name` as perf wrote it. `files` has the main one first.
pub(super) fn restore(name: &str, files: Vec<Blob>) -> io::Result<Original> {
    let Some((main, others)) = files.split_first() else {
        return Err(invalid("it has no files"));
    };
    header::check_is_alone(main)?;
    let undone = undo_files(main, others);
    as_it_stands_if_damaged(name, undone, files)
}

/// The same for the rest of a stream, from our first record on. `skipped` bytes of records came before that.
pub(crate) fn restore_rest(rest: Blob, skipped: u64) -> io::Result<(Blob, Findings)> {
    let undone = undo_rest(&rest, skipped);
    let original = as_it_stands_if_damaged("the stream", undone, vec![rest])?;
    Ok((Blob::join(original.files), original.findings))
}

/// `None` if we have not rewritten them.
fn undo_files(main: &Blob, others: &[Blob]) -> io::Result<Option<Original>> {
    let start = main.read(0, main.len().min(header::PIPE_SIZE))?;
    let rewritten = match header::is_pipe(&start) {
        Ok(true) => take_appendix_records(main, header::PIPE_SIZE)?,
        Ok(false) => take_appendix_at_end(main)?,
        // The first reading will say what is wrong with it.
        Err(_) => None,
    };
    match rewritten {
        Some(main) => undo(main, others, 0).map(Some),
        None => Ok(None),
    }
}

fn undo_rest(rest: &Blob, skipped: u64) -> io::Result<Option<Original>> {
    match take_appendix_records(rest, 0)? {
        Some(rest) => undo(rest, &[], skipped).map(Some),
        None => Ok(None),
    }
}

/// Takes our records out of the pipe-mode records that begin at `start`. `None` if there are none.
fn take_appendix_records(file: &Blob, start: u64) -> io::Result<Option<RewrittenFile>> {
    let part = DataFile::without_header(file.clone(), start);
    let mut reader = part.reader(true).without_unpacking();
    let mut removals = Edits::new();
    let mut content = Vec::new();
    let mut offset = start;
    while let Some(item) = reader.next()? {
        if item.form == Form::Plain && appendix::is_ours(RawRecord(item.bytes)) {
            content.extend(appendix::content(RawRecord(item.bytes))?);
            removals.insert(offset, (item.bytes.len(), Vec::new()));
        }
        offset = start + reader.consumed;
    }
    if removals.is_empty() {
        return Ok(None);
    }
    Ok(Some(RewrittenFile {
        part: DataFile::without_header(splice(file, &removals)?, start),
        appendix: content,
    }))
}

/// Takes the appendix off a file that is not in pipe mode. `None` if it has none.
fn take_appendix_at_end(file: &Blob) -> io::Result<Option<RewrittenFile>> {
    let Some((file, content)) = appendix::split(file)? else {
        return Ok(None);
    };
    let (header, _) = Header::read(&file)?;
    Ok(Some(RewrittenFile {
        part: DataFile::with_header(file, header),
        appendix: content.read_text()?,
    }))
}

/// A recording whose rewrite cannot be undone is still one that perf reads, so it is used as it is.
fn as_it_stands_if_damaged(
    name: &str,
    undone: io::Result<Option<Original>>,
    files: Vec<Blob>,
) -> io::Result<Original> {
    match undone {
        Ok(Some(original)) => return Ok(original),
        Ok(None) => {}
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            log::warn(format!(
                "{name} is read as it stands, since what perfmap-gen added to it is damaged: {error}"
            ));
        }
        Err(error) => return Err(error),
    }
    Ok(Original {
        files,
        findings: Findings::default(),
        appendix: Vec::new(),
    })
}

/// Applies the journals in the appendix to the files of a recording, whose data lacks the first `skipped` bytes.
fn undo(main: RewrittenFile, others: &[Blob], skipped: u64) -> io::Result<Original> {
    let is_stream = main.part.header.is_none();
    let appendices = Appendix::decode(&main.appendix, is_stream)?;
    let mut build_ids = main.part.feature(BUILD_IDS);
    let mut parts = vec![(main.part, Edits::new())];
    for file in others {
        parts.push((DataFile::without_header(file.clone(), 0), Edits::new()));
    }

    let mut findings = Findings::default();
    for appendix in appendices {
        if appendix.span.is_some() {
            continue;
        }
        if appendix.journals.len() != parts.len() {
            return Err(invalid(
                "files have been added to its directory or removed from it",
            ));
        }
        for (journal, (part, edits)) in appendix.journals.into_iter().zip(&mut parts) {
            journal.reverse(&part.records(), skipped, edits)?;
        }
        if let Some(table) = &mut build_ids
            && let Some(size) = appendix.build_ids_size
        {
            table.truncate(size);
        }
        findings.extend(appendix.findings);
    }

    let build_ids = build_ids.map(|table| (BUILD_IDS, table));
    let mut files = Vec::new();
    for (part, edits) in &parts {
        files.push(part.changed(Changes {
            features: build_ids.as_slice(),
            ..Changes::of_records(edits)
        })?);
    }
    Ok(Original {
        files,
        findings,
        appendix: main.appendix,
    })
}
