//! Turns whatever stops the decoder, a panic too, into an error about the file.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parquet::errors::ParquetError;

use crate::backfill::files::FileError;

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

/// An error that may not know its file yet.
pub enum DecodeError {
    Known(Box<FileError>),
    Corrupt(String),
}

impl DecodeError {
    pub fn corrupt(cause: &str) -> Self {
        Self::Corrupt(cause.to_owned())
    }

    pub fn in_column(self, name: &str) -> Self {
        match self {
            Self::Corrupt(cause) => Self::Corrupt(format!("column {name:?}: {cause}")),
            known => known,
        }
    }
}

impl From<FileError> for DecodeError {
    fn from(error: FileError) -> Self {
        Self::Known(Box::new(error))
    }
}

impl From<ParquetError> for DecodeError {
    fn from(error: ParquetError) -> Self {
        // The store's errors travel through the decoder inside an `io::Error`.
        if let ParquetError::External(inner) = &error
            && let Some(inner) = inner.downcast_ref().and_then(io::Error::get_ref)
            && let Some(known) = inner.downcast_ref::<FileError>()
        {
            return known.clone().into();
        }
        Self::Corrupt(error.to_string())
    }
}

/// After an error, what `decode` touched must not be used again.
pub fn guarded<T>(
    url: &str,
    decode: impl FnOnce() -> Result<T, DecodeError>,
) -> Result<T, FileError> {
    // The process's own hook, which is set by now, would print a crash and exit.
    static QUIETENED: Once = Once::new();
    QUIETENED.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_DECODING.get() {
                usual(panic);
            }
        }));
    });
    IS_DECODING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(decode));
    IS_DECODING.set(false);
    match outcome.unwrap_or_else(|_| Err(DecodeError::corrupt("the decoder gave up"))) {
        Ok(value) => Ok(value),
        Err(DecodeError::Known(error)) => Err(*error),
        Err(DecodeError::Corrupt(cause)) => {
            let cause = format!("the Parquet is corrupt ({cause})");
            Err(FileError::damaged(url, cause))
        }
    }
}
