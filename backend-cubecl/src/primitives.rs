//! The kernel for each primitive.

use half::{bf16, f16};
use tensorjack::backend::{Buffer, Operand};
use tensorjack::op::Primitive;
use tensorjack::{DType, Layout, Result, Scalar, Spec};

use crate::call::Call;
use crate::device::{Array, Gpu, PendingChecks};
use crate::fusion::{self, Function, Node, View};
use crate::kernels::{self, Product};
use crate::state::GpuBackend;

pub(crate) fn run(
    backend: &GpuBackend,
    op: &Primitive,
    inputs: &mut [Operand],
    output: &Spec,
) -> Result<Vec<Buffer>> {
    let (gpu, dtype) = (
        &backend.gpu,
        inputs.first().map_or(output.dtype(), Operand::dtype),
    );
    let defer =
        |function: Function, constant: u64| backend.defer((function, constant), inputs, output);
    match *op {
        Primitive::Fill { value, .. } => defer(
            Function::Fill {
                is_wide: dtype.size() == 8,
            },
            bits(value, dtype),
        ),
        Primitive::Iota { .. } => defer(Function::Iota, 0),
        Primitive::RandomBits { seed, .. } => defer(Function::Random, seed),
        Primitive::Copy => defer(Function::Copy, 0),
        Primitive::Cast { dtype: to } => defer(Function::cast(dtype, to), 0),
        Primitive::Unary(op) => defer(Function::Unary(op, dtype), 0),
        Primitive::Binary(op) => defer(Function::Binary(op, dtype), 0),
        Primitive::Compare(op) => defer(Function::Compare(op, dtype), 0),
        Primitive::Select => defer(Function::Select, 0),
        Primitive::Bitcast { .. } => Ok(vec![Buffer::new(View::new(gpu, &inputs[0])?.node)]),
        Primitive::WriteSlice { dim, start } => write_slice(gpu, inputs, dim, start),
        Primitive::Reduce { op, dim } => {
            let node = fusion::reduce(gpu, &View::new(gpu, &inputs[0])?, op, dim)?;
            Ok(vec![backend.hand_over(node)?])
        }
        Primitive::Matmul { precision } => {
            backend.produce(inputs, |x| Product::matmul(gpu, &x[0], &x[1], precision))
        }
        Primitive::ArgReduce { op, dim } => {
            let node = fusion::arg_reduce(gpu, &View::new(gpu, &inputs[0])?, op, dim)?;
            Ok(vec![Buffer::new(node)])
        }
        Primitive::Scan { dim } => {
            let call = Call::new(gpu, inputs)?;
            Ok(call.results([kernels::scan(gpu, &call.arrays[0], dim)?]))
        }
        Primitive::Sort { dim, descending } => {
            let call = Call::new(gpu, inputs)?;
            Ok(call.results(kernels::sort(gpu, &call.arrays[0], dim, descending)?))
        }
        Primitive::Gather { dim, ref origin } => {
            let call = Call::new(gpu, inputs)?;
            call.indexing(origin.clone(), dim, |flag| {
                kernels::gather(gpu, &call.arrays[0], &call.arrays[1], dim, flag)
            })
        }
        Primitive::Scatter {
            dim,
            mode,
            ref origin,
        } => {
            let call = Call::new(gpu, inputs)?;
            let operands = [0, 1, 2].map(|i| &call.arrays[i]);
            call.indexing(origin.clone(), dim, |flag| {
                kernels::scatter(gpu, operands, dim, mode, flag)
            })
        }
    }
}

fn write_slice(gpu: &Gpu, inputs: &mut [Operand], dim: usize, start: usize) -> Result<Vec<Buffer>> {
    let unshared = fusion::unshared(&mut inputs[0]);
    let (x, source) = (View::new(gpu, &inputs[0])?, View::new(gpu, &inputs[1])?);
    let checks = PendingChecks::of([&x.node.checks, &source.node.checks]);
    let result = match unshared {
        Some(memory) => Array {
            memory,
            layout: Layout::dense(x.layout.shape()),
            dtype: x.dtype,
        },
        None => {
            let copy = gpu.empty(x.layout.shape(), x.dtype)?;
            fusion::write_into(gpu, x, &copy)?;
            copy
        }
    };
    let strides = result.layout.strides();
    let slice = Layout::strided(
        source
            .layout
            .shape()
            .iter()
            .copied()
            .zip(strides.iter().copied()),
        start * strides[dim],
    );
    fusion::write_into(gpu, source, &result.viewed(slice))?;
    Ok(vec![Buffer::new(Node::stored(result.memory, checks))])
}

/// The bits of `value` as an element.
fn bits(value: Scalar, dtype: DType) -> u64 {
    let number = value.to_f64();
    match (dtype, value) {
        (DType::Bool, _) => (number != 0.0).into(),
        (DType::F16, _) => f16::from_f32(round_to_odd(number)).to_bits().into(),
        (DType::BF16, _) => bf16::from_f32(round_to_odd(number)).to_bits().into(),
        (DType::F32, Scalar::Int(integer)) => (integer as f32).to_bits().into(),
        (DType::F32, _) => (number as f32).to_bits().into(),
        (DType::F64, _) => number.to_bits(),
        _ => value.to_i64() as u64 & (u64::MAX >> (64 - 8 * dtype.size())),
    }
}

/// An `f32` that rounds to a half type as `number` itself would.
fn round_to_odd(number: f64) -> f32 {
    let nearest = number as f32;
    if f64::from(nearest) == number || number.is_nan() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > number.abs())) | 1)
}
