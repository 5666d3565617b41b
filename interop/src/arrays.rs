//! Conversion to and from `ndarray`.

use ndarray::{Array, ArrayD, Dimension};
use tensorjack::{CoreError, Device, Element, Result, Tensor};

/// An array on any device. On the CPU, one in row-major order is not copied.
pub fn from_ndarray<T: Element, D: Dimension>(
    array: Array<T, D>,
    device: &Device,
) -> Result<Tensor> {
    let (shape, len) = (array.shape().to_vec(), array.len());
    if !array.is_standard_layout() {
        return Tensor::from_vec(array.iter().copied().collect(), shape, device);
    }
    // An array that was sliced in place keeps the elements that it has dropped.
    let (mut values, first) = array.into_raw_vec_and_offset();
    values.drain(..first.unwrap_or(0));
    values.truncate(len);
    Tensor::from_vec(values, shape, device)
}

/// A copy of a tensor, from any device. `T` must match its dtype.
pub fn to_ndarray<T: Element>(tensor: &Tensor) -> Result<ArrayD<T>> {
    ArrayD::from_shape_vec(tensor.shape(), tensor.to_vec()?)
        .map_err(|error| CoreError::invalid_argument("to_ndarray", error.to_string()))
}
