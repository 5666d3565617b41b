//! Handing a valid call to a backend's kernel, or to a custom op's.

use alloc::format;
use alloc::string::ToString;
use alloc::vec::Vec;

use super::{Results, dense};
use crate::backend::{Buffer, Operand, Support};
use crate::op::{Op, Primitive};
use crate::shape::same_shape;
use crate::{CoreError, Device, Layout, Result, Spec, Tensor};

/// Who runs a call.
#[derive(Clone, Copy)]
pub(super) enum Runner<'a> {
    Backend,
    Custom(&'a dyn crate::op::CustomOp),
}

#[inline(always)]
pub(super) fn route<'a>(
    op: &'a Op,
    device: &Device,
    operands: &[Operand],
) -> (Support, Runner<'a>) {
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

/// Runs the op as a kernel, or gives `None` if it is declined. The buffers stay in `operands`.
#[inline(always)]
pub(super) fn run_native(
    op: &Op,
    device: &Device,
    operands: &mut [Operand],
    outputs: &[Spec],
) -> Result<Option<Vec<Buffer>>> {
    if device.has_storage_dtypes() {
        check_computes(op, device, operands)?;
    }
    let (support, runner) = route(op, device, operands);
    let backend = &**device.backend();
    let launch = |operands: &mut [Operand], outputs: &[Spec]| {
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
        Support::Declined => return Ok(None),
        Support::Dense if !operands.iter().all(|operand| operand.layout.is_dense()) => {
            dense::run(op, device, operands, outputs, &launch)?
        }
        Support::Dense | Support::Strided => launch(operands, outputs)?,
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

/// Refuses a primitive that computes in a dtype that the device only stores.
#[inline(never)]
fn check_computes(op: &Op, device: &Device, operands: &[Operand]) -> Result<()> {
    use Primitive::{Bitcast, Cast, Copy, Fill, Gather, WriteSlice};
    let computed = match op {
        Op::Primitive(Fill { .. } | Copy | Cast { .. } | Bitcast { .. } | WriteSlice { .. }) => &[],
        // Its index is computed with.
        Op::Primitive(Gather { .. }) => &operands[1..],
        Op::Primitive(_) => operands,
        _ => &[],
    };
    match computed.iter().find(|x| !device.supports_dtype(x.dtype)) {
        Some(x) => Err(CoreError::unsupported(
            op.name(),
            x.dtype,
            device.to_string(),
        )),
        None => Ok(()),
    }
}

/// Makes a kernel's buffers into tensors.
#[inline(always)]
pub(super) fn adopt(
    mut buffers: Vec<Buffer>,
    operands: &[Operand],
    outputs: &[Spec],
    device: &Device,
) -> Results {
    let [output] = outputs else {
        let tensors = buffers.into_iter().zip(outputs);
        return Results::More(
            tensors
                .map(|(buffer, output)| Tensor::dense(buffer, output, device))
                .collect(),
        );
    };
    let layout = match operands.first().map(Operand::layout) {
        Some(first) if first.is_dense() && same_shape(first.shape(), output.shape()) => {
            first.clone()
        }
        _ => Layout::dense(output.shape()),
    };
    let operand = Operand::new(buffers.swap_remove(0), layout, output.dtype());
    Results::One(Tensor::from_operand(operand, device))
}
