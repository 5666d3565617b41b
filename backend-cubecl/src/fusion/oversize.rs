//! Results with more elements than a kernel can count, such as every pair of two long vectors.
//!
//! They are never stored. A part of one is the same op on parts of its operands, and a reduction of
//! one goes through it a part at a time.

use std::sync::Arc;

use tensorjack::op::{Extreme, ReduceOp};
use tensorjack::{DType, Layout, Result};

use super::{Function, Node, State, View, defer, write_into};
use crate::device::{Gpu, MAX_ELEMENTS};
use crate::kernels::{self, Producer, Reduce, with_size};

impl Node {
    pub(crate) fn is_oversize(&self) -> bool {
        matches!(self.state(), State::Waiting(expression) if expression.count > MAX_ELEMENTS)
    }
}

/// The index of `position` in a dense tensor of `shape`.
fn unravel(position: usize, shape: &[usize]) -> Vec<usize> {
    let dense = Layout::dense(shape);
    let index = |(size, stride): (usize, usize)| position / stride % size;
    dense.dims().map(index).collect()
}

/// `view` of a dense tensor, as a view of `operand`, which has that tensor's shape. There is none
/// if it runs on from one row into the next.
fn compose(view: &Layout, operand: &Layout) -> Option<Layout> {
    let shape = operand.shape();
    let place = |index: &[usize]| {
        index
            .iter()
            .zip(operand.strides())
            .map(|(i, stride)| i * stride)
            .sum::<usize>()
    };
    let first = unravel(view.offset(), shape);
    let (mut last, mut dims) = (first.clone(), Vec::new());
    for (size, stride) in view.dims() {
        let step = unravel(stride, shape);
        last.iter_mut()
            .zip(&step)
            .for_each(|(last, step)| *last += (size - 1) * step);
        dims.push((size, place(&step)));
    }
    let stays_inside = last.iter().zip(shape).all(|(last, size)| last < size);
    stays_inside.then(|| Layout::strided(dims, operand.offset() + place(&first)))
}

/// The smallest run of whole rows, planes or the like, of a dense tensor of `shape`, that holds `view`.
fn rows_around(view: &Layout, shape: &[usize]) -> Layout {
    let [first, last] = [view.offset(), view.end() - 1].map(|position| unravel(position, shape));
    let mut rows = Layout::dense(shape);
    for (dim, (first, last)) in first.into_iter().zip(last).enumerate() {
        rows = narrow(&rows, dim, first, last + 1 - first);
        if first != last {
            break;
        }
    }
    rows
}

impl View {
    /// Whether a kernel cannot read it as it is.
    pub(crate) fn is_oversize(&self) -> bool {
        self.node.is_oversize() || self.shape().iter().any(|&size| size > MAX_ELEMENTS)
    }

    /// The same elements in a node of their own, if they are few enough of an oversize one's.
    pub(super) fn cut_out(self, gpu: &Gpu) -> Result<View> {
        let (State::Waiting(expression), count) = (self.node.state(), self.layout.numel()) else {
            return Ok(self);
        };
        let is_part = expression.count > MAX_ELEMENTS && count <= MAX_ELEMENTS;
        if !is_part || self.dtype.size() != expression.dtype.size() {
            return Ok(self);
        }
        let mut operands = Vec::new();
        for operand in &expression.operands {
            match compose(&self.layout, &operand.layout) {
                Some(layout) => operands.push(operand.viewed(layout).cut_out(gpu)?),
                None => return self.within_rows(gpu, operand.shape()),
            }
        }
        let function = (expression.function, expression.constant);
        Ok(View {
            node: defer(gpu, function, operands, count, expression.dtype)?,
            layout: Layout::dense(self.shape()),
            dtype: self.dtype,
        })
    }

    /// For a view that runs on from row to row of a node of `shape`: the same elements, in a node of
    /// just the rows that it touches.
    fn within_rows(self, gpu: &Gpu, shape: &[usize]) -> Result<View> {
        let rows = rows_around(&self.layout, shape);
        let layout = Layout::strided(self.layout.dims(), self.layout.offset() - rows.offset());
        let rows = self.viewed(rows).cut_out(gpu)?;
        Ok(if rows.is_oversize() {
            self
        } else {
            rows.viewed(layout)
        })
    }

    fn converted(self, gpu: &Gpu, dtype: DType) -> Result<View> {
        let (function, layout) = (
            Function::cast(self.dtype, dtype),
            Layout::dense(self.shape()),
        );
        let node = defer(gpu, (function, 0), vec![self], layout.numel(), dtype)?;
        Ok(View {
            node,
            layout,
            dtype,
        })
    }
}

fn narrow(layout: &Layout, dim: usize, start: usize, len: usize) -> Layout {
    let dims = with_size(layout.shape(), dim, len)
        .into_iter()
        .zip(layout.strides().iter().copied());
    Layout::strided(dims, layout.offset() + start * layout.strides()[dim])
}

/// Puts together what `reduce` makes, in `dtype`, of parts of `x` that are cut along `cut`. Each has
/// the size 1 along `dim`, so that there are several if that is the dim that is cut.
fn by_parts(
    gpu: &Gpu,
    x: &View,
    [cut, dim]: [usize; 2],
    dtype: DType,
    reduce: impl Fn(View) -> Result<Arc<Node>>,
) -> Result<View> {
    let size = x.shape()[cut];
    // Half of what a kernel can count, so that the whole rows around a part fit too.
    let len = (MAX_ELEMENTS / 2 / (x.layout.numel() / size)).max(1);
    let kept = if cut == dim { size.div_ceil(len) } else { 1 };
    let results = gpu.empty(&with_size(x.shape(), dim, kept), dtype)?;
    for start in (0..size).step_by(len) {
        let part = x.viewed(narrow(&x.layout, cut, start, len.min(size - start)));
        let layout = Layout::dense(&with_size(part.shape(), dim, 1));
        let first = if cut == dim { start / len } else { start };
        let target = results.viewed(narrow(&results.layout, cut, first, layout.shape()[cut]));
        let node = reduce(part.cut_out(gpu)?)?;
        write_into(
            gpu,
            View {
                node,
                layout,
                dtype,
            },
            &target,
        )?;
    }
    Ok(View {
        node: Node::stored(results.memory, x.node.checks.clone()),
        layout: results.layout,
        dtype,
    })
}

/// The longest of `dims`, if `x` has to be cut and can be cut there.
fn dim_to_cut(x: &View, dims: impl Iterator<Item = usize>) -> Option<usize> {
    let longest = dims.max_by_key(|&dim| x.shape()[dim]);
    longest.filter(|&dim| x.layout.numel() > MAX_ELEMENTS && x.shape()[dim] > 1 && x.is_oversize())
}

/// The reduction of `x` along `dim`, whatever its size.
pub(crate) fn reduce(gpu: &Gpu, x: &View, op: ReduceOp, dim: usize) -> Result<Arc<Node>> {
    let Some(cut) = dim_to_cut(x, 0..x.shape().len()) else {
        let producer = Producer::from(Reduce::new(gpu, x, op, dim)?);
        return Node::queued(gpu, producer, std::slice::from_ref(x));
    };
    // Parts of one sum keep the working precision.
    let dtype = if cut == dim {
        x.dtype.accumulator()
    } else {
        x.dtype
    };
    let of_part = |part: View| reduce(gpu, &part.converted(gpu, dtype)?, op, dim);
    let parts = by_parts(gpu, x, [cut, dim], dtype, of_part)?;
    if cut != dim {
        return Ok(parts.node);
    }
    let whole = View {
        node: reduce(gpu, &parts, op, dim)?,
        layout: Layout::dense(&with_size(x.shape(), dim, 1)),
        dtype,
    };
    Ok(whole.converted(gpu, x.dtype)?.node)
}

/// The positions of the extremes of `x` along `dim`, however many rows it has.
pub(crate) fn arg_reduce(gpu: &Gpu, x: &View, op: Extreme, dim: usize) -> Result<Arc<Node>> {
    let Some(cut) = dim_to_cut(x, (0..x.shape().len()).filter(|&other| other != dim)) else {
        let positions = kernels::arg_reduce(gpu, x, op, dim)?;
        return Ok(Node::stored(positions.memory, x.node.checks.clone()));
    };
    let of_part = |part: View| arg_reduce(gpu, &part, op, dim);
    Ok(by_parts(gpu, x, [cut, dim], DType::U32, of_part)?.node)
}

#[cfg(test)]
mod tests {
    use tensorjack::Layout;

    use super::compose;

    #[test]
    fn a_view_passes_to_an_operand_unless_it_wraps_around_a_row() {
        let operand = Layout::strided([(5, 0), (7, 3)], 100);
        let through = |dims: &[(usize, usize)], offset| {
            compose(&Layout::strided(dims.to_vec(), offset), &operand)
        };
        // Columns 2, 4 and 6 of rows 1 and 2, transposed.
        assert_eq!(
            through(&[(3, 2), (2, 7)], 9),
            Some(Layout::strided([(3, 6), (2, 0)], 106))
        );
        assert_eq!(through(&[(5, 8)], 0), Some(Layout::strided([(5, 3)], 100)));
        assert_eq!(through(&[(3, 1)], 5), None);
    }
}
