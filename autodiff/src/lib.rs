//! Reverse-mode gradients for every tensorjack backend.
//!
//! ```
//! use tensorjack::Tensor;
//! use tensorjack_autodiff::{grad, variable};
//!
//! let x = variable(&Tensor::from_vec(vec![1.0_f32, -3.0], [2], &tensorjack_cpu::device()?)?)?;
//! let loss = x.mul(&x)?.sum_all()?;
//! assert_eq!(grad(&loss, &[&x])?[0].to_vec::<f32>()?, [2.0, -6.0]);
//! # Ok::<(), tensorjack::CoreError>(())
//! ```
//!
//! A [`variable`] is an ordinary [`Tensor`](tensorjack::Tensor) that carries an interceptor, so
//! model code is the same for training and inference, the forward pass keeps the backend's own
//! kernels, and ops on other tensors cost nothing extra. [`Tensor::detach`](tensorjack::Tensor::detach)
//! gives an untracked tensor again.
//!
//! A gradient is right or is an error. A custom op is differentiated through its portable version,
//! unless it is wrapped in [`custom_backward`]. [`tracked_grad`] gives second derivatives, [`vjp`] a
//! vector-Jacobian product, and [`checkpoint`] trades time for memory.

mod check;
mod checkpoint;
mod custom;
mod differentiate;
mod graph;
mod record;
mod rules;
mod sums;
mod walk;

pub use check::GradientCheck;
pub use checkpoint::checkpoint;
pub use custom::custom_backward;
pub use differentiate::{backward, backward_each, grad, tracked_grad, vjp};
pub use graph::Graph;
pub use record::{is_tracked, named_variable, variable};
