//! Running products, searches and combining scatters, in a number of steps that grows as a logarithm.

use super::index::ScatterReduction;
use super::primitive::ScatterMode;
use crate::shape::with_size;
use crate::{DType, Result, Tensor};

/// The running product along `dim`, starting afresh wherever `keys` change.
pub(super) fn running_product(x: &Tensor, dim: usize, keys: Option<&Tensor>) -> Result<Tensor> {
    let (len, mut product) = (x.shape()[dim], x.clone());
    for step in (0..usize::BITS)
        .map(|power| 1 << power)
        .take_while(|&step| step < len)
    {
        let pair = |x: &Tensor| {
            Ok::<_, crate::CoreError>((
                x.narrow(dim, 0, len - step)?,
                x.narrow(dim, step, len - step)?,
            ))
        };
        let (mut earlier, later) = pair(&product)?;
        if let Some((earlier_keys, later_keys)) = keys.map(pair).transpose()? {
            earlier = earlier.masked_fill(&earlier_keys.ne(&later_keys)?, 1)?;
        }
        product = Tensor::cat(&[product.narrow(dim, 0, step)?, earlier.mul(&later)?], dim)?;
    }
    Ok(product)
}

/// The last duplicate wins a plain scatter, so each reduction puts its answer last.
pub(super) fn scatter_reduce(
    x: &Tensor,
    dim: usize,
    index: &Tensor,
    source: &Tensor,
    reduce: ScatterReduction,
) -> Result<Tensor> {
    let write = |base: &Tensor, index: &Tensor, values: &Tensor| {
        base.scatter_with("scatter_reduce", ScatterMode::Replace, dim, index, values)
    };
    let sorted = |descending| {
        let (values, order) = source.sort(dim, descending)?;
        write(x, &index.gather(dim, &order)?, &values)
    };
    match reduce {
        ScatterReduction::Amax => x.maximum(&sorted(false)?),
        // NaN sorts as the largest, and must come last here too.
        ScatterReduction::Amin if x.dtype().is_float() => scatter_reduce(
            &x.neg()?,
            dim,
            index,
            &source.neg()?,
            ScatterReduction::Amax,
        )?
        .neg(),
        ScatterReduction::Amin => x.minimum(&sorted(true)?),
        ScatterReduction::Prod => {
            let (index, order) = index.sort(dim, false)?;
            let products = running_product(&source.gather(dim, &order)?, dim, Some(&index))?;
            x.mul(&write(&x.full_like(1)?, &index, &products)?)
        }
    }
}

/// Counts the elements that come before each value, one bit of the count at a time.
pub(super) fn search_sorted(sorted: &Tensor, values: &Tensor, right: bool) -> Result<Tensor> {
    let len = sorted.size(-1)?;
    let flat = match sorted.rank() {
        1 => values.reshape([values.numel()])?,
        rank => values.reshape(with_size(sorted.shape(), rank - 1, values.size(-1)?))?,
    };
    let mut count = Tensor::zeros(flat.shape(), DType::U32, values.device())?;
    for step in (0..u32::BITS)
        .rev()
        .map(|power| 1_usize << power)
        .filter(|&step| step <= len)
    {
        let probe = count.minimum(len - step)?.add(step)?;
        let element = sorted.gather(-1, &probe.sub(1)?)?;
        let is_past = if right {
            element.gt(&flat)
        } else {
            element.ge(&flat)
        }?;
        count = is_past.where_cond(&count, &probe)?;
    }
    count.reshape(values.shape())
}
