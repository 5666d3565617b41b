//! The device side of a launch: from an op and its dtype to the kernel that runs.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use tensorjack::backend::Meter;
use tensorjack::op::{
    BackwardOp, IndexOp, Op, Primitive, ProductOp, ReductionOp, TransformerOp, VisionOp,
};
use tensorjack::{CoreError, DType, Layout, Result, Spec};

use super::bug::Bug;
use super::element::Element;
use super::pipeline::Pipelines;
use super::{attention, conv, copy, elementwise, gemm, index, loss, random, reduce, rowwise};

/// What kernels keep between launches.
pub struct Context {
    bug: Option<Bug>,
    pub meter: Arc<Meter>,
    pub packed_weights: Mutex<gemm::PackedWeights>,
    pub conv_plans: Mutex<conv::Plans>,
    pub softmax_pipelines: Mutex<Pipelines>,
    /// Held while a launch locks its blocks, so that the two queues cannot deadlock.
    pub mapping: Mutex<()>,
}

impl Context {
    pub fn new(bug: Option<Bug>, meter: Arc<Meter>) -> Self {
        Self {
            bug,
            meter,
            packed_weights: Mutex::default(),
            conv_plans: Mutex::default(),
            softmax_pipelines: Mutex::default(),
            mapping: Mutex::default(),
        }
    }

    pub fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }
}

/// An operand, mapped for a kernel.
pub struct Input<'a> {
    pub bytes: &'a [u8],
    pub layout: &'a Layout,
    pub dtype: DType,
    pub version: u64,
}

impl Input<'_> {
    pub fn data<T: Pod>(&self) -> &[T] {
        cast_slice(self.bytes)
    }

    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub fn sizes<const RANK: usize>(&self) -> [usize; RANK] {
        std::array::from_fn(|dim| self.shape()[dim])
    }

    pub fn width(&self) -> usize {
        self.shape().last().copied().unwrap_or(1)
    }
}

/// The size of `dim`, and its stride in row-major order.
pub fn axis(shape: &[usize], dim: usize) -> (usize, usize) {
    (shape[dim], shape[dim + 1..].iter().product())
}

pub fn run(
    context: &Context,
    op: &Op,
    inputs: &[Input],
    outputs: &mut [&mut [u8]],
    spec: &Spec,
) -> Result<()> {
    if let Op::Reduction(ReductionOp::TopK { k, dim, largest }) = *op {
        let (values, rest) = outputs.split_at_mut(1);
        reduce::sort::<f32>(
            context,
            &inputs[0],
            dim,
            largest,
            k,
            cast_slice_mut(values[0]),
            rest,
        );
        return Ok(());
    }
    let Op::Primitive(op) = op else {
        return fused(context, op, inputs, cast_slice_mut(outputs[0]), spec);
    };
    let dtype = match op {
        Primitive::Compare(_) | Primitive::Cast { .. } | Primitive::ArgReduce { .. } => {
            inputs[0].dtype
        }
        _ => spec.dtype(),
    };
    match dtype {
        DType::F32 => primitive::<f32>(context, op, inputs, outputs, spec),
        DType::I32 => primitive::<i32>(context, op, inputs, outputs, spec),
        DType::U32 => primitive::<u32>(context, op, inputs, outputs, spec),
        _ => primitive::<u8>(context, op, inputs, outputs, spec),
    }
}

fn primitive<T: Element>(
    context: &Context,
    op: &Primitive,
    inputs: &[Input],
    outputs: &mut [&mut [u8]],
    spec: &Spec,
) -> Result<()> {
    let (first, rest) = outputs.split_at_mut(1);
    let out = &mut *first[0];
    // An op in place finds its first operand in the output, and any other starts by putting it there.
    let mut load_first = |arity| {
        if inputs.len() == arity {
            out.copy_from_slice(inputs[0].bytes);
        }
        &inputs[inputs.len() - 1]
    };
    match *op {
        Primitive::Fill { value, .. } => cast_slice_mut(out).fill(T::from_f64(value.to_f64())),
        Primitive::Iota { .. } => {
            cast_slice_mut::<_, u32>(out)
                .iter_mut()
                .enumerate()
                .for_each(|(i, y)| *y = i as u32);
        }
        Primitive::RandomBits { seed, .. } => random::philox(context, seed, cast_slice_mut(out)),
        Primitive::Copy => copy::strided::<T>(context, &inputs[0], cast_slice_mut(out)),
        Primitive::Cast { dtype } => elementwise::cast::<T>(inputs[0].data(), dtype, out),
        Primitive::Bitcast { .. } => out.copy_from_slice(inputs[0].bytes),
        Primitive::WriteSlice { dim, start } => {
            let source = load_first(2);
            copy::write_slice(context, source, dim, start, out, spec.shape()[dim]);
        }
        Primitive::Unary(op) if elementwise::takes_fast_trig(context, op, &inputs[0]) => {
            elementwise::fast_trig(op, inputs[0].data(), cast_slice_mut(out))
        }
        Primitive::Unary(op) => T::unary(op, inputs[0].data(), cast_slice_mut(out)),
        Primitive::Binary(op) => {
            let b = load_first(2);
            T::binary(op, cast_slice_mut(out), b.data());
        }
        Primitive::Compare(op) => {
            elementwise::compare::<T>(op, inputs[0].data(), inputs[1].data(), out)
        }
        Primitive::Select => elementwise::select::<T>(inputs, cast_slice_mut(out)),
        Primitive::Reduce { op, dim } => {
            reduce::reduce::<T>(context, op, &inputs[0], dim, cast_slice_mut(out))
        }
        Primitive::ArgReduce { op, dim } => {
            reduce::arg_reduce::<T>(context, op, &inputs[0], dim, cast_slice_mut(out))
        }
        Primitive::Scan { dim } => reduce::scan::<T>(&inputs[0], dim, cast_slice_mut(out)),
        Primitive::Sort { dim, descending } => {
            let len = spec.shape()[dim];
            reduce::sort::<T>(
                context,
                &inputs[0],
                dim,
                descending,
                len,
                cast_slice_mut(out),
                rest,
            )
        }
        Primitive::Gather { dim, ref origin } => {
            index::gather::<T>(context, origin, inputs, dim, cast_slice_mut(out))?
        }
        Primitive::Scatter {
            dim,
            mode,
            ref origin,
        } => index::scatter::<T>(context, origin, inputs, dim, mode, cast_slice_mut(out))?,
        Primitive::Matmul { .. } => {
            gemm::matmul::<T>(context, &inputs[0], &inputs[1], cast_slice_mut(out))
        }
    }
    Ok(())
}

fn fused(context: &Context, op: &Op, inputs: &[Input], out: &mut [f32], spec: &Spec) -> Result<()> {
    let x = &inputs[0];
    match *op {
        Op::Product(ProductOp::Linear) => gemm::linear(context, inputs, out),
        Op::Index(IndexOp::Embedding { .. }) => index::embedding(context, x, &inputs[1], out)?,
        Op::Vision(VisionOp::Conv2d { window, groups }) => {
            conv::conv2d(context, inputs, window, groups, out, spec.shape())
        }
        Op::Transformer(TransformerOp::Softmax { .. }) => rowwise::softmax(context, x, out),
        Op::Transformer(TransformerOp::LayerNorm { eps, weight, bias }) => {
            let affine = [
                inputs.get(1).filter(|_| weight),
                inputs.last().filter(|_| bias),
            ];
            rowwise::norm(context, x, affine, true, eps, out);
        }
        Op::Transformer(TransformerOp::RmsNorm { eps }) => {
            rowwise::norm(context, x, [inputs.get(1), None], false, eps, out)
        }
        Op::Transformer(TransformerOp::Rope { interleaved }) => {
            rowwise::rope(inputs, interleaved, out)
        }
        Op::Transformer(TransformerOp::Attention { causal, scale }) => {
            attention::attention(context, inputs, causal, scale, out)
        }
        Op::Transformer(TransformerOp::CrossEntropy { ignore_index }) => {
            out[0] = loss::cross_entropy(context, inputs, ignore_index)?
        }
        Op::Backward(BackwardOp::CrossEntropy { ignore_index }) => {
            loss::backward(context, inputs, ignore_index, out)?
        }
        _ => return Err(CoreError::not_implemented(op.name())),
    }
    Ok(())
}
