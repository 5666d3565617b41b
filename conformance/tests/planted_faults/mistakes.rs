//! The parts that faults are built from.

use tensorjack::DType::{self, F32, U32};
use tensorjack::op::{Op, ReductionOp};
use tensorjack::{Layout, Result, Tensor};

use crate::faulty::Launch;

pub fn when(
    c: &Launch<'_>,
    wrong: bool,
    kernel: impl FnOnce(&Launch<'_>) -> Result<Tensor>,
) -> Result<Tensor> {
    if wrong { kernel(c) } else { c.right() }
}

pub fn in_f32(c: &Launch<'_>, formula: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    when(c, c.x().dtype() == F32, |c| formula(c.x()))
}

pub fn width(c: &Launch<'_>) -> usize {
    c.x().shape().last().copied().unwrap_or(1)
}

pub fn is_transposed(x: &Tensor) -> bool {
    matches!(x.layout().strides(), [.., 1, (2..)])
}

pub fn is_broadcast(x: &Tensor) -> bool {
    x.layout()
        .dims()
        .any(|(size, stride)| size > 1 && stride == 0)
}

pub fn ignore_offset(c: &Launch<'_>, place: usize) -> Result<Tensor> {
    c.misread(place, c.inputs[place].layout().strides(), 0)
}

pub fn ignore_strides(c: &Launch<'_>, place: usize) -> Result<Tensor> {
    let x = &c.inputs[place];
    c.misread(
        place,
        Layout::dense(x.shape()).strides(),
        x.layout().offset(),
    )
}

/// Zeroes all but the first `count` positions of the last dim.
pub fn keep_columns(x: &Tensor, count: usize) -> Result<Tensor> {
    let lost = x.slice(-1, count as i64.., 1)?;
    x.slice_scatter(&lost.zeros_like()?, -1, x.size(-1)? - lost.size(-1)?)
}

pub fn keep_first(x: &Tensor, count: usize) -> Result<Tensor> {
    keep_columns(&x.reshape([-1])?, count)?.reshape(x.shape())
}

pub fn in_blocks(
    c: &Launch<'_>,
    size: usize,
    work: fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let right = c.right()?;
    if c.x().rank() != 1 {
        return Ok(right);
    }
    let blocks = (0..width(c) as i64)
        .step_by(size)
        .map(|start| work(&c.x().slice(0, start..start + size as i64, 1)?));
    Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, 0)
}

pub fn replace_nan(x: &Tensor, value: f64) -> Result<Tensor> {
    if x.dtype().is_float() {
        x.masked_fill(&x.isnan()?, value)
    } else {
        Ok(x.clone())
    }
}

pub fn through(x: &Tensor, dtype: DType) -> Result<Tensor> {
    x.cast(dtype)?.cast(x.dtype())
}

/// Truncates the mantissa of an f32.
pub fn keep_bits(x: &Tensor, bits: u32) -> Result<Tensor> {
    x.bitcast(U32)?
        .bitwise_and(u32::MAX << (23 - bits))?
        .bitcast(F32)
}

pub fn to_tf32(x: &Tensor) -> Result<Tensor> {
    keep_bits(&x.bitcast(U32)?.add(1 << 12)?.bitcast(F32)?, 10)
}

/// Rounds each run of 32 to whole multiples of its peak over `levels`.
pub fn to_levels(x: &Tensor, levels: i32) -> Result<Tensor> {
    let runs = x.reshape([-1, 32])?;
    let step = runs.abs()?.amax([1], true)?.div(levels)?.maximum(1e-30)?;
    runs.div(&step)?.round()?.mul(&step)?.reshape(x.shape())
}

pub fn sums_last_dim(c: &Launch<'_>) -> bool {
    matches!(c.op, Op::Reduction(ReductionOp::Over { dims, .. }) if *dims == [c.x().rank().wrapping_sub(1)])
}

pub fn running_sum(c: &Launch<'_>) -> Result<Tensor> {
    (1..width(c)).try_fold(c.x().narrow(-1, 0, 1)?, |total, i| {
        total.add(&c.x().narrow(-1, i, 1)?)
    })
}

pub fn one_pass_variance(x: &Tensor, dims: &[usize]) -> Result<Tensor> {
    let mean = x.mean(dims, true)?;
    x.mul(x)?.mean(dims, true)?.sub(&mean.mul(&mean)?)
}

pub fn overwrite_input(c: &Launch<'_>) -> Result<Tensor> {
    let y = c.right()?;
    let mut memory = c.memory[0].contents.lock().unwrap();
    if c.x().layout().is_dense() && memory.numel() == y.numel() {
        *memory = y.reshape([-1])?;
    }
    Ok(y)
}
