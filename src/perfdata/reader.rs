//! Reads a stream of records in bounded memory.
//!
//! Every record of a recording passes through [`RecordReader::next`], often more than once. So that and its steps are
//! always inlined into the loop that calls them.

use super::buffer::RecordBuffer;
use super::header;
use super::raw::{RECORD_HEADER_SIZE, RawRecord, kind};
use super::unpack::Unpacker;
use crate::base::error::invalid;
use std::io::{self, Read};

/// What the magic number of a recording looks like as the type of a record.
const START_OF_HEADER: u32 = u32::from_le_bytes(*b"PERF");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// A record, as it stands in the input.
    Plain,
    /// A record that holds compressed ones. Those that it completes come next.
    Container,
    /// A record that came out of a container.
    Unpacked,
    /// Some of the bytes that follow an AUXTRACE or tracing-data record, and are not counted in its size.
    Payload,
}

/// One piece of the stream.
#[derive(Clone, Copy)]
pub(crate) struct Item<'a> {
    pub bytes: &'a [u8],
    pub form: Form,
    /// Its offset in the stream as it would be without compression.
    pub position: u64,
}

impl<'a> Item<'a> {
    #[inline]
    pub fn record(self) -> Option<RawRecord<'a>> {
        matches!(self.form, Form::Plain | Form::Unpacked).then_some(RawRecord(self.bytes))
    }

    /// The position of the next item. Without compression, a container takes no room.
    #[inline]
    pub(super) fn end(self) -> u64 {
        if self.form == Form::Container {
            self.position
        } else {
            self.position + self.bytes.len() as u64
        }
    }
}

pub(crate) struct RecordReader<R> {
    input: R,
    buffer: RecordBuffer,
    unpacker: Unpacker,
    /// How many bytes of the latest record's payload are still to come.
    payload_left: u64,
    /// The position of the next item.
    position: u64,
    /// How many bytes of the input the items so far have had.
    pub consumed: u64,
    /// `consumed`, as of the last record that was whole with all its payload.
    pub whole: u64,
    /// Whether a record that makes no sense is the end, as in a file whose writer was killed.
    forgiving: bool,
    /// Whether the records in a container come after it.
    unpacks: bool,
}

impl<R: Read> RecordReader<R> {
    pub fn new(input: R, forgiving: bool) -> Self {
        Self {
            input,
            buffer: RecordBuffer::default(),
            unpacker: Unpacker::default(),
            payload_left: 0,
            position: 0,
            consumed: 0,
            whole: 0,
            forgiving,
            unpacks: true,
        }
    }

    /// Makes it give only what stands in the input.
    pub fn without_unpacking(self) -> Self {
        Self {
            unpacks: false,
            ..self
        }
    }

    /// Takes the input that has not been given out yet, and goes on with the one that `replace` makes of that.
    pub fn replace_rest(
        &mut self,
        replace: impl FnOnce(&mut dyn Read) -> io::Result<R>,
    ) -> io::Result<()> {
        self.input = replace(&mut self.buffer.pending().chain(&mut self.input))?;
        self.buffer.clear();
        Ok(())
    }

    /// Whether some of the input has been read and not given out yet.
    pub fn has_pending_bytes(&self) -> bool {
        !self.buffer.pending().is_empty()
    }

    /// Once the input has ended, whether it stopped inside a record.
    pub fn was_cut(&self) -> bool {
        self.payload_left > 0 || self.has_pending_bytes()
    }

    #[inline(always)]
    pub fn next(&mut self) -> io::Result<Option<Item<'_>>> {
        if self.unpacker.has_started()
            && let Some(size) = self.unpacker.next_size()?
        {
            return self.next_unpacked(size);
        }
        if self.payload_left > 0 {
            return self.next_payload();
        }
        self.next_stored()
    }

    #[inline(always)]
    fn next_unpacked(&mut self, size: usize) -> io::Result<Option<Item<'_>>> {
        if size < RECORD_HEADER_SIZE {
            self.forgive_damage()?;
            return Ok(None);
        }
        let position = self.position;
        self.position += size as u64;
        Ok(Some(Item {
            bytes: self.unpacker.take(size)?,
            form: Form::Unpacked,
            position,
        }))
    }

    #[inline(always)]
    fn next_payload(&mut self) -> io::Result<Option<Item<'_>>> {
        if self.buffer.pending().is_empty() && !self.fill()? {
            return Ok(None);
        }
        let size = self.payload_left.min(self.buffer.pending().len() as u64);
        let item = Item {
            bytes: self.buffer.take(size as usize),
            form: Form::Payload,
            position: self.position,
        };
        self.payload_left -= size;
        self.position += size;
        self.consumed += size;
        if self.payload_left == 0 {
            self.whole = self.consumed;
        }
        Ok(Some(item))
    }

    /// The next record that stands in the input.
    #[inline(always)]
    fn next_stored(&mut self) -> io::Result<Option<Item<'_>>> {
        let size = loop {
            if let Some(size) = self.buffer.next_size() {
                break size;
            }
            if self.buffer.pending().starts_with(header::MAGIC) {
                return Err(header::joined());
            }
            if !self.fill()? {
                return Ok(None);
            }
        };
        if size < RECORD_HEADER_SIZE {
            self.forgive_damage()?;
            return Ok(None);
        }
        let record = RawRecord(self.buffer.take(size));
        let mut form = Form::Plain;
        match record.kind() {
            kind::AUXTRACE => self.payload_left = record.body().u64().unwrap_or(0),
            kind::TRACING_DATA => {
                let unpadded = record.body().u32().unwrap_or(0);
                self.payload_left = u64::from(unpadded).next_multiple_of(8);
            }
            kind::COMPRESSED | kind::COMPRESSED2 => {
                if self.unpacks {
                    self.unpacker.feed(record)?;
                }
                form = Form::Container;
            }
            START_OF_HEADER => return Err(header::joined()),
            _ => {}
        }
        let item = Item {
            bytes: record.0,
            form,
            position: self.position,
        };
        self.position = item.end();
        self.consumed += size as u64;
        if self.payload_left == 0 {
            self.whole = self.consumed;
        }
        Ok(Some(item))
    }

    /// Fails unless a damaged record may be taken for the end.
    #[cold]
    fn forgive_damage(&self) -> io::Result<()> {
        if self.forgiving {
            return Ok(());
        }
        Err(invalid(format!(
            "the record {} bytes into its data is damaged",
            self.consumed
        )))
    }

    /// Reads more of the input. False at its end.
    fn fill(&mut self) -> io::Result<bool> {
        loop {
            match self.input.read(self.buffer.make_room()) {
                Ok(len) => {
                    self.buffer.advance(len);
                    return Ok(len > 0);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }
}
