//! Every kernel that is not elementwise. Each file has a function that plans and launches, and a
//! [`Kernel`](crate::device::Kernel) that writes the code.
//!
//! No kernel adds floats with atomics, so results repeat bit for bit.

mod attention;
mod attention_backward;
mod cross_entropy;
mod gather;
mod map;
mod norm_backward;
mod normalize;
mod packed;
mod partition;
mod patches;
mod pool;
mod producer;
mod product;
mod reduce;
mod rows;
mod scan;
mod scatter;
mod sort;
mod stage;
mod tile;

pub(crate) use attention::{attention, takes_attention};
pub(crate) use attention_backward::{attention_backward, takes_attention_backward};
pub(crate) use cross_entropy::cross_entropy;
pub(crate) use gather::{dequantize, embedding, gather};
pub(crate) use map::{Map, MapParameters, Rank};
pub(crate) use norm_backward::norm_backward;
pub(crate) use normalize::{MAX_ROW, Normalization, Normalize};
pub(crate) use packed::reads_format;
pub(crate) use pool::Pooling;
pub(crate) use producer::Producer;
pub(crate) use product::{Product, takes_convolution};
pub(crate) use reduce::{Reduce, arg_reduce};
pub(crate) use scan::scan;
pub(crate) use scatter::scatter;
pub(crate) use sort::sort;

/// `shape` with another size along `dim`.
pub(crate) fn with_size(shape: &[usize], dim: usize, size: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[dim] = size;
    shape
}
