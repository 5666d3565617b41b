//! Every kernel that is not elementwise. Each file has a function that plans and launches, and a
//! [`Kernel`](crate::device::Kernel) that writes the code.
//!
//! No kernel adds floats with atomics, so results repeat bit for bit.

mod attention;
mod dot;
mod gather;
mod lanes;
mod map;
mod normalize;
mod packed;
mod product;
mod reduce;
mod rope;
mod rows;
mod scan;
mod scatter;
mod sort;
mod tensor_cores;
mod tile;
mod tiled;

pub(crate) use attention::{attention, takes_attention};
pub(crate) use gather::{dequantize, embedding, gather};
pub(crate) use map::{Map, MapParameters, Rank};
pub(crate) use normalize::{MAX_ROW, Normalization, normalize};
pub(crate) use packed::reads_format;
pub(crate) use product::{linear, matmul, packed_matmul};
pub(crate) use reduce::{arg_reduce, reduce};
pub(crate) use rope::rope;
pub(crate) use scan::scan;
pub(crate) use scatter::scatter;
pub(crate) use sort::sort;
pub(crate) use tensor_cores::{Cubek, TensorCores};

/// `shape` with another size along `dim`.
fn with_size(shape: &[usize], dim: usize, size: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[dim] = size;
    shape
}
