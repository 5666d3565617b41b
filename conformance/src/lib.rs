//! The conformance suite for tensorjack backends.

mod array;
mod case;
mod compare;
mod error;
mod files;
mod harness;
mod number;
mod oracle;
mod report;
mod suite;

pub use case::Case;
pub use case::file::CaseFile;
pub use case::replay::Replayed;
pub use case::run::Gradients;
pub use compare::Tolerance;
pub use error::Error;
#[doc(hidden)]
pub use harness::__run_family;
pub use report::{Failure, Report};
pub use suite::Suite;
