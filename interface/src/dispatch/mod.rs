//! The path of one op: infer, intercept, then view, kernel or decomposition.

mod dense;
mod kernel;

use alloc::format;
use alloc::vec::Vec;

use kernel::{adopt, route, run_native};
use smallvec::SmallVec;

use crate::backend::{Buffer, Operand, Support};
use crate::error::require;
use crate::one_or_more::OneOrMore;
use crate::op::{BinaryOp, Op, Primitive, ReduceOp, ViewOp, rules};
use crate::shape::same_shape;
use crate::{CoreError, Device, Result, Spec, Tensor, intercept};

pub(crate) type Results = OneOrMore<Tensor>;
type Operands = SmallVec<[Operand; 3]>;

/// Runs `op` on tensors that stay as they are.
pub(crate) fn run(op: &Op, device: &Device, inputs: &[&Tensor]) -> Result<Results> {
    let _span = span(op, device);
    if check_devices(op, device, inputs.iter().copied())? {
        let mut inputs: Vec<_> = inputs.iter().copied().cloned().collect();
        return run_intercepted(op, device, &mut inputs);
    }
    let operand = |input: &&Tensor| input.operand.clone();
    match inputs {
        [x] => run_plain(op, device, &mut [operand(x)]),
        [a, b] => run_plain(op, device, &mut [operand(a), operand(b)]),
        _ => run_plain(
            op,
            device,
            &mut inputs.iter().map(operand).collect::<Operands>(),
        ),
    }
}

/// As [`run`], for a binary primitive.
///
/// With operands of one shape, the result is like them and nothing is broadcast. Skipping those
/// steps takes a third off the time of an op on a small tensor.
pub(crate) fn run_binary(binary: BinaryOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (op, device, layout) = (&Primitive::Binary(binary).into(), &a.device, a.layout());
    let is_plain = layout.is_dense()
        && layout.numel() > 0
        && same_shape(a.shape(), b.shape())
        && a.dtype() == b.dtype()
        && rules::takes_pair_of(binary, a.dtype())
        && matches!(check_devices(op, device, [a, b].into_iter()), Ok(false));
    if !is_plain {
        return run(op, device, &[a, b]).map(Results::into_first);
    }
    let (_span, operands) = (
        span(op, device),
        &mut [a.operand.clone(), b.operand.clone()],
    );
    let outputs = &[a.spec()];
    match run_native(op, device, operands, outputs)? {
        Some(buffers) => Ok(adopt(buffers, operands, outputs, device).into_first()),
        None => Err(declined(op, device)),
    }
}

/// Runs `op` on tensors whose buffers may be overwritten where no other handle holds them.
pub(crate) fn run_lent(op: &Op, device: &Device, inputs: &mut [Tensor]) -> Result<Results> {
    let _span = span(op, device);
    if check_devices(op, device, inputs.iter())? {
        return run_intercepted(op, device, inputs);
    }
    lend(inputs, |operands| run_plain(op, device, operands))
}

fn run_intercepted(op: &Op, device: &Device, inputs: &mut [Tensor]) -> Result<Results> {
    let outputs = lend(inputs, |operands| rules::outputs(op, operands))?;
    intercept::run(op, device, inputs, &outputs).map(Results::More)
}

#[inline]
fn run_plain(op: &Op, device: &Device, operands: &mut [Operand]) -> Result<Results> {
    // Matched by reference, so that the specs are not moved.
    match &rules::outputs(op, operands) {
        Ok(outputs) => execute(op, device, operands, outputs),
        Err(error) => Err(error.clone()),
    }
}

/// Runs a valid op that has passed its interceptors.
pub(crate) fn execute_lent(
    op: &Op,
    device: &Device,
    inputs: &mut [Tensor],
    outputs: &[Spec],
) -> Result<Results> {
    if let (Op::ToDevice, [x]) = (op, &*inputs) {
        return Ok(Results::One(transfer(x, device)?));
    }
    lend(inputs, |operands| execute(op, device, operands, outputs))
}

#[inline(always)]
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
    if x.numel() > 0 && x.device.info().backend() == device.info().backend() {
        let mut dense = x.without_interceptors();
        if !dense.layout().is_dense() {
            dense = dense.run(crate::op::Primitive::Copy, &[])?;
        }
        if let Some(buffer) = device
            .backend()
            .copy_from(&**x.device.backend(), &dense.operand)
        {
            return Ok(Tensor::dense(buffer?, &x.spec(), device));
        }
    }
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
        return run_view(view, &operands[0], &outputs[0], device)
            .map(Results::One)
            .map_err(named);
    }
    let mut is_empty = operands.iter().any(|operand| operand.numel() == 0);
    for output in outputs {
        let bytes = output.byte_len();
        device
            .check_holds("", output.dtype(), bytes)
            .map_err(named)?;
        is_empty |= bytes == 0;
    }
    if !is_empty {
        let as_given = rules::broadcast(op, operands, outputs);
        if let Some(buffers) = run_native(op, device, operands, outputs)? {
            return Ok(adopt(buffers, operands, outputs, device));
        }
        // A decomposition would widen a broadcast operand at its full size.
        for (position, layout) in as_given {
            operands[position].layout = layout;
        }
    }
    execute_without_kernel(op, device, operands, outputs)
}

/// Runs an op that was declined, or that has an empty operand or result.
#[inline(never)]
fn execute_without_kernel(
    op: &Op,
    device: &Device,
    operands: &[Operand],
    outputs: &[Spec],
) -> Result<Results> {
    if outputs.iter().all(|output| output.numel() == 0) {
        let empty = |output| Tensor::dense(Buffer::NONE, output, device);
        return Ok(Results::More(outputs.iter().map(empty).collect()));
    }
    let inputs: Vec<_> = operands
        .iter()
        .map(|operand| Tensor::from_operand(operand.clone(), device))
        .collect();
    match op {
        Op::Primitive(_) if !has_empty(operands, outputs) => Err(declined(op, device)),
        Op::Primitive(primitive) => {
            run_on_empty(primitive, &inputs[0], &outputs[0]).map(Results::One)
        }
        _ => rules::decompose(op, &device.without_interceptors(), &inputs, outputs)
            .map(Results::More),
    }
}

#[cold]
fn declined(op: &Op, device: &Device) -> CoreError {
    CoreError::not_implemented(format!("{device} declined the primitive {}", op.name()))
}

pub(crate) fn is_declined(op: &Op, device: &Device, inputs: &[Tensor], outputs: &[Spec]) -> bool {
    let mut operands: Operands = inputs.iter().map(|input| input.operand.clone()).collect();
    op.is_composite()
        && (has_empty(&operands, outputs) || {
            rules::broadcast(op, &mut operands, outputs);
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

/// A row-major copy from offset 0, which no interceptor sees.
pub(crate) fn dense_copy(operand: &Operand, device: &Device) -> Result<Operand> {
    let mut input = [operand.clone()];
    let output = [Spec::new(operand.shape(), operand.dtype)];
    Ok(
        execute(&Primitive::Copy.into(), device, &mut input, &output)?
            .into_first()
            .operand,
    )
}
