//! The one error type.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::error::Error;
use core::fmt;

use crate::DType;

/// A result whose error is a [`CoreError`] unless another is named.
pub type Result<T, E = CoreError> = core::result::Result<T, E>;

/// Everything that can go wrong in the interface or in a backend.
///
/// Build one with a constructor, and wrap it in your own error with `#[from]`:
///
/// ```
/// # use tensorjack::CoreError;
/// #[derive(Debug, thiserror::Error)]
/// enum MyError {
///     #[error(transparent)]
///     Core(#[from] CoreError),
/// }
/// let error = MyError::from(CoreError::invalid_config("x"));
/// assert_eq!(error.to_string(), "invalid configuration: x");
/// ```
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum CoreError {
    /// A setting is out of range or malformed.
    #[error("invalid configuration: {message}")]
    #[non_exhaustive]
    InvalidConfig {
        message: String,
        source: Option<Cause>,
    },

    /// A tensor does not have the one shape that it must have.
    #[error("shape mismatch: expected {expected:?}, got {actual:?}")]
    #[non_exhaustive]
    ShapeMismatch {
        expected: Vec<usize>,
        actual: Vec<usize>,
    },

    /// Sizes or ranks that must agree do not.
    #[error("dimension mismatch: {message}")]
    #[non_exhaustive]
    DimMismatch { message: String },

    /// An op was called with shapes, dtypes, devices or attributes that it does not take.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    InvalidArgument { op: String, message: String },

    /// An index tensor holds a value that is negative or too large.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    IndexOutOfRange { op: String, message: String },

    /// The backend does not have this dtype.
    #[error("{op}: {dtype} is unsupported on {device}")]
    #[non_exhaustive]
    Unsupported {
        op: String,
        dtype: DType,
        device: String,
    },

    /// A backend or device is missing, or cannot be opened.
    #[error("device not available: {message}")]
    #[non_exhaustive]
    DeviceNotAvailable {
        message: String,
        source: Option<Cause>,
    },

    /// A tensor is larger than the device's largest buffer.
    #[error(
        "{op}: a tensor of {requested} bytes is over the limit of {limit} bytes a buffer on {device}"
    )]
    #[non_exhaustive]
    BufferTooLarge {
        op: String,
        requested: u64,
        limit: u64,
        device: String,
    },

    /// An allocation failed.
    #[error("out of memory: {message}")]
    #[non_exhaustive]
    OutOfMemory {
        message: String,
        source: Option<Cause>,
    },

    /// A kernel did not compile, launch or finish.
    #[error("kernel error: {message}")]
    #[non_exhaustive]
    Kernel {
        message: String,
        source: Option<Cause>,
    },

    /// A feature does not exist.
    #[error("not implemented: {feature}")]
    #[non_exhaustive]
    NotImplemented { feature: String },

    /// Reading or writing failed.
    #[error("I/O error: {message}")]
    #[non_exhaustive]
    Io {
        message: String,
        source: Option<Cause>,
    },
}

impl CoreError {
    /// A setting is out of range or malformed.
    pub fn invalid_config(message: impl Into<String>) -> Self {
        Self::InvalidConfig {
            message: message.into(),
            source: None,
        }
    }

    /// A tensor does not have the one shape that it must have.
    pub fn shape_mismatch(expected: impl Into<Vec<usize>>, actual: impl Into<Vec<usize>>) -> Self {
        Self::ShapeMismatch {
            expected: expected.into(),
            actual: actual.into(),
        }
    }

    /// Sizes or ranks that must agree do not.
    pub fn dim_mismatch(message: impl Into<String>) -> Self {
        Self::DimMismatch {
            message: message.into(),
        }
    }

    /// The op named `op` does not take what it was given.
    #[cold]
    pub fn invalid_argument(op: impl Into<String>, message: impl Into<String>) -> Self {
        Self::InvalidArgument {
            op: op.into(),
            message: message.into(),
        }
    }

    /// The op named `op` met an index outside `0..size`. Pass the index if it is known.
    pub fn index_out_of_range(op: impl Into<String>, index: Option<i64>, size: usize) -> Self {
        let index = index.map_or("an index".into(), |index| format!("index {index}"));
        Self::IndexOutOfRange {
            op: op.into(),
            message: format!("{index} is out of range for a dim of size {size}"),
        }
    }

    /// The device named `device` does not have `dtype`.
    pub fn unsupported(op: impl Into<String>, dtype: DType, device: impl Into<String>) -> Self {
        Self::Unsupported {
            op: op.into(),
            dtype,
            device: device.into(),
        }
    }

    /// A backend or device is missing, or cannot be opened.
    pub fn device_not_available(message: impl Into<String>) -> Self {
        Self::DeviceNotAvailable {
            message: message.into(),
            source: None,
        }
    }

    /// An allocation failed.
    pub fn oom(message: impl Into<String>) -> Self {
        Self::OutOfMemory {
            message: message.into(),
            source: None,
        }
    }

    /// A kernel did not compile, launch or finish.
    pub fn kernel(message: impl Into<String>) -> Self {
        Self::Kernel {
            message: message.into(),
            source: None,
        }
    }

    /// A feature does not exist.
    pub fn not_implemented(feature: impl Into<String>) -> Self {
        Self::NotImplemented {
            feature: feature.into(),
        }
    }

    /// Reading or writing failed.
    pub fn io(message: impl Into<String>) -> Self {
        Self::Io {
            message: message.into(),
            source: None,
        }
    }

    /// Keeps `cause` as this error's [`source`](Error::source).
    ///
    /// Only errors that another error can cause keep one: those from `invalid_config`,
    /// `device_not_available`, `oom`, `kernel` and `io`.
    #[must_use]
    pub fn with_source(mut self, cause: impl Error + Send + Sync + 'static) -> Self {
        if let Self::InvalidConfig { source, .. }
        | Self::DeviceNotAvailable { source, .. }
        | Self::OutOfMemory { source, .. }
        | Self::Kernel { source, .. }
        | Self::Io { source, .. } = &mut self
        {
            *source = Some(Cause(Arc::new(cause)));
        }
        self
    }

    /// Names the op that the caller wrote, in place of the step of it that failed.
    pub(crate) fn within(mut self, name: &str) -> Self {
        if let Self::InvalidArgument { op, .. }
        | Self::Unsupported { op, .. }
        | Self::BufferTooLarge { op, .. } = &mut self
        {
            *op = name.into();
        }
        self
    }
}

#[cfg(feature = "std")]
impl From<std::io::Error> for CoreError {
    fn from(error: std::io::Error) -> Self {
        Self::io(format!("{error}")).with_source(error)
    }
}

/// The error behind a [`CoreError`]. It is shared, so that one failure can reach many results.
#[derive(Clone)]
pub struct Cause(Arc<dyn Error + Send + Sync>);

impl core::ops::Deref for Cause {
    type Target = dyn Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Returns an `InvalidArgument` error for the op unless the condition holds.
macro_rules! require {
    ($condition:expr, $op:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::CoreError::invalid_argument($op, alloc::format!($($message)+)));
        }
    };
}
pub(crate) use require;

#[cfg(all(test, feature = "std"))]
mod tests {
    use alloc::string::ToString;
    use core::error::Error;
    use std::io;

    use super::CoreError;

    #[test]
    fn each_constructor_says_its_kind_and_its_cause() {
        for (error, message) in [
            (
                CoreError::shape_mismatch([2, 3], [3]),
                "shape mismatch: expected [2, 3], got [3]",
            ),
            (CoreError::dim_mismatch("x"), "dimension mismatch: x"),
            (
                CoreError::device_not_available("x"),
                "device not available: x",
            ),
            (CoreError::oom("x"), "out of memory: x"),
            (CoreError::kernel("x"), "kernel error: x"),
            (CoreError::not_implemented("x"), "not implemented: x"),
            (CoreError::io("x"), "I/O error: x"),
        ] {
            assert_eq!(error.to_string(), message);
        }
    }

    #[test]
    fn a_clone_keeps_a_source_that_can_be_downcast() {
        let error = CoreError::from(io::Error::from(io::ErrorKind::StorageFull)).clone();
        let source = error
            .source()
            .and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(
            source.map(io::Error::kind),
            Some(io::ErrorKind::StorageFull)
        );
    }
}
