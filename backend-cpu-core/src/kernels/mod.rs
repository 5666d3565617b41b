//! The kernels. Each takes operands that the interface has validated, and none that is empty.

pub(crate) mod attention;
pub(crate) mod copy;
pub(crate) mod create;
pub(crate) mod elementwise;
pub(crate) mod fourier;
pub(crate) mod index;
pub(crate) mod interpolate;
pub(crate) mod loss;
pub(crate) mod norm;
pub(crate) mod order;
pub(crate) mod phases;
pub(crate) mod pool;
pub(crate) mod product;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod rows;
pub(crate) mod scan;

mod arithmetic;
mod fold;
mod math;
mod vector;

/// Elements that are converted and computed at once: few enough to stay in the first cache.
const STRIP: usize = 1024;

/// Elements of light work that are worth handing to another thread.
const TASK: usize = 16 * STRIP;

/// A shape as `[outer, size, inner]` around `dim`.
fn around(shape: &[usize], dim: usize) -> [usize; 3] {
    [
        shape[..dim].iter().product(),
        shape[dim],
        shape[dim + 1..].iter().product(),
    ]
}

/// How many rows of `len` elements make a task.
fn rows_a_task(len: usize) -> usize {
    TASK.div_ceil(len)
}

/// The elements in a task of a pass over `total`. Memory streams fastest in long runs.
fn task_len(total: usize) -> usize {
    TASK * (total / (8 * TASK * crate::parallel::threads())).clamp(1, 16)
}
