//! Sends each question about an op to its family's file.

use alloc::vec;
use alloc::vec::Vec;

use super::broadcast::Broadcast;
use super::check::{Check, Specs, one};
use super::primitive::BinaryOp;
use super::{
    Op, backward, copy, create, elementwise, index, linalg, math, primitive, product, quantized,
    recurrent, reduction, resample, signal, transformer, view, vision,
};
use crate::backend::{Buffer, Operand};
use crate::dispatch;
use crate::error::require;
use crate::shape::checked_numel;
use crate::{CoreError, DType, Device, Layout, Result, Spec, Tensor};

impl Op {
    /// The name of the [`Tensor`] method that the op stands for.
    pub fn name(&self) -> &str {
        match self {
            Self::Primitive(op) => op.name(),
            Self::ToDevice => "to_device",
            Self::Custom(op) => op.name(),
            Self::View(op) => view::name(op),
            Self::Create(op) => create::name(op),
            Self::Copy(op) => copy::name(op),
            Self::Elementwise(op) => elementwise::name(op),
            Self::Reduction(op) => reduction::name(op),
            Self::Index(op) => index::name(op),
            Self::Product(op) => product::name(op),
            Self::Transformer(op) => transformer::name(op),
            Self::Vision(op) => vision::name(op),
            Self::Quantized(op) => quantized::name(op),
            Self::Backward(op) => backward::name(op),
            Self::Math(op) => math::name(op),
            Self::Resample(op) => resample::name(op),
            Self::Signal(op) => signal::name(op),
            Self::Linalg(op) => linalg::name(op),
            Self::Recurrent(op) => recurrent::name(*op),
        }
    }

    /// Checks a call on operands of these shapes and dtypes, and gives those of its results.
    pub fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>> {
        let operand = |spec: &Spec| {
            checked_numel(self.name(), spec.shape())?;
            Ok(Operand::new(
                Buffer::NONE,
                Layout::dense(spec.shape()),
                spec.dtype(),
            ))
        };
        let operands = inputs.iter().map(operand).collect::<Result<Vec<_>>>()?;
        Ok(outputs(self, &operands)?.into_vec())
    }
}

/// Checks a call and gives the shape and dtype of each result.
pub(crate) fn outputs(op: &Op, inputs: &[Operand]) -> Result<Specs> {
    let check = Check {
        op: op.name(),
        inputs,
    };
    let outputs = match op {
        Op::Primitive(op) => primitive::infer(op, check)?,
        Op::View(op) => one(view::infer(op, check)?),
        Op::ToDevice => one(check.operands::<1>()?[0].spec()),
        Op::Create(op) => one(create::infer(op, check)?),
        Op::Copy(op) => one(copy::infer(op, check)?),
        Op::Elementwise(op) => one(elementwise::infer(op, check)?),
        Op::Reduction(op) => reduction::infer(op, check)?,
        Op::Index(op) => one(index::infer(op, check)?),
        Op::Product(op) => one(product::infer(op, check)?),
        Op::Transformer(op) => one(transformer::infer(op, check)?),
        Op::Vision(op) => vision::infer(op, check)?,
        Op::Quantized(op) => one(quantized::infer(op, check)?),
        Op::Backward(op) => backward::infer(op, check)?,
        Op::Math(op) => one(math::infer(op, check)?),
        Op::Resample(op) => one(resample::infer(op, check)?),
        Op::Signal(op) => one(signal::infer(op, check)?),
        Op::Linalg(op) => one(linalg::infer(op, check)?),
        Op::Recurrent(op) => recurrent::infer(*op, check)?,
        Op::Custom(call) => {
            let outputs = call
                .definition()?
                .infer(&inputs.iter().map(Operand::spec).collect::<Vec<_>>())?;
            require!(!outputs.is_empty(), check.op, "an op must have a result");
            Specs::More(outputs)
        }
    };
    for output in &*outputs {
        checked_numel(check.op, output.shape())?;
    }
    Ok(outputs)
}

/// Whether `op` takes two operands of `dtype`.
#[inline]
pub(crate) fn takes_pair_of(op: BinaryOp, dtype: DType) -> bool {
    primitive::binary_takes(op).allows(dtype)
}

/// Expands the operands that the op broadcasts. Gives the position and the former layout of each
/// that changed.
#[inline]
pub(crate) fn broadcast(
    op: &Op,
    operands: &mut [Operand],
    outputs: &[Spec],
) -> Vec<(usize, Layout)> {
    let mut call = Broadcast {
        operands,
        result: outputs[0].shape(),
        former: Vec::new(),
    };
    match op {
        Op::Elementwise(_) | Op::Math(_) => call.all(),
        Op::Primitive(op) => primitive::broadcast(op, &mut call),
        Op::Copy(op) => copy::broadcast(op, &mut call),
        Op::Reduction(op) => reduction::broadcast(op, &mut call),
        Op::Index(op) => index::broadcast(op, &mut call),
        Op::Product(op) => product::broadcast(op, &mut call),
        Op::Transformer(op) => transformer::broadcast(op, &mut call),
        Op::Vision(op) => vision::broadcast(op, &mut call),
        Op::Quantized(op) => quantized::broadcast(op, &mut call),
        Op::Backward(op) => backward::broadcast(op, &mut call),
        Op::View(_) | Op::ToDevice | Op::Create(_) | Op::Custom(_) => {}
        Op::Resample(_) | Op::Signal(_) | Op::Linalg(_) | Op::Recurrent(_) => {}
    }
    call.former
}

/// Runs a composite op as simpler ones. Half types are widened once on the way in, and rounded
/// once on the way out. The call is valid, so each family indexes its operands freely.
pub(crate) fn decompose(
    op: &Op,
    device: &Device,
    inputs: &[Tensor],
    outputs: &[Spec],
) -> Result<Vec<Tensor>> {
    let output = &outputs[0];
    let one = |result| vec![result];
    let results = match op {
        Op::Primitive(_) | Op::View(_) | Op::ToDevice => Err(CoreError::invalid_argument(
            op.name(),
            "it has no decomposition",
        )),
        Op::Custom(call) => {
            let results = call.definition()?.portable(inputs)?;
            let valid = dispatch::results_match(&results, outputs, device);
            require!(
                valid,
                op.name(),
                "its portable version gave {results:?} in place of {outputs:?}"
            );
            return Ok(results);
        }
        Op::Create(op) => create::decompose(op, output, device).map(one),
        Op::Copy(op) => copy::decompose(op, inputs, output).map(one),
        Op::Elementwise(op) => elementwise::decompose(*op, inputs).map(one),
        Op::Reduction(op) => reduction::decompose(op, &inputs[0]),
        Op::Index(op) => index::decompose(op, inputs, output).map(one),
        Op::Product(op) => product::decompose(op, inputs, output).map(one),
        Op::Transformer(op) => transformer::decompose(op, inputs).map(one),
        Op::Vision(op) => vision::decompose(op, inputs, output),
        Op::Quantized(op) => quantized::decompose(op, inputs, output).map(one),
        Op::Backward(op) => backward::decompose(op, inputs),
        Op::Math(op) => math::decompose(*op, inputs).map(one),
        Op::Resample(op) => resample::decompose(op, inputs, output).map(one),
        Op::Signal(op) => signal::decompose(*op, &inputs[0], output).map(one),
        Op::Linalg(op) => linalg::decompose(*op, inputs).map(one),
        Op::Recurrent(op) => recurrent::decompose(*op, inputs),
    };
    let round = |(wide, output): (&Tensor, &Spec)| wide.cast(output.dtype());
    let rounded = results.and_then(|wide| wide.iter().zip(outputs).map(round).collect());
    rounded.map_err(|error| error.within(op.name()))
}
