//! A device for shape arithmetic, so that a GPU is never asked for a size.
//!
//! A node whose operands are all here runs here, by the same code as anywhere else. One that needs a
//! larger tensor, or a primitive that this lacks, runs again on the model's device.

use std::sync::{Arc, LazyLock};

use tensorjack::backend::{Backend, Buffer, DeviceInfo, DeviceKind, Operand};
use tensorjack::op::{BinaryOp, CompareOp, Primitive, ReduceOp, UnaryOp};
use tensorjack::{CoreError, DType, Device, HostBytes, Result, Scalar, Spec};

use crate::ElementType;

/// The most that a tensor here may take.
pub const MAX_BYTES: usize = 512;

pub static HOST: LazyLock<Device> = LazyLock::new(|| Device::new(Arc::new(Host)));

struct Host;

impl Backend for Host {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("host", 0, DeviceKind::Cpu).with_max_buffer_bytes(MAX_BYTES as u64)
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        ElementType::of(dtype).is_ok()
    }

    fn upload(&self, bytes: HostBytes, dtype: DType) -> Result<Buffer> {
        Ok(Buffer::new(Vec::from_iter(
            ElementType::of(dtype)?.decode(&bytes),
        )))
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        let (kind, mut bytes) = (ElementType::of(operand.dtype())?, Vec::new());
        elements(operand)?
            .into_iter()
            .for_each(|number| kind.encode(number, &mut bytes));
        Ok(bytes)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let (output, kind) = (&outputs[0], ElementType::of(outputs[0].dtype())?);
        let x = inputs.iter().map(elements).collect::<Result<Vec<_>>>()?;
        let missing = || CoreError::not_implemented(format!("{} on the host", op.name()));
        // The coordinate along `dim` of a result, and the first operand's element at another one.
        let along = |dim: usize, place: usize| {
            let (shape, inner) = (
                inputs[0].shape(),
                output.shape()[dim + 1..].iter().product::<usize>(),
            );
            let (len, first) = (output.shape()[dim], &x[0]);
            (place / inner % len, move |at: usize| {
                first[(place / inner / len * shape[dim] + at) * inner + place % inner]
            })
        };
        let element = |place: usize| {
            Ok(match *op {
                Primitive::Fill { value, .. } => value,
                Primitive::Iota { .. } => place.into(),
                Primitive::Copy | Primitive::Cast { .. } => x[0][place],
                Primitive::Unary(op) => unary(op, x[0][place]).ok_or_else(missing)?,
                Primitive::Binary(op) => {
                    binary(op, x[0][place], x[1][place]).ok_or_else(missing)?
                }
                Primitive::Compare(op) => compare(op, x[0][place], x[1][place]).into(),
                Primitive::Select => x[if x[0][place].to_i64() != 0 { 1 } else { 2 }][place],
                Primitive::WriteSlice { dim, start } => {
                    let (len, inner) = (
                        inputs[1].shape()[dim],
                        output.shape()[dim + 1..].iter().product::<usize>(),
                    );
                    match along(dim, place)
                        .0
                        .checked_sub(start)
                        .filter(|&at| at < len)
                    {
                        Some(at) => {
                            x[1][(place / inner / output.shape()[dim] * len + at) * inner
                                + place % inner]
                        }
                        None => x[0][place],
                    }
                }
                Primitive::Reduce { op, dim } => {
                    let op = match op {
                        ReduceOp::Sum => BinaryOp::Add,
                        ReduceOp::Prod => BinaryOp::Mul,
                        ReduceOp::Max => BinaryOp::Maximum,
                        ReduceOp::Min => BinaryOp::Minimum,
                    };
                    let lane = along(dim, place).1;
                    (1..inputs[0].shape()[dim])
                        .try_fold(lane(0), |total, at| binary(op, total, lane(at)))
                        .ok_or_else(missing)?
                }
                Primitive::Gather { dim, ref origin }
                    if inputs[0].shape()[dim + 1..] == output.shape()[dim + 1..]
                        && inputs[0].shape()[..dim] == output.shape()[..dim] =>
                {
                    let (index, size) = (x[1][place].to_i64(), inputs[0].shape()[dim]);
                    let at = usize::try_from(index).ok().filter(|&at| at < size);
                    along(dim, place).1(at.ok_or_else(|| {
                        CoreError::index_out_of_range(&**origin, Some(index), size)
                    })?)
                }
                _ => return Err(missing()),
            })
        };
        let numbers = (0..output.numel()).map(|place| Ok(kind.fit(element(place)?)));
        Ok(vec![Buffer::new(numbers.collect::<Result<Vec<_>>>()?)])
    }
}

/// In row-major order.
fn elements(operand: &Operand) -> Result<Vec<Scalar>> {
    let (stored, layout) = (operand.buffer().get::<Vec<Scalar>>()?, operand.layout());
    if layout.numel() > MAX_BYTES {
        return Err(CoreError::not_implemented("so large a view on the host"));
    }
    let element = |place: usize| {
        let step = |(offset, rest), (&size, stride): (&usize, &usize)| {
            (offset + rest % size * stride, rest / size)
        };
        stored[layout
            .shape()
            .iter()
            .zip(layout.strides())
            .rfold((layout.offset(), place), step)
            .0]
    };
    Ok((0..layout.numel()).map(element).collect())
}

fn unary(op: UnaryOp, number: Scalar) -> Option<Scalar> {
    let Scalar::Float(x) = number else {
        return match op {
            UnaryOp::Neg => Some(number.to_i64().wrapping_neg().into()),
            UnaryOp::Abs => Some(number.to_i64().wrapping_abs().into()),
            _ => None,
        };
    };
    Some(Scalar::Float(match op {
        UnaryOp::Neg => -x,
        UnaryOp::Abs => x.abs(),
        UnaryOp::Sqrt => x.sqrt(),
        UnaryOp::Exp => x.exp(),
        UnaryOp::Log => x.ln(),
        UnaryOp::Floor => x.floor(),
        UnaryOp::Ceil => x.ceil(),
        UnaryOp::Round => x.round_ties_even(),
        UnaryOp::Trunc => x.trunc(),
        _ => return None,
    }))
}

fn binary(op: BinaryOp, a: Scalar, b: Scalar) -> Option<Scalar> {
    if let (Scalar::Float(x), Scalar::Float(y)) = (a, b) {
        return Some(Scalar::Float(match op {
            BinaryOp::Add => x + y,
            BinaryOp::Sub => x - y,
            BinaryOp::Mul => x * y,
            BinaryOp::Div => x / y,
            BinaryOp::Fmod => x % y,
            BinaryOp::Pow => x.powf(y),
            BinaryOp::Maximum if x >= y || x.is_nan() => x,
            BinaryOp::Minimum if x <= y || x.is_nan() => x,
            BinaryOp::Maximum | BinaryOp::Minimum => y,
            _ => return None,
        }));
    }
    let (x, y) = (a.to_i64(), b.to_i64());
    Some(Scalar::Int(match op {
        BinaryOp::Add => x.wrapping_add(y),
        BinaryOp::Sub => x.wrapping_sub(y),
        BinaryOp::Mul => x.wrapping_mul(y),
        BinaryOp::Div | BinaryOp::Fmod if y == 0 => 0,
        BinaryOp::Div => x.wrapping_div(y),
        BinaryOp::Fmod => x.wrapping_rem(y),
        BinaryOp::Pow => x.wrapping_pow(y.try_into().ok()?),
        BinaryOp::Maximum => x.max(y),
        BinaryOp::Minimum => x.min(y),
        BinaryOp::And => x & y,
        BinaryOp::Or => x | y,
        BinaryOp::Xor => x ^ y,
        BinaryOp::ShiftLeft | BinaryOp::ShiftRight => return None,
    }))
}

fn compare(op: CompareOp, a: Scalar, b: Scalar) -> bool {
    let order = match (a, b) {
        (Scalar::Float(x), Scalar::Float(y)) => x.partial_cmp(&y),
        _ => Some(a.to_i64().cmp(&b.to_i64())),
    };
    order.map_or(op == CompareOp::Ne, |order| match op {
        CompareOp::Eq => order.is_eq(),
        CompareOp::Ne => order.is_ne(),
        CompareOp::Lt => order.is_lt(),
        CompareOp::Le => order.is_le(),
        CompareOp::Gt => order.is_gt(),
        CompareOp::Ge => order.is_ge(),
    })
}
