//! Showing a tensor to people.

use alloc::vec::Vec;
use core::fmt::{self, Display, Formatter};

use super::Tensor;
use crate::{DType, Element, Result};

/// A tensor with more elements than this shows only the ends of its dims.
const SHOWN_WHOLE: usize = 1000;
const SHOWN_AT_EACH_END: usize = 3;

/// Shows the shape, dtype and device. It does not read the values.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Tensor({:?}, {}, {})",
            self.shape(),
            self.dtype(),
            self.device
        )
    }
}

/// Shows the values, a row on each line, or the error that reading them gave. Waits for the device.
///
/// A width or a precision applies to each value, as in `{:8.3}`. Past 1,000 elements, only the ends
/// of each dim are read and shown. The text is for people, and may change.
impl Display for Tensor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let written = match self.dtype() {
            DType::Bool => write_as::<bool>(self, f),
            DType::F64 => write_as::<f64>(self, f),
            dtype if dtype.is_float() => write_as::<f32>(self, f),
            DType::U32 => write_as::<u32>(self, f),
            DType::I64 => write_as::<i64>(self, f),
            _ => write_as::<i32>(self, f),
        };
        written.unwrap_or_else(|error| write!(f, "{self:?}: {error}"))
    }
}

fn write_as<T: Element + fmt::Debug>(x: &Tensor, f: &mut Formatter<'_>) -> Result<fmt::Result> {
    if x.numel() == 0 {
        return Ok(f.write_str("[]"));
    }
    let (mut shown, mut dims) = (x.without_interceptors(), Vec::new());
    for (dim, &size) in x.shape().iter().enumerate() {
        let is_cut = x.numel() > SHOWN_WHOLE && size > 2 * SHOWN_AT_EACH_END;
        if is_cut {
            let end = |start: usize| shown.narrow(dim, start, SHOWN_AT_EACH_END);
            shown = Tensor::cat(&[end(0)?, end(size - SHOWN_AT_EACH_END)?], dim)?;
        }
        dims.push((shown.shape()[dim], is_cut));
    }
    Ok(write_nested(
        &shown.cast(T::DTYPE)?.to_vec::<T>()?,
        &dims,
        1,
        f,
    ))
}

/// `dims` gives each size, and whether positions were left out of its middle.
fn write_nested<T: fmt::Debug>(
    values: &[T],
    dims: &[(usize, bool)],
    depth: usize,
    f: &mut Formatter<'_>,
) -> fmt::Result {
    let Some((&(size, is_cut), inner)) = dims.split_first() else {
        return values[0].fmt(f);
    };
    let separate = |f: &mut Formatter<'_>| match inner {
        [] => f.write_str(", "),
        _ => write!(f, ",\n{:depth$}", ""),
    };
    f.write_str("[")?;
    for (position, part) in values.chunks(values.len() / size).enumerate() {
        if position > 0 {
            separate(f)?;
        }
        if is_cut && position == SHOWN_AT_EACH_END {
            f.write_str("...")?;
            separate(f)?;
        }
        write_nested(part, inner, depth + 1, f)?;
    }
    f.write_str("]")
}
