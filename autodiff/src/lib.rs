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
//! unless it is wrapped in [`custom_backward`]. Gradients are not themselves tracked, so there are
//! no second derivatives.

mod check;
mod custom;
mod graph;
mod record;
mod rules;
mod walk;

pub use check::GradientCheck;
pub use custom::custom_backward;
pub use record::{is_tracked, named_variable, variable};
pub use walk::{backward, grad};
