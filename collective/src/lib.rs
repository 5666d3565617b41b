//! Collectives on [`tensorjack`]'s tensors, with gradients.
//!
//! ```
//! use std::time::Duration;
//! use tensorjack::{CoreError, Tensor};
//!
//! let device = tensorjack_cpu::device()?;
//! let sums = tensorjack_collective::run_threads(3, Duration::from_secs(60), |ranks| {
//!     let own = Tensor::from_vec(vec![ranks.rank() as f32], [], &device)?;
//!     ranks.all_reduce(&own)?.item::<f32>()
//! })?;
//! assert_eq!(sums, [3.0; 3]);
//! # Ok::<(), CoreError>(())
//! ```
//!
//! Each rank runs the same code with its own [`Communicator`]. [`run_threads`] makes ranks of threads,
//! and `run_mpi`, behind the feature `mpi`, of processes. [`Communicator::on_device`] adds NCCL to
//! either. To bring another transport, implement [`Group`] and [`check`] it.

mod communicator;
mod gradients;
mod group;
#[cfg(feature = "mpi")]
mod mpi;
mod suite;
mod threads;

#[cfg(feature = "mpi")]
pub use self::mpi::run_mpi;
pub use communicator::Communicator;
pub use group::Group;
pub use suite::check;
pub use tensorjack::backend::Collective;
pub use threads::run_threads;
