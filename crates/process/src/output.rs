//! Forwards a child's output unchanged, and passes it to observers.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use tokio::{process::Command, sync::mpsc};

const BUFFER_BYTES: usize = 64 << 10;

/// The threads that forward a child's output. They use blocking writes, so that a slow reader applies the same
/// backpressure to the child as it would without mqwarden.
pub struct Tee {
    completion_receiver: mpsc::Receiver<()>,
    /// The number of threads that are forwarding a chunk.
    active_writer_count: Arc<AtomicUsize>,
}

impl Tee {
    /// Pipes the stdout and stderr of `command` through this process. Each stream has its own observer from
    /// `create_observer`, which receives every chunk and then an empty chunk at EOF.
    pub fn attach<O>(command: &mut Command, mut create_observer: impl FnMut() -> O) -> io::Result<Self>
    where
        O: FnMut(&[u8]) + Send + 'static,
    {
        let (completion_sender, completion_receiver) = mpsc::channel(1);
        let active_writer_count = Arc::<AtomicUsize>::default();
        let mut spawn_copy_thread = |destination: OwnedFd| {
            let (source, writer) = io::pipe()?;
            let observe = create_observer();
            let completion_sender = completion_sender.clone();
            let active_writer_count = active_writer_count.clone();
            thread::Builder::new().spawn(move || {
                copy_stream(source, destination.into(), observe, &active_writer_count);
                drop(completion_sender);
            })?;
            io::Result::Ok(writer)
        };
        let stdout = io::stdout().as_fd().try_clone_to_owned()?;
        let stderr = io::stderr().as_fd().try_clone_to_owned()?;
        let get_file_id = |fd: &OwnedFd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        // If stdout and stderr are the same file, they share one pipe, to preserve the order of their lines.
        let is_same_file = get_file_id(&stdout)? == get_file_id(&stderr)?;
        let stdout = spawn_copy_thread(stdout)?;
        command.stderr(if is_same_file { stdout.try_clone()? } else { spawn_copy_thread(stderr)? }).stdout(stdout);
        Ok(Self { completion_receiver, active_writer_count })
    }

    /// Waits until every writer has closed its pipe and all output has been forwarded.
    pub async fn wait_until_finished(&mut self) {
        self.completion_receiver.recv().await;
    }

    pub fn is_writing(&self) -> bool {
        self.active_writer_count.load(Relaxed) > 0
    }
}

fn copy_stream(
    mut source: impl Read,
    mut destination: File,
    mut observe: impl FnMut(&[u8]),
    active_writer_count: &AtomicUsize,
) {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut is_destination_open = true;
    while is_destination_open {
        let chunk = match source.read(&mut buffer) {
            Ok(byte_count @ 1..) => &buffer[..byte_count],
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            _ => break,
        };
        active_writer_count.fetch_add(1, Relaxed);
        observe(chunk);
        is_destination_open = write_chunk(chunk, &mut destination);
        active_writer_count.fetch_sub(1, Relaxed);
    }
    observe(&[]);
}

/// Writes `remaining` to `destination`. Returns false if its reader has closed the pipe.
fn write_chunk(mut remaining: &[u8], destination: &mut File) -> bool {
    while !remaining.is_empty() {
        match destination.write(remaining).map_err(|error| error.kind()) {
            Ok(byte_count) => remaining = &remaining[byte_count..],
            Err(ErrorKind::Interrupted | ErrorKind::WouldBlock) => thread::sleep(Duration::from_millis(1)),
            // The child then gets a broken pipe too, as it would without mqwarden.
            Err(ErrorKind::BrokenPipe) => return false,
            // Discard the chunk on other errors, such as a full disk, which must not terminate the child.
            Err(_) => break,
        }
    }
    true
}

/// Retains the last `max_bytes` of a stream.
pub struct TailBuffer {
    bytes: VecDeque<u8>,
    max_bytes: usize,
}

impl TailBuffer {
    pub fn new(max_bytes: usize) -> Self {
        Self { bytes: VecDeque::new(), max_bytes }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let retained = &bytes[bytes.len().saturating_sub(self.max_bytes)..];
        self.bytes.drain(..(self.bytes.len() + retained.len()).saturating_sub(self.max_bytes));
        self.bytes.extend(retained);
    }

    pub fn as_bytes(&mut self) -> &[u8] {
        self.bytes.make_contiguous()
    }
}
