//! How a device fails.

use baton_pages::PoolError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The device cannot run this model or this setting. The text says what and, if it can, what would work.
    #[error("{0}")]
    Unsupported(String),
    #[error("out of memory: {bytes} bytes for {what}")]
    OutOfMemory { what: &'static str, bytes: usize },
    #[error("a copy reaches outside the page pool, or its buffer has the wrong length")]
    BadSpan,
    #[error("a step cannot run: {0}")]
    BadStep(String),
    /// The driver or a library failed. The device must not be used again.
    #[error("{0}")]
    Driver(String),
    /// Another rank has died, frozen or failed. The device must not be used again.
    #[error("{0}")]
    Group(String),
}

impl From<PoolError> for Error {
    fn from(error: PoolError) -> Self {
        match error {
            PoolError::Unsupported(why) => Self::Unsupported(why),
            PoolError::OutOfMemory { what, bytes } => Self::OutOfMemory { what, bytes },
            PoolError::BadSpan => Self::BadSpan,
            PoolError::Device(cause) => Self::Driver(cause),
        }
    }
}

impl From<Error> for PoolError {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported(why) => Self::Unsupported(why),
            Error::OutOfMemory { what, bytes } => Self::OutOfMemory { what, bytes },
            Error::BadSpan => Self::BadSpan,
            Error::BadStep(cause) | Error::Driver(cause) | Error::Group(cause) => Self::Device(cause),
        }
    }
}
