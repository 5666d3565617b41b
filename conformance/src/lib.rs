//! Tells the author of a tensorjack backend whether its numbers are right.
//!
//! Seeded cases cover each op in each dtype and layout. An oracle that shares no code with any
//! backend judges them, against one stated bound for each op.
//!
//! | To | Use |
//! |---|---|
//! | Run the suite under `cargo test` | [`conformance_tests!`] |
//! | Run part of it, or write reports | [`Suite`], [`Report`] |
//! | Run a saved case | [`CaseFile`], [`Case::replay`] |
//! | Check a custom op's kernel | [`check_custom_op`] |
//! | Find the first wrong layer of a model | [`ObservationFile`], [`Diff`] |
//! | Check or time each op of a real workload | [`Shadow`], [`Profile`] |
//! | Time common ops, one at a time | [`time_ops`] |
//!
//! ```
//! use tensorjack_conformance::Suite;
//!
//! let device = tensorjack_cpu::device()?;
//! let report = Suite::new().with_filter("/softmax/f32/offset/").run(&device);
//! assert!(report.passed(), "{report}");
//! # Ok::<(), tensorjack::CoreError>(())
//! ```

mod array;
mod case;
mod compare;
mod custom;
mod diff;
mod error;
mod files;
mod harness;
mod host;
mod markup;
mod number;
mod observations;
mod oracle;
mod profile;
mod report;
mod shadow;
mod suite;
mod timing;

pub use case::Case;
pub use case::file::CaseFile;
pub use case::replay::Replayed;
pub use case::run::Gradients;
pub use compare::Tolerance;
pub use custom::check_custom_op;
pub use diff::{Comparison, Diff, DiffReport};
pub use error::Error;
#[doc(hidden)]
pub use harness::__run_test;
pub use observations::ObservationFile;
pub use profile::{Profile, ProfileReport, ProfiledOp};
pub use report::{Failure, Report};
pub use shadow::{Shadow, ShadowFailure, ShadowReport};
pub use suite::Suite;
pub use timing::{OpTime, time_ops};

#[cfg(doctest)]
#[doc = include_str!("../../docs/conformance.md")]
struct ConformancePage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/writing-a-backend.md")]
struct WritingABackendPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/debugging.md")]
struct DebuggingPage;
