//! Records a function's ops as a [`Graph`], which can be saved, printed, and replayed on any device.
//!
//! Start at [`Graph::record`], and run what [`Graph::plan`] makes of it.

mod file;
mod graph;
mod plan;
mod print;
mod record;
mod rewrite;

pub use graph::Graph;
pub use plan::Plan;

#[cfg(doctest)]
#[doc = include_str!("../../docs/graphs.md")]
struct GraphsPage;
