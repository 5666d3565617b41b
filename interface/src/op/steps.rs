//! What decompositions share.

use alloc::vec;
use alloc::vec::Vec;

use crate::backend::DeviceKind;
use crate::{DType, Device, Result, Tensor};

/// The most bytes of an intermediate that is made a block at a time. `on_host` suits a processor's
/// caches, where a GPU needs more work in each launch.
pub(super) fn block_bytes(device: &Device, on_host: usize) -> usize {
    const ON_GPU: usize = 128 << 20;
    let info = device.info();
    let wanted = if info.kind() == DeviceKind::Gpu {
        ON_GPU
    } else {
        on_host
    };
    info.max_buffer_bytes().min(wanted as u64) as usize
}

/// `x` in the dtype that it is computed in.
pub(super) fn widen(x: &Tensor) -> Result<Tensor> {
    x.cast(x.dtype().accumulator())
}

/// `x` as a matrix whose rows run along its last dim.
pub(super) fn as_rows(x: &Tensor) -> Result<Tensor> {
    let (leading, last) = x.shape().split_at(x.rank() - 1);
    x.reshape([leading.iter().product(), last[0]])
}

/// A vector, shaped to broadcast along `dim` of a tensor of rank `rank`.
pub(super) fn along_dim(vector: &Tensor, dim: usize, rank: usize) -> Result<Tensor> {
    vector.reshape(crate::shape::with_size(&vec![1; rank], dim, vector.numel()))
}

/// Joins the parts of a result that was computed piece by piece. One part is not copied.
pub(super) fn join(mut parts: Vec<Tensor>, dim: usize) -> Result<Tensor> {
    if parts.len() == 1 {
        Ok(parts.swap_remove(0))
    } else {
        Tensor::cat(&parts, dim)
    }
}

/// A table from the host, in the dtype and on the device of `like`, which is `f32` or `f64`.
pub(super) fn upload(
    values: impl Iterator<Item = f64>,
    shape: impl AsRef<[usize]>,
    like: &Tensor,
) -> Result<Tensor> {
    match like.dtype() {
        DType::F64 => Tensor::from_vec(values.collect(), shape, like.device()),
        _ => Tensor::from_vec(
            values.map(|value| value as f32).collect(),
            shape,
            like.device(),
        ),
    }
}
