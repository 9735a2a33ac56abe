//! Reads the config file, and the secret files and scripts that it or a flag names.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::parse::UsageError;

const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadFileError {
    #[error("{} is over the limit of 16 MiB", .0.display())]
    TooLarge(PathBuf),
    #[error("{} is not UTF-8; save it as UTF-8", .0.display())]
    NotUtf8(PathBuf),
    #[error("cannot read {}: {error}", path.display())]
    Io { path: PathBuf, error: io::Error },
}

impl From<ReadFileError> for UsageError {
    fn from(error: ReadFileError) -> Self {
        Self(error.to_string())
    }
}

/// Reads a UTF-8 file of at most 16 MiB, and strips its byte order mark.
pub fn read_text_file(path: &Path) -> Result<String, ReadFileError> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text)) {
        Ok(byte_count) if byte_count as u64 > MAX_FILE_BYTES => Err(ReadFileError::TooLarge(path.to_owned())),
        Ok(_) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(ReadFileError::NotUtf8(path.to_owned())),
        Err(error) => Err(ReadFileError::Io { path: path.to_owned(), error }),
    }
}
