//! Adding up the gradients that arrive at one tensor.
//!
//! In a loop, a tensor gets a gradient from each step. Writing each one out whole would cost far
//! more than the steps do, so some stay in pieces until enough have come.

use std::mem::take;

use tensorjack::{Result, Spec, Tensor};

/// What a rule gives for one operand.
#[derive(Clone)]
pub(crate) enum Gradient {
    /// In any float dtype, and any shape that the operand broadcasts to.
    Whole(Tensor),
    /// Zero but for a slice.
    Slice(Slice),
    /// The transpose of one matrix times another.
    Product([Tensor; 2]),
}

#[derive(Clone)]
pub(crate) struct Slice {
    pub values: Tensor,
    pub dim: usize,
    pub start: usize,
}

impl Slice {
    fn len(&self) -> usize {
        self.values.shape()[self.dim]
    }
}

/// All that has arrived so far. The pieces never take much more room than the tensor.
#[derive(Default)]
pub(crate) struct Sum {
    whole: Option<Tensor>,
    slices: Vec<Slice>,
    sliced: usize,
    products: Vec<[Tensor; 2]>,
    factors: usize,
}

impl Sum {
    pub fn add(&mut self, gradient: Gradient, spec: &Spec) -> Result<()> {
        match gradient {
            Gradient::Whole(whole) => self.add_whole(whole, spec),
            Gradient::Slice(slice) => {
                self.sliced += slice.values.numel();
                self.slices.push(slice);
                match self.sliced < spec.numel() {
                    true => Ok(()),
                    false => self.join_slices(spec),
                }
            }
            Gradient::Product(pair) => {
                let size = pair[0].numel() + pair[1].numel();
                self.factors += size;
                self.products.push(pair);
                match 2 * size < spec.numel() && self.factors < 2 * spec.numel() {
                    true => Ok(()),
                    false => self.multiply(spec),
                }
            }
        }
    }

    pub fn total(&mut self, spec: &Spec) -> Result<Option<Tensor>> {
        self.join_slices(spec)?;
        self.multiply(spec)?;
        Ok(self.whole.clone())
    }

    fn add_whole(&mut self, gradient: Tensor, spec: &Spec) -> Result<()> {
        let gradient = fit(gradient, spec)?;
        match &mut self.whole {
            Some(sum) => sum.add_assign(&gradient)?,
            None => self.whole = Some(gradient),
        }
        Ok(())
    }

    fn join_slices(&mut self, spec: &Spec) -> Result<()> {
        let (mut slices, dtype) = (take(&mut self.slices), spec.dtype().accumulator());
        self.sliced = 0;
        slices.sort_by_key(|slice| slice.start);
        let Some(&Slice { dim, .. }) = slices.first() else {
            return Ok(());
        };
        let follows = |end, slice: &Slice| {
            (slice.dim == dim && slice.start == end).then(|| end + slice.len())
        };
        if slices.iter().try_fold(0, follows) == Some(spec.shape()[dim]) {
            let parts = slices.iter().map(|slice| slice.values.cast(dtype));
            return self.add_whole(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, dim)?, spec);
        }
        for slice in slices {
            let values = slice.values.cast(dtype)?;
            let (whole, values) = match &mut self.whole {
                Some(whole) => {
                    let values =
                        values.add(&whole.narrow(slice.dim, slice.start, slice.len())?)?;
                    (whole, values)
                }
                none => (
                    none.insert(Tensor::zeros(spec.shape(), dtype, values.device())?),
                    values,
                ),
            };
            whole.slice_assign(&values, slice.dim, slice.start)?;
        }
        Ok(())
    }

    fn multiply(&mut self, spec: &Spec) -> Result<()> {
        let products = take(&mut self.products);
        self.factors = 0;
        let joined = |side: usize| match &*products {
            [only] => Ok(only[side].clone()),
            all => Tensor::cat(&Vec::from_iter(all.iter().map(|pair| &pair[side])), 0),
        };
        match products.is_empty() {
            true => Ok(()),
            false => self.add_whole(joined(0)?.transpose(0, 1)?.matmul(&joined(1)?)?, spec),
        }
    }
}

/// Sums a gradient over the dims that its tensor was broadcast along, in the accumulator dtype.
fn fit(gradient: Tensor, spec: &Spec) -> Result<Tensor> {
    let (gradient, shape) = (gradient.cast(spec.dtype().accumulator())?, spec.shape());
    if gradient.shape() == shape {
        return Ok(gradient);
    }
    let added = gradient.rank() - shape.len();
    let spread = (0..gradient.rank())
        .filter(|&dim| dim < added || shape[dim - added] != gradient.shape()[dim]);
    gradient
        .sum(spread.collect::<Vec<_>>(), true)?
        .reshape(shape)
}
