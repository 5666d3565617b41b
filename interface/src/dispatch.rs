//! The path of one op: infer, intercept, then view, kernel or decomposition.

use alloc::format;
use alloc::vec::Vec;

use smallvec::{SmallVec, smallvec};

use crate::backend::{Buffer, Operand, Support};
use crate::error::require;
use crate::op::{Op, Primitive, ReduceOp, TransformerOp, ViewOp};
use crate::shape::{Dims, with_size};
use crate::{CoreError, Device, Layout, Result, Spec, Tensor, decompose, infer, intercept};

pub(crate) type Results = SmallVec<[Tensor; 1]>;
type Operands = SmallVec<[Operand; 3]>;

/// Runs `op`. An input whose buffer no other handle holds may be overwritten.
pub(crate) fn run(op: &Op, device: &Device, inputs: &mut [Tensor]) -> Result<Results> {
    let _span = tracing::trace_span!("op", name = op.name(), %device).entered();
    let mut intercepted = !device.chain.is_empty();
    for Tensor { device: other, .. } in &*inputs {
        let together = other == device || matches!(op, Op::ToDevice);
        require!(
            together,
            op.name(),
            "the operands are on two devices, {device} and {other}"
        );
        intercepted |= !other.chain.is_empty();
    }
    let outputs = infer::outputs(op, inputs)?;
    if intercepted {
        return Ok(intercept::run(op, device, inputs, &outputs)?.into());
    }
    execute(op, device, inputs, &outputs)
}

/// Runs a valid op with no regard to interceptors. The results carry none.
pub(crate) fn execute(
    op: &Op,
    device: &Device,
    inputs: &mut [Tensor],
    outputs: &[Spec],
) -> Result<Results> {
    if let Op::View(view) = op {
        return Ok(smallvec![
            run_view(view, &inputs[0], &outputs[0]).map_err(|error| error.within(op.name()))?
        ]);
    }
    for output in outputs {
        device.check_holds(op.name(), output.dtype(), output.byte_len())?;
    }
    if outputs.iter().all(|output| output.numel() == 0) {
        return Ok(outputs
            .iter()
            .map(|output| Tensor::dense(Buffer::NONE, output, device))
            .collect());
    }
    if let Op::ToDevice = op {
        let (x, device) = (&inputs[0], device.without_interceptors());
        if x.device == device {
            return Ok(smallvec![x.without_interceptors()]);
        }
        return Ok(smallvec![Tensor::from_bytes(
            x.to_bytes()?,
            x.shape(),
            x.dtype(),
            &device
        )?]);
    }
    if !has_empty(inputs, outputs) {
        // The operands take the buffers, so that the backend can tell when it holds the only handle.
        let mut operands: Operands = inputs
            .iter_mut()
            .map(|input| input.operand.take())
            .collect();
        let results = run_native(op, device, &mut operands, outputs);
        for (input, operand) in inputs.iter_mut().zip(&mut operands) {
            core::mem::swap(&mut input.operand.buffer, &mut operand.buffer);
        }
        if let Some(results) = results? {
            return Ok(results);
        }
    } else if let Op::Primitive(primitive) = op {
        return Ok(smallvec![run_on_empty(primitive, &inputs[0], &outputs[0])?]);
    }
    let inputs: Vec<_> = inputs.iter().map(Tensor::without_interceptors).collect();
    Ok(decompose::run(op, &device.without_interceptors(), &inputs, outputs)?.into())
}

pub(crate) fn is_declined(op: &Op, device: &Device, inputs: &[Tensor], outputs: &[Spec]) -> bool {
    op.is_composite()
        && (has_empty(inputs, outputs) || {
            let mut operands: Operands = inputs.iter().map(|input| input.operand.clone()).collect();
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

fn has_empty(inputs: &[Tensor], outputs: &[Spec]) -> bool {
    inputs
        .iter()
        .map(Tensor::shape)
        .chain(outputs.iter().map(Spec::shape))
        .any(|shape| shape.contains(&0))
}

fn run_view(view: &ViewOp, x: &Tensor, output: &Spec) -> Result<Tensor> {
    if output.numel() == 0 {
        return Ok(Tensor::dense(Buffer::NONE, output, &x.device));
    }
    let Some(layout) = view.layout(x.layout(), output.shape()) else {
        let copy = Tensor::from_operand(dense_copy(&x.operand, &x.device)?, &x.device);
        return run_view(view, &copy, output);
    };
    Ok(Tensor::from_operand(
        Operand::new(x.operand.buffer.clone(), layout, x.dtype()),
        &x.device,
    ))
}

/// The result of a primitive that has an empty operand and yet a result with elements.
fn run_on_empty(op: &Primitive, first: &Tensor, output: &Spec) -> Result<Tensor> {
    let value = match op {
        Primitive::WriteSlice { .. } | Primitive::Scatter { .. } => {
            return Ok(first.without_interceptors());
        }
        Primitive::Reduce {
            op: ReduceOp::Prod, ..
        } => 1,
        _ => 0,
    };
    Tensor::full(
        output.shape(),
        value,
        output.dtype(),
        &first.device.without_interceptors(),
    )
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
) -> Result<Option<Results>> {
    broadcast_operands(op, operands, outputs);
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
    Ok(Some(
        buffers
            .into_iter()
            .zip(outputs)
            .map(|(buffer, output)| Tensor::dense(buffer, output, device))
            .collect(),
    ))
}

/// A row-major copy from offset 0, which no interceptor sees.
pub(crate) fn dense_copy(operand: &Operand, device: &Device) -> Result<Operand> {
    let mut input = [Tensor::from_operand(operand.clone(), device)];
    let output = [Spec::new(operand.shape(), operand.dtype)];
    Ok(
        execute(&Primitive::Copy.into(), device, &mut input, &output)?
            .swap_remove(0)
            .operand,
    )
}

/// Expands the operands that the op broadcasts, so that no backend needs the rules.
fn broadcast_operands(op: &Op, operands: &mut [Operand], outputs: &[Spec]) {
    fn expand(operands: &mut [Operand], shape: &[usize]) {
        for Operand { layout, .. } in operands {
            if layout.shape() != shape {
                *layout = Layout::expanded(layout, shape);
            }
        }
    }
    let shape = outputs[0].shape();
    match op {
        Op::Primitive(Primitive::Binary(_) | Primitive::Compare(_) | Primitive::Select)
        | Op::Elementwise(_) => {
            expand(operands, shape);
        }
        Op::Primitive(Primitive::Matmul { .. }) => {
            for operand in operands.chunks_mut(1) {
                let matrix = &operand[0].shape()[operand[0].shape().len() - 2..];
                let full: Dims = shape[..shape.len() - 2]
                    .iter()
                    .chain(matrix)
                    .copied()
                    .collect();
                expand(operand, &full);
            }
        }
        Op::Transformer(TransformerOp::Rope { .. }) => {
            let last = shape.len() - 1;
            expand(&mut operands[1..], &with_size(shape, last, shape[last] / 2));
        }
        Op::Transformer(TransformerOp::Attention { .. }) => {
            let keys = operands[1].shape()[2];
            expand(&mut operands[3..], &with_size(shape, 3, keys));
        }
        _ => {}
    }
}
