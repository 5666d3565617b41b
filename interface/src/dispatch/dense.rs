//! Running a call on a backend that takes only dense operands.

use alloc::vec;
use alloc::vec::Vec;

use super::dense_copy;
use crate::backend::{Buffer, Operand};
use crate::op::{Op, Primitive};
use crate::{Device, Layout, Result, Spec};

type Launch<'a> = &'a dyn Fn(&mut [Operand], &[Spec]) -> Result<Vec<Buffer>>;

/// Calls `launch` with dense operands, copying as little as it can.
#[inline(never)]
pub(super) fn run(
    op: &Op,
    device: &Device,
    operands: &mut [Operand],
    outputs: &[Spec],
    launch: Launch<'_>,
) -> Result<Vec<Buffer>> {
    let (Op::Primitive(Primitive::Matmul { .. }), [a, b], [output]) = (op, &*operands, outputs)
    else {
        return with_copies(op, device, operands, outputs, launch);
    };
    // A weight arrives transposed. Computing (bᵀaᵀ)ᵀ reads it in place, and copies activations instead.
    let mut swapped = [b, a].map(|x| Operand {
        layout: transposed(x.layout()),
        ..x.clone()
    });
    let product = transposed(&Layout::dense(output.shape()));
    let product = Spec::new(product.shape(), output.dtype());
    let result = transposed(&Layout::dense(product.shape()));
    let copies_if_swapped = copied([swapped[0].layout(), swapped[1].layout(), &result]);
    if copies_if_swapped >= copied([a.layout(), b.layout()]) {
        return with_copies(op, device, operands, outputs, launch);
    }
    let buffers = with_copies(op, device, &mut swapped, &[product], launch)?;
    match &buffers[..] {
        [buffer] if !result.is_dense() => {
            let result = Operand::new(buffer.clone(), result, output.dtype());
            Ok(vec![dense_copy(&result, device)?.buffer])
        }
        _ => Ok(buffers),
    }
}

/// The elements that making these dense would copy.
fn copied<const N: usize>(layouts: [&Layout; N]) -> usize {
    let strided = layouts.into_iter().filter(|layout| !layout.is_dense());
    strided.map(Layout::numel).sum()
}

fn transposed(layout: &Layout) -> Layout {
    let mut dims: Vec<_> = layout.dims().collect();
    let rank = dims.len();
    dims.swap(rank - 2, rank - 1);
    Layout::strided(dims, layout.offset())
}

/// Calls `launch` with a dense copy in place of each operand that is not dense.
fn with_copies(
    op: &Op,
    device: &Device,
    operands: &mut [Operand],
    outputs: &[Spec],
    launch: Launch<'_>,
) -> Result<Vec<Buffer>> {
    let mut originals = Vec::new();
    let copied = operands
        .iter_mut()
        .enumerate()
        .try_for_each(|(position, operand)| {
            if !operand.layout.is_dense() {
                let copy = dense_copy(operand, device).map_err(|error| error.within(op.name()))?;
                originals.push((position, core::mem::replace(operand, copy)));
            }
            Ok(())
        });
    let buffers = copied.and_then(|()| launch(operands, outputs));
    for (position, original) in originals {
        operands[position] = original;
    }
    buffers
}
