//! The conformance suite for tensorjack backends.

mod array;
mod case;
mod compare;
mod error;
mod files;
mod number;

pub use case::Case;
pub use case::file::CaseFile;
pub use case::replay::Replayed;
pub use case::run::Gradients;
pub use compare::Tolerance;
pub use error::Error;
