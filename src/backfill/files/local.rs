//! Files on a mounted file system.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use walkdir::WalkDir;

use super::glob::Glob;
use super::order::Matches;
use super::{File, FileError};

pub fn list(glob: &Glob, matches: &mut Matches) -> Result<(), FileError> {
    let base = std::path::absolute(Path::new(".").join(&glob.base));
    let base = base.map_err(|error| failure(&glob.base, &error))?;
    let below = |path: &Path| {
        let below = path.strip_prefix(&base).unwrap_or(path);
        below.to_string_lossy().into_owned()
    };
    let walk = WalkDir::new(&base).follow_links(true).into_iter();
    for entry in walk.filter_entry(|entry| glob.enters(&below(entry.path()))) {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => {
                let path = error.path().unwrap_or(&base);
                // A link back to a parent has no error of the system, and leads to nothing new.
                let Some(cause) = error.io_error() else {
                    continue;
                };
                let is_absent = is_missing(cause) && !path.is_symlink();
                if is_absent || !glob.enters(&below(path)) {
                    continue;
                }
                let url = path.to_string_lossy();
                return Err(if is_missing(cause) {
                    FileError::refused(&url, "it links to nothing", "Mend the link")
                } else {
                    failure(&url, cause)
                });
            }
        };
        let is_meant = match entry.depth() {
            0 => glob.may_name_file(),
            _ => glob.takes(&below(entry.path())),
        };
        if is_meant && !entry.path().is_dir() {
            let file = listed(entry.path())?;
            let real_path = fs::canonicalize(&file.url).map_err(|it| failure(&file.url, &it))?;
            matches.add_at(real_path.to_string_lossy().into_owned(), file)?;
        }
    }
    Ok(())
}

fn listed(path: &Path) -> Result<File, FileError> {
    let url = path.to_string_lossy();
    if path.to_str().is_none() {
        let cause = "its name is not UTF-8";
        return Err(FileError::refused(&url, cause, "Rename it"));
    }
    let metadata = fs::metadata(path).map_err(|error| failure(&url, &error))?;
    if !metadata.is_file() {
        let cause = "it is a pipe, socket or device, which cannot be read twice";
        return Err(FileError::refused(&url, cause, "Save it as a file"));
    }
    Ok(described(&url, &metadata))
}

fn described(url: &str, metadata: &Metadata) -> File {
    File {
        url: url.to_owned(),
        size: metadata.len(),
        version: format!("{}.{:09}", metadata.mtime(), metadata.mtime_nsec()),
    }
}

pub fn describe(url: &str) -> Result<Option<File>, FileError> {
    match fs::metadata(url) {
        Ok(metadata) => Ok(metadata.is_file().then(|| described(url, &metadata))),
        Err(error) if is_missing(&error) => Ok(None),
        Err(error) => Err(failure(url, &error)),
    }
}

fn check(file: &File) -> Result<(), FileError> {
    file.confirm(describe(&file.url)?.as_ref())
}

pub fn open(file: &File) -> Result<fs::File, FileError> {
    check(file)?;
    fs::File::open(&file.url).map_err(|error| failure(&file.url, &error))
}

/// Fills `into`, and then makes sure that the bytes are those of the listed file.
pub fn read(file: &File, opened: &fs::File, at: u64, into: &mut [u8]) -> Result<(), FileError> {
    let read = opened.read_exact_at(into, at);
    // The name may have passed to another file, and the open one may have been written to.
    check(file)?;
    let metadata = opened.metadata().map_err(|it| failure(&file.url, &it))?;
    file.confirm(Some(&described(&file.url, &metadata)))?;
    read.map_err(|error| failure(&file.url, &error))
}

fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

fn failure(url: &str, error: &io::Error) -> FileError {
    if is_missing(error) {
        FileError::gone(url)
    } else if error.kind() == ErrorKind::PermissionDenied {
        FileError::refused(url, error, "Let the user that runs weir read it")
    } else {
        FileError::unreachable(url, error)
    }
}
