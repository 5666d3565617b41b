//! The path of one op: infer, intercept, then view, kernel or decomposition.

use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::backend::{Buffer, Operand, Support};
use crate::error::require;
use crate::op::{Op, Primitive, ReduceOp, TransformerOp, ViewOp};
use crate::shape::with_size;
use crate::{CoreError, Device, Layout, Result, Spec, Tensor, decompose, infer, intercept};

pub(crate) type Results = SmallVec<[Tensor; 1]>;
type Operands = SmallVec<[Operand; 3]>;

/// Runs `op` on tensors that stay as they are.
pub(crate) fn run(op: &Op, device: &Device, inputs: &[&Tensor]) -> Result<Results> {
    let _span = span(op, device);
    let intercepted = check_devices(op, device, inputs.iter().copied())?;
    let checked = |operands: &mut [Operand]| {
        let outputs = infer::outputs(op, operands)?;
        if !intercepted {
            return execute(op, device, operands, &outputs);
        }
        let mut inputs: Vec<_> = inputs.iter().copied().cloned().collect();
        Ok(intercept::run(op, device, &mut inputs, &outputs)?.into())
    };
    match *inputs {
        [x] => checked(&mut [x.operand.clone()]),
        [a, b] => checked(&mut [a.operand.clone(), b.operand.clone()]),
        _ => checked(
            &mut inputs
                .iter()
                .map(|input| input.operand.clone())
                .collect::<Operands>(),
        ),
    }
}

/// Runs `op` on tensors whose buffers may be overwritten where no other handle holds them.
pub(crate) fn run_lent(op: &Op, device: &Device, inputs: &mut [Tensor]) -> Result<Results> {
    let _span = span(op, device);
    if check_devices(op, device, inputs.iter())? {
        let outputs = lend(inputs, |operands| infer::outputs(op, operands))?;
        return Ok(intercept::run(op, device, inputs, &outputs)?.into());
    }
    lend(inputs, |operands| {
        let outputs = infer::outputs(op, operands)?;
        execute(op, device, operands, &outputs)
    })
}

/// Runs a valid op that has passed its interceptors.
pub(crate) fn execute_lent(
    op: &Op,
    device: &Device,
    inputs: &mut [Tensor],
    outputs: &[Spec],
) -> Result<Results> {
    if let (Op::ToDevice, [x]) = (op, &*inputs) {
        return Ok(smallvec![transfer(x, device)?]);
    }
    lend(inputs, |operands| execute(op, device, operands, outputs))
}

#[inline]
fn span(op: &Op, device: &Device) -> tracing::span::EnteredSpan {
    tracing::trace_span!("op", name = op.name(), %device).entered()
}

/// Checks that the operands are on `device`, and tells whether the call must go by way of the
/// interceptors. A transfer does, even with none, because only that way keeps its source device.
#[inline]
fn check_devices<'a>(
    op: &Op,
    device: &Device,
    inputs: impl Iterator<Item = &'a Tensor>,
) -> Result<bool> {
    let transfers = matches!(op, Op::ToDevice);
    let mut intercepted = transfers || !device.chain.is_empty();
    for Tensor { device: other, .. } in inputs {
        require!(
            transfers || other == device,
            op.name(),
            "the operands are on two devices, {device} and {other}"
        );
        intercepted |= !other.chain.is_empty();
    }
    Ok(intercepted)
}

/// Moves the buffers into operands for the length of `work`, so that a backend can tell when it
/// holds the only handle.
fn lend<T>(inputs: &mut [Tensor], work: impl FnOnce(&mut [Operand]) -> T) -> T {
    let mut operands: Operands = inputs
        .iter_mut()
        .map(|input| input.operand.take())
        .collect();
    let outcome = work(&mut operands);
    for (input, operand) in inputs.iter_mut().zip(&mut operands) {
        core::mem::swap(&mut input.operand.buffer, &mut operand.buffer);
    }
    outcome
}

fn transfer(x: &Tensor, device: &Device) -> Result<Tensor> {
    if x.device == *device {
        return Ok(x.without_interceptors());
    }
    device.check_holds("to_device", x.dtype(), x.spec().byte_len())?;
    Tensor::from_bytes(
        x.to_bytes()?,
        x.shape(),
        x.dtype(),
        &device.without_interceptors(),
    )
}

/// Runs a valid op as a view, a kernel or its decomposition. The results carry no interceptors.
fn execute(
    op: &Op,
    device: &Device,
    operands: &mut [Operand],
    outputs: &[Spec],
) -> Result<Results> {
    let named = |error: CoreError| error.within(op.name());
    if let Op::View(view) = op {
        return Ok(Results::from_buf([run_view(
            view,
            &operands[0],
            &outputs[0],
            device,
        )
        .map_err(named)?]));
    }
    for output in outputs {
        device
            .check_holds("", output.dtype(), output.byte_len())
            .map_err(named)?;
    }
    if !has_empty(operands, outputs) {
        let as_given = broadcast_operands(op, operands, outputs);
        if let Some(mut buffers) = run_native(op, device, operands, outputs)? {
            return Ok(match outputs {
                [output] => {
                    Results::from_buf([Tensor::dense(buffers.swap_remove(0), output, device)])
                }
                _ => buffers
                    .into_iter()
                    .zip(outputs)
                    .map(|(buffer, output)| Tensor::dense(buffer, output, device))
                    .collect(),
            });
        }
        // A decomposition would widen a broadcast operand at its full size.
        for (position, layout) in as_given {
            operands[position].layout = layout;
        }
    } else if outputs.iter().all(|output| output.numel() == 0) {
        return Ok(outputs
            .iter()
            .map(|output| Tensor::dense(Buffer::NONE, output, device))
            .collect());
    }
    let inputs: Vec<_> = operands
        .iter()
        .map(|operand| Tensor::from_operand(operand.clone(), device))
        .collect();
    match op {
        Op::Primitive(primitive) => {
            Ok(smallvec![run_on_empty(primitive, &inputs[0], &outputs[0])?])
        }
        _ => Ok(decompose::run(op, &device.without_interceptors(), &inputs, outputs)?.into()),
    }
}

pub(crate) fn is_declined(op: &Op, device: &Device, inputs: &[Tensor], outputs: &[Spec]) -> bool {
    let mut operands: Operands = inputs.iter().map(|input| input.operand.clone()).collect();
    op.is_composite()
        && (has_empty(&operands, outputs) || {
            broadcast_operands(op, &mut operands, outputs);
            route(op, device, &operands).0 == Support::Declined
        })
}

pub(crate) fn results_match(results: &[Tensor], outputs: &[Spec], device: &Device) -> bool {
    results.len() == outputs.len()
        && results.iter().zip(outputs).all(|(result, output)| {
            result.shape() == output.shape()
                && result.dtype() == output.dtype()
                && result.device == *device
        })
}

#[inline]
fn has_empty(operands: &[Operand], outputs: &[Spec]) -> bool {
    operands.iter().any(|operand| operand.numel() == 0)
        || outputs.iter().any(|output| output.numel() == 0)
}

fn run_view(view: &ViewOp, x: &Operand, output: &Spec, device: &Device) -> Result<Tensor> {
    if output.numel() == 0 {
        return Ok(Tensor::dense(Buffer::NONE, output, device));
    }
    match view.layout(x.layout(), output.shape()) {
        Some(layout) => Ok(Tensor::from_operand(
            Operand::new(x.buffer.clone(), layout, x.dtype),
            device,
        )),
        None => run_view(view, &dense_copy(x, device)?, output, device),
    }
}

/// The result of a primitive that has an empty operand and yet a result with elements.
fn run_on_empty(op: &Primitive, first: &Tensor, output: &Spec) -> Result<Tensor> {
    let value = match op {
        Primitive::WriteSlice { .. } | Primitive::Scatter { .. } => {
            return Ok(first.clone());
        }
        Primitive::Reduce {
            op: ReduceOp::Prod, ..
        } => 1,
        _ => 0,
    };
    Tensor::full(output.shape(), value, output.dtype(), &first.device)
}

/// Who runs a call.
#[derive(Clone, Copy)]
enum Runner<'a> {
    Backend,
    Custom(&'a dyn crate::op::CustomOp),
}

fn route<'a>(op: &'a Op, device: &Device, operands: &[Operand]) -> (Support, Runner<'a>) {
    let backend = &**device.backend();
    let support = match op {
        Op::Primitive(Primitive::Copy) => Support::Strided,
        Op::Primitive(Primitive::Bitcast { .. }) => Support::Dense,
        _ => backend.support(op, operands),
    };
    if let (Support::Declined, Op::Custom(call)) = (support, op)
        && let Ok(custom) = call.definition()
    {
        return (custom.support(backend, operands), Runner::Custom(custom));
    }
    (support, Runner::Backend)
}

/// Runs the op as a kernel, or gives `None` if it must be decomposed. The buffers stay in `operands`.
fn run_native(
    op: &Op,
    device: &Device,
    operands: &mut [Operand],
    outputs: &[Spec],
) -> Result<Option<Vec<Buffer>>> {
    let (support, runner) = route(op, device, operands);
    let backend = &**device.backend();
    let launch = |operands: &mut [Operand]| {
        device.count_call();
        match (runner, op) {
            (Runner::Custom(custom), _) => custom.run_kernel(backend, operands, outputs),
            (Runner::Backend, Op::Primitive(primitive)) => {
                backend.run_primitive(primitive, operands, outputs)
            }
            (Runner::Backend, _) => backend.run_composite(op, operands, outputs),
        }
    };
    let buffers = match support {
        Support::Declined if op.is_composite() => return Ok(None),
        Support::Declined => {
            return Err(CoreError::not_implemented(format!(
                "{device} declined the primitive {}",
                op.name()
            )));
        }
        Support::Dense if !operands.iter().all(|operand| operand.layout.is_dense()) => {
            let mut originals = Vec::new();
            let copied = operands
                .iter_mut()
                .enumerate()
                .try_for_each(|(position, operand)| {
                    if !operand.layout.is_dense() {
                        let copy =
                            dense_copy(operand, device).map_err(|error| error.within(op.name()))?;
                        originals.push((position, core::mem::replace(operand, copy)));
                    }
                    Ok(())
                });
            let buffers = copied.and_then(|()| launch(operands));
            for (position, original) in originals {
                operands[position] = original;
            }
            buffers?
        }
        Support::Dense | Support::Strided => launch(operands)?,
    };
    if buffers.len() != outputs.len() {
        let (given, wanted) = (buffers.len(), outputs.len());
        return Err(CoreError::kernel(format!(
            "{}: {device} gave {given} results, not {wanted}",
            op.name()
        )));
    }
    Ok(Some(buffers))
}

/// A row-major copy from offset 0, which no interceptor sees.
pub(crate) fn dense_copy(operand: &Operand, device: &Device) -> Result<Operand> {
    let mut input = [operand.clone()];
    let output = [Spec::new(operand.shape(), operand.dtype)];
    Ok(
        execute(&Primitive::Copy.into(), device, &mut input, &output)?
            .swap_remove(0)
            .operand,
    )
}

/// Expands the operands that the op broadcasts, so that no backend needs the rules. Gives the
/// position and the former layout of each that changed.
#[inline]
fn broadcast_operands(op: &Op, operands: &mut [Operand], outputs: &[Spec]) -> Vec<(usize, Layout)> {
    let (shape, mut former) = (outputs[0].shape(), Vec::new());
    let mut expand = |operands: &mut [Operand], positions: Range<usize>, shape: &[usize]| {
        for position in positions {
            let layout = &mut operands[position].layout;
            if !layout.shape().iter().eq(shape) {
                let expanded = layout.expanded(shape);
                former.push((position, core::mem::replace(layout, expanded)));
            }
        }
    };
    let count = operands.len();
    match op {
        Op::Primitive(Primitive::Binary(_) | Primitive::Compare(_) | Primitive::Select)
        | Op::Elementwise(_) => {
            expand(operands, 0..count, shape);
        }
        Op::Primitive(Primitive::Matmul { .. }) => {
            let (rank, depth) = (shape.len(), operands[0].shape()[operands[0].rank() - 1]);
            expand(operands, 0..1, &with_size(shape, rank - 1, depth));
            expand(operands, 1..2, &with_size(shape, rank - 2, depth));
        }
        Op::Transformer(TransformerOp::Rope { .. }) => {
            let last = shape.len() - 1;
            expand(operands, 1..count, &with_size(shape, last, shape[last] / 2));
        }
        Op::Transformer(TransformerOp::Attention { .. }) => {
            let keys = operands[1].shape()[2];
            expand(operands, 3..count, &with_size(shape, 3, keys));
        }
        _ => {}
    }
    former
}
