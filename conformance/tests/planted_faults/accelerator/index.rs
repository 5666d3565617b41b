//! Kernels that read or write by index.

use std::borrow::Cow;

use tensorjack::op::ScatterMode;
use tensorjack::{CoreError, DType, Layout, Result};

use super::bug::Bug;
use super::copy::positions;
use super::element::Element;
use super::elementwise::map;
use super::kernel::{Context, Input};

/// The `f32` elements that one binding can address.
const BINDING_RANGE: usize = (128 << 20) / 4;
/// The indices that one workgroup checks.
const WORKGROUP: usize = 1024;

/// The number that a word of `index` stands for.
pub fn index_value(index: &Input, word: u32) -> i64 {
    if index.dtype == DType::I32 {
        i64::from(word as i32)
    } else {
        i64::from(word)
    }
}

fn checked<'a>(
    context: &Context,
    origin: &str,
    index: &'a Input,
    size: usize,
) -> Result<Cow<'a, [u32]>> {
    // Read as unsigned, a negative index is larger than any dim that fits a buffer.
    let (words, is_bad) = (index.data::<u32>(), |word: &&u32| **word as usize >= size);
    let Some(&bad) = words.iter().find(is_bad) else {
        return Ok(words.into());
    };
    let last_group = &words[(words.len() - 1) / WORKGROUP * WORKGROUP..];
    if context.has(Bug::IndexFlagOverwritten) && !last_group.iter().any(|word| is_bad(&word)) {
        return Ok(words
            .iter()
            .map(|&word| word.min(size as u32 - 1))
            .collect());
    }
    Err(CoreError::index_out_of_range(
        origin,
        Some(index_value(index, bad)),
        size,
    ))
}

/// Calls `visit` with each position in the index, and the position in `x` that it names.
fn addresses(
    context: &Context,
    origin: &str,
    inputs: &[Input],
    dim: usize,
    mut visit: impl FnMut(usize, usize),
) -> Result<()> {
    let (x, index) = (Layout::dense(inputs[0].shape()), &inputs[1]);
    let words = checked(context, origin, index, x.shape()[dim])?;
    let mut dims: Vec<_> = index
        .shape()
        .iter()
        .copied()
        .zip(x.strides().iter().copied())
        .collect();
    let stride = std::mem::take(&mut dims[dim].1);
    let (width, step) = dims.pop().unwrap_or((1, 0));
    for (row, (words, base)) in words
        .chunks_exact(width)
        .zip(positions(&dims, 0))
        .enumerate()
    {
        for (column, &word) in words.iter().enumerate() {
            visit(
                row * width + column,
                base + column * step + word as usize * stride,
            );
        }
    }
    Ok(())
}

pub fn gather<T: Element>(
    context: &Context,
    origin: &str,
    inputs: &[Input],
    dim: usize,
    out: &mut [T],
) -> Result<()> {
    let x = inputs[0].data::<T>();
    if context.has(Bug::GatherAddressInF32) {
        let rounded = |from: usize| (from as f32 as usize).min(x.len() - 1);
        return addresses(context, origin, inputs, dim, |to, from| {
            out[to] = x[rounded(from)]
        });
    }
    addresses(context, origin, inputs, dim, |to, from| out[to] = x[from])
}

pub fn scatter<T: Element>(
    context: &Context,
    origin: &str,
    inputs: &[Input],
    dim: usize,
    mode: ScatterMode,
    out: &mut [T],
) -> Result<()> {
    let (x, source) = (inputs[0].data::<T>(), inputs[2].data::<T>());
    if mode == ScatterMode::Replace {
        out.copy_from_slice(x);
        return addresses(context, origin, inputs, dim, |from, to| {
            out[to] = source[from]
        });
    }
    let mut sums: Vec<_> = x.iter().map(|x| x.widen()).collect();
    addresses(context, origin, inputs, dim, |from, to| {
        sums[to] = T::plus(sums[to], source[from].widen())
    })?;
    map(&sums, out, T::narrow);
    Ok(())
}

pub fn embedding(context: &Context, weight: &Input, ids: &Input, out: &mut [f32]) -> Result<()> {
    let ([rows, width], mut table) = (weight.sizes(), weight.data::<f32>());
    if context.has(Bug::EmbeddingBindingRange) {
        table = &table[..table.len().min(BINDING_RANGE)];
    }
    for (row, &id) in out
        .chunks_exact_mut(width)
        .zip(checked(context, "embedding", ids, rows)?.iter())
    {
        // Robust buffer access gives zero past the end of a binding.
        let source = table.get(id as usize * width..).unwrap_or_default();
        let bound = width.min(source.len());
        row[..bound].copy_from_slice(&source[..bound]);
        row[bound..].fill(0.0);
    }
    Ok(())
}
