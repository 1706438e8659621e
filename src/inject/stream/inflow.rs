//! Drains perf's pipe on a thread of its own. perf loses samples whenever it has to wait for its reader.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Instant;

/// A pipe gives no more than this at a time, unless it has been enlarged.
const CHUNK_SIZE: usize = 64 << 10;
/// So up to 64 MiB wait in memory.
const MOST_CHUNKS: usize = 1024;

type Chunk = io::Result<VecDeque<u8>>;

/// The bytes that have come. Clones read from the same place.
#[derive(Clone)]
pub(super) struct Inflow(Rc<Queue>);

struct Queue {
    chunks: Receiver<Chunk>,
    /// What has been taken from `chunks` and not read yet.
    current: RefCell<Chunk>,
}

fn drain(mut input: impl Read, chunks: &SyncSender<Chunk>) {
    let mut buffer = vec![0; CHUNK_SIZE];
    loop {
        let chunk = match input.read(&mut buffer) {
            Ok(0) => return,
            Ok(len) => Ok(buffer[..len].to_vec().into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => Err(error),
        };
        let is_last = chunk.is_err();
        if chunks.send(chunk).is_err() || is_last {
            return;
        }
    }
}

impl Inflow {
    /// The thread is not waited for, since the input may never end.
    pub fn start(input: impl Read + Send + 'static) -> io::Result<Self> {
        let (sender, chunks) = mpsc::sync_channel(MOST_CHUNKS);
        thread::Builder::new().spawn(move || drain(input, &sender))?;
        let current = RefCell::new(Ok(VecDeque::new()));
        Ok(Self(Rc::new(Queue { chunks, current })))
    }

    /// Waits until a read would not have to wait, and says whether that was so by `deadline`.
    pub fn is_ready_by(&self, deadline: Instant) -> bool {
        let mut current = self.0.current.borrow_mut();
        if !current.as_ref().is_ok_and(VecDeque::is_empty) {
            return true;
        }
        let time_left = deadline.saturating_duration_since(Instant::now());
        match self.0.chunks.recv_timeout(time_left) {
            Ok(chunk) => *current = chunk,
            Err(RecvTimeoutError::Timeout) => return false,
            Err(RecvTimeoutError::Disconnected) => {}
        }
        true
    }
}

impl Read for Inflow {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut current = self.0.current.borrow_mut();
        if current.as_ref().is_ok_and(VecDeque::is_empty)
            && let Ok(chunk) = self.0.chunks.recv()
        {
            *current = chunk;
        }
        match &mut *current {
            Ok(bytes) => bytes.read(into),
            Err(error) => Err(io::Error::new(error.kind(), error.to_string())),
        }
    }
}
