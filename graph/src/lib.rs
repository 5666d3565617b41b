//! Records a function's ops as a [`Graph`], which can be saved, printed, and replayed on any device.
//!
//! ```
//! use tensorjack::{DType, Tensor};
//! use tensorjack_graph::Graph;
//!
//! let device = tensorjack_cpu::device()?;
//! let x = Tensor::randn([2, 8], 0, DType::F32, &device)?;
//! let graph = Graph::record(&[&x], |x| Ok(vec![x[0].mul(&x[0].sigmoid()?)?]))?;
//! let plan = graph.plan(&device)?;
//! assert!(plan.graph().ops().map(|op| op.name()).eq(["silu"]));
//! assert_eq!(plan.run(&[&x])?[0].shape(), [2, 8]);
//! # Ok::<(), tensorjack::CoreError>(())
//! ```

mod file;
mod graph;
mod plan;
mod print;
mod record;
mod rewrite;

pub use graph::Graph;
pub use plan::Plan;
