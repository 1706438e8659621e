//! The first reading of a recording's files. It fills the session, and finds where the whole records of each end.

use super::session::Session;
use crate::base::addr::Span;
use crate::base::error::invalid;
use crate::base::log::Progress;
use crate::perfdata::features::{self, RecordingInfo};
use crate::perfdata::header::{self, Header};
use crate::perfdata::kind;
use crate::perfdata::reader::{Form, Item};
use crate::perfdata::rewrite::DataFile;
use crate::sys::blob::Blob;
use std::io;

/// The progress bar moves after this many bytes.
const PROGRESS_STEP: u64 = 1 << 20;
/// No more than about this much of the payload of a tracing-data record is kept.
const MAX_TRACING_DATA: usize = 16 << 20;

pub(super) struct FirstPass<'a> {
    session: &'a mut Session,
    progress: &'a mut Progress,
    files_read: usize,
    /// Whether the header of the main file shows that perf did not finish, so that any file may end in garbage.
    is_unfinished: bool,
}

impl<'a> FirstPass<'a> {
    /// `progress` counts the bytes of all the files together.
    pub fn new(session: &'a mut Session, progress: &'a mut Progress) -> Self {
        Self {
            session,
            progress,
            files_read: 0,
            is_unfinished: false,
        }
    }

    /// Reads the next file. The main one must come first.
    pub fn read_file(&mut self, file: Blob, is_in_directory: bool) -> io::Result<DataFile> {
        let mut part = if self.files_read == 0 {
            self.read_header(file, is_in_directory)?
        } else {
            DataFile::without_header(file, 0)
        };
        self.read_records(&mut part)?;
        self.files_read += 1;
        Ok(part)
    }

    fn read_header(&mut self, file: Blob, is_in_directory: bool) -> io::Result<DataFile> {
        let start = file.read(0, file.len().min(header::PIPE_SIZE))?;
        if header::is_pipe(&start)? {
            return Ok(DataFile::without_header(file, header::PIPE_SIZE));
        }
        let (header, info) = Header::read(&file)?;
        if !is_in_directory && header.feature(features::DIRECTORY_FORMAT).is_some() {
            return Err(invalid(
                "it is one file of a `perf record --threads` directory; name the directory",
            ));
        }
        self.is_unfinished = header.unfinished;
        self.session.facts = info;
        Ok(DataFile::with_header(file, header))
    }

    /// Gives the session every record, and notes in `part` how much of its data is whole.
    fn read_records(&mut self, part: &mut DataFile) -> io::Result<()> {
        let session = &mut *self.session;
        let part_index = self.files_read;
        let mut reader = part.reader(self.is_unfinished);
        let mut tracing_data = TracingData::default();
        let mut is_compressed = false;
        let mut unpacked_size = 0;
        let mut progress_shown = 0;
        while let Some(item) = reader.next()? {
            tracing_data.add(item, &mut session.facts);
            is_compressed |= item.form == Form::Container;
            if let Some(record) = item.record() {
                session.take_in(record, part_index, item.position);
            }
            let end = item.end();
            if reader.whole == reader.consumed {
                unpacked_size = end;
            }
            if reader.consumed - progress_shown > PROGRESS_STEP {
                self.progress.advance(reader.consumed - progress_shown);
                progress_shown = reader.consumed;
            }
        }

        if let Some(header) = &part.header
            && !header.unfinished
            && reader.was_cut()
        {
            return Err(invalid(format!(
                "the record {} bytes into its data runs past the data's end",
                reader.whole
            )));
        }
        part.data = Span::sized(part.data.start, reader.whole);
        part.unpacked_size = is_compressed.then_some(unpacked_size);
        Ok(())
    }
}

/// Collects the payload of a tracing-data record, which comes in pieces.
#[derive(Default)]
pub(crate) struct TracingData {
    /// `None` unless the latest record was of that type.
    payload: Option<Vec<u8>>,
}

impl TracingData {
    /// Takes the next item of the stream. The first one after the payload has that given to `info`.
    #[inline]
    pub fn add(&mut self, item: Item<'_>, info: &mut RecordingInfo) {
        if let Some(payload) = &mut self.payload {
            if item.form == Form::Payload {
                if payload.len() < MAX_TRACING_DATA {
                    payload.extend(item.bytes);
                }
                return;
            }
            info.add_tracing_data(payload);
            self.payload = None;
        }
        if let Some(record) = item.record()
            && record.kind() == kind::TRACING_DATA
        {
            self.payload = Some(Vec::new());
        }
    }
}
