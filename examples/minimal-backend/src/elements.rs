//! Between a buffer's bytes and numbers to compute with.

use half::{bf16, f16};
use tensorjack::backend::Operand;
use tensorjack::{DType, Result};

use crate::Storage;

/// Any element, widened. A bool is the integer 0 or 1.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Value {
    Int(i64),
    Float(f64),
}

impl Value {
    /// A float truncates and saturates, and NaN gives 0.
    pub fn int(self) -> i64 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }

    pub fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn is_nan(self) -> bool {
        self.float().is_nan()
    }
}

/// An operand's values in row-major order.
pub struct Dense {
    pub shape: Vec<usize>,
    pub values: Vec<Value>,
}

/// An operand's bytes in row-major order. This is the only code that knows about strides.
pub fn bytes(operand: &Operand) -> Result<Vec<u8>> {
    let (storage, size) = (operand.buffer().get::<Storage>()?, operand.dtype().size());
    let mut positions = vec![operand.layout().offset()];
    for (length, stride) in operand.layout().dims() {
        positions = positions
            .iter()
            .flat_map(|start| (0..length).map(move |i| start + i * stride))
            .collect();
    }
    let mut bytes = Vec::with_capacity(positions.len() * size);
    positions
        .iter()
        .for_each(|position| bytes.extend(&storage.bytes[position * size..][..size]));
    Ok(bytes)
}

pub fn load(operand: &Operand) -> Result<Dense> {
    let dtype = operand.dtype();
    let decode = |element: &[u8]| {
        let bits = element
            .iter()
            .rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F64 => Value::Float(f64::from_bits(bits)),
            DType::F32 => Value::Float(f32::from_bits(bits as u32).into()),
            DType::F16 => Value::Float(f16::from_bits(bits as u16).to_f64()),
            DType::BF16 => Value::Float(bf16::from_bits(bits as u16).to_f64()),
            DType::I32 => Value::Int(i64::from(bits as i32)),
            _ => Value::Int(bits as i64),
        }
    };
    let values = bytes(operand)?.chunks(dtype.size()).map(decode).collect();
    Ok(Dense {
        shape: operand.shape().to_vec(),
        values,
    })
}

/// Converts as a cast does, which also rounds and wraps every other op's result.
pub fn store(values: &[Value], dtype: DType) -> Vec<u8> {
    let (low, high) = dtype.range();
    let mut bytes = Vec::with_capacity(values.len() * dtype.size());
    for &value in values {
        let single = match value {
            Value::Int(value) => value as f32,
            Value::Float(value) => value as f32,
        };
        let bits = match (dtype, value) {
            (DType::F64, _) => value.float().to_bits(),
            (DType::F32, _) => single.to_bits().into(),
            (DType::F16, _) => f16::from_f32(single).to_bits().into(),
            (DType::BF16, _) => bf16::from_f32(single).to_bits().into(),
            (DType::Bool, _) => (value.float() != 0.0).into(),
            (_, Value::Int(whole)) => whole as u64,
            (_, Value::Float(_)) => value.int().clamp(low.to_i64(), high.to_i64()) as u64,
        };
        bytes.extend(&bits.to_le_bytes()[..dtype.size()]);
    }
    bytes
}
