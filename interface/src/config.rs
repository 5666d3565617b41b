//! Checked configuration.

use crate::Result;

/// A configuration that can tell whether it makes sense.
///
/// Every constructor that takes a config calls [`validate`](Self::validate) first.
pub trait ValidatableConfig {
    /// Returns [`CoreError::invalid_config`](crate::CoreError::invalid_config), naming the
    /// setting and its value, if any setting is unusable.
    fn validate(&self) -> Result<()>;
}
