//! Captures a job's output: parses its statistics, retains its end, and writes a private log file of bounded size.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use mqwarden_core::job::{LineScanner, OutputParser};
use mqwarden_process::{TailBuffer, Tee};
use parking_lot::Mutex;

/// A log file contains the first `HEAD_BYTES` and the last `TAIL_BYTES` of the output.
const HEAD_BYTES: usize = 8 << 20;
const TAIL_BYTES: usize = 256 << 10;
const MAX_LOG_FILES_PER_JOB: usize = 30;

struct CaptureState {
    parser: OutputParser,
    tail: TailBuffer,
    log_file: Option<File>,
    total_bytes: usize,
}

pub struct OutputCapture {
    state: Arc<Mutex<CaptureState>>,
    /// `None` if the log file could not be created.
    pub log_path: Option<PathBuf>,
}

/// Removes all but the newest `max_count` files with `extension` in `directory`, and returns those, oldest first.
pub fn retain_newest_files(directory: &Path, extension: &str, max_count: usize) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|actual| actual == extension)));
    paths.sort();
    for path in paths.drain(..paths.len().saturating_sub(max_count)) {
        fs::remove_file(path).ok();
    }
    paths
}

impl OutputCapture {
    pub fn new(log_path: PathBuf) -> Self {
        if let Some(directory) = log_path.parent() {
            retain_newest_files(directory, "log", MAX_LOG_FILES_PER_JOB - 1);
        }
        let log_file = File::options().write(true).create_new(true).mode(0o600).open(&log_path).ok();
        let log_path = log_file.is_some().then_some(log_path);
        let tail = TailBuffer::new(TAIL_BYTES);
        let state = CaptureState { parser: OutputParser::default(), tail, log_file, total_bytes: 0 };
        Self { state: Arc::new(Mutex::new(state)), log_path }
    }

    pub fn attach_to(&self, command: &mut tokio::process::Command) -> io::Result<Tee> {
        let started_at = Instant::now();
        Tee::attach(command, || {
            let state = self.state.clone();
            let mut scanner = LineScanner::default();
            move |chunk: &[u8]| {
                let CaptureState { parser, tail, log_file, total_bytes } = &mut *state.lock();
                // An empty chunk marks the end of the stream, whose last line may lack a newline.
                let scanned = if chunk.is_empty() { b"\n" } else { chunk };
                scanner.push(scanned, |line| parser.parse_line(line, started_at.elapsed()));
                let head = &chunk[..chunk.len().min(HEAD_BYTES.saturating_sub(*total_bytes))];
                if log_file.as_mut().is_some_and(|file| file.write_all(head).is_err()) {
                    *log_file = None;
                }
                tail.push(chunk);
                *total_bytes += chunk.len();
            }
        })
    }

    /// Returns a snapshot of the parser's state.
    pub fn get_parser(&self) -> OutputParser {
        self.state.lock().parser.clone()
    }

    /// Appends the tail to the log file, and returns the complete lines of the tail.
    pub fn finish_capture(&self) -> String {
        let CaptureState { tail, log_file, total_bytes, .. } = &mut *self.state.lock();
        let mut tail = tail.as_bytes();
        if let Some(mut file) = log_file.take() {
            let unwritten_bytes = total_bytes.saturating_sub(HEAD_BYTES);
            let omitted_bytes = unwritten_bytes.saturating_sub(tail.len());
            if omitted_bytes > 0 {
                file.write_all(format!("\n[mqwarden omitted {omitted_bytes} bytes]\n").as_bytes()).ok();
            }
            file.write_all(&tail[tail.len() - (unwritten_bytes - omitted_bytes)..]).ok();
        }
        // A truncated first line is dropped, since redaction needs the start of a line to detect a row or a secret.
        if *total_bytes > TAIL_BYTES {
            tail = tail.splitn(2, |byte| *byte == b'\n').nth(1).unwrap_or_default();
        }
        String::from_utf8_lossy(tail).into_owned()
    }
}
