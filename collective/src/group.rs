//! What a transport implements.

use std::any::Any;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tensorjack::backend::Collective;
use tensorjack::{Result, Spec, Tensor};

/// One rank's end of a transport. Use it through a [`Communicator`](crate::Communicator).
///
/// # For implementors
///
/// A call must not wait for ever: once another rank has failed, or after a time that you state,
/// give an error or end the process with a message.
pub trait Group: Send + Sync {
    /// From 0 to one less than the size.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// Sends `message` to each of `peers`, and gives the next message from each. Lengths may differ.
    fn exchange(&self, message: &[u8], peers: &[usize]) -> Result<Vec<Vec<u8>>>;

    /// Gives a tensor of `output` on the device of `x`.
    ///
    /// The ranks have agreed on the call. There are two or more, `x` is not empty and has no
    /// interceptors, and no sum is of `bool` or of a half type. A sum must be the same on every rank.
    fn run(&self, collective: Collective, x: &Tensor, output: &Spec) -> Result<Tensor>;
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn waited(rank: usize, whom: &str, timeout: Duration) -> String {
    format!("rank {rank} has waited for {whom} past the limit of {timeout:?}")
}

pub(crate) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref().copied())
        .unwrap_or("it panicked")
}
