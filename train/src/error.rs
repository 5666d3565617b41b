//! The trainer's error.

use std::fmt::{self, Display};

use tensorjack::CoreError;

/// Why a run did not start, or stopped. The message includes its cause.
#[derive(Clone)]
pub struct Error {
    message: String,
    cause: Option<CoreError>,
}

impl Error {
    /// The failure of an op or a file behind this one, such as running out of memory.
    pub fn core_error(&self) -> Option<&CoreError> {
        self.cause.as_ref()
    }

    pub(crate) fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            cause: None,
        }
    }

    pub(crate) fn within(self, context: impl Display) -> Self {
        Self {
            message: format!("{context}: {}", self.message),
            ..self
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The message again, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.as_ref().map(|cause| cause as _)
    }
}

impl From<CoreError> for Error {
    fn from(cause: CoreError) -> Self {
        Self {
            message: cause.to_string(),
            cause: Some(cause),
        }
    }
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::new(format_args!($($message)+)));
        }
    };
}
pub(crate) use ensure;
