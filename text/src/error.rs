//! The crate's error.

use std::fmt;

use tensorjack::CoreError;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, shown as one message that includes its causes.
pub struct Error(anyhow::Error);

impl Error {
    /// The failure of an op or of a model's loading behind this one, such as running out of memory.
    pub fn core_error(&self) -> Option<&CoreError> {
        self.0.chain().find_map(|cause| match cause.downcast_ref() {
            Some(inner @ Self(_)) => inner.core_error(),
            None => cause.downcast_ref(),
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut message = self.0.to_string();
        for cause in self.0.chain().skip(1).map(ToString::to_string) {
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        f.write_str(&message)
    }
}

/// The message again, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self(error)
    }
}

impl From<CoreError> for Error {
    fn from(error: CoreError) -> Self {
        Self(error.into())
    }
}

impl From<tensorjack_train::Error> for Error {
    fn from(error: tensorjack_train::Error) -> Self {
        Self(error.into())
    }
}

/// As anyhow's, for a function that returns [`Error`].
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(anyhow::anyhow!($($message)+).into());
        }
    };
}
pub(crate) use ensure;
