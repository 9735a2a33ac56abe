//! Reads the robot and the secrets from the job files on a command line.

use std::{collections::BTreeSet, ffi::OsString, fs::File, io::Read, path::Path};

use mqwarden_core::job::JobFile;

const JOB_FILE_EXTENSIONS: [&str; 4] = [".json", ".yaml", ".yml", ".job"];
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_FILE_COUNT: usize = 20;

/// Returns the merged contents of the job files that `command` names, including those in a `sh -c` script.
pub fn read_job_files(command: &[OsString]) -> JobFile {
    let arguments = Vec::from_iter(command.iter().map(|argument| argument.to_string_lossy()));
    let tokens = Vec::from_iter(arguments.iter().flat_map(|argument| argument.split_whitespace()));
    let unquoted_tokens = tokens.iter().map(|token| token.trim_matches(['"', '\'', ';']));
    let candidates = arguments.iter().map(|argument| &**argument).chain(unquoted_tokens);
    let has_extension =
        |path: &&str| JOB_FILE_EXTENSIONS.iter().any(|extension| path.to_lowercase().ends_with(extension));
    let paths = BTreeSet::from_iter(candidates.filter(has_extension)).into_iter().map(Path::new);
    let mut merged = JobFile::default();
    // Only regular files are read, since reading a pipe would consume the job's input.
    for path in paths.filter(|path| path.is_file()).take(MAX_FILE_COUNT) {
        let file = read_job_file(path, &tokens);
        merged.robot_config = merged.robot_config.or(file.robot_config);
        merged.secrets.extend(file.secrets);
    }
    merged
}

/// If the file is not UTF-8, logs a warning and still returns its ASCII values.
fn read_job_file(path: &Path, tokens: &[&str]) -> JobFile {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)).ok();
    let mut file = JobFile::parse(&String::from_utf8_lossy(&bytes), tokens.iter().copied());
    // An error without `error_len` is a character that `MAX_FILE_BYTES` has truncated.
    if std::str::from_utf8(&bytes).is_err_and(|error| error.error_len().is_some()) {
        tracing::warn!(
            path = %path.display(),
            "the job file is not UTF-8, so its non-ASCII text cannot be read; save it as UTF-8"
        );
        if let Some(title) = file.robot_config.as_mut().and_then(|robot| robot.title.as_mut())
            && !title.is_ascii()
        {
            *title = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        }
    }
    file
}
