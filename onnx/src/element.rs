//! ONNX's element types, and the dtypes that carry them.

use std::fmt;

use half::{bf16, f16};
use tensorjack::{CoreError, DType, Device, HostBytes, Result, Scalar, Tensor};

/// The type of an ONNX tensor's elements. It prints as a [`DType`] does, as in `f32` or `i8`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum ElementType {
    Bool,
    U4,
    I4,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

use ElementType::*;

/// Each with its number in ONNX, its bits, and the dtype that carries it where a device has that.
const TABLE: [(ElementType, i64, usize, DType); 15] = [
    (Bool, 9, 8, DType::Bool),
    (U8, 2, 8, DType::U8),
    (U32, 12, 32, DType::U32),
    (I32, 6, 32, DType::I32),
    (I64, 7, 64, DType::I64),
    (F16, 10, 16, DType::F16),
    (BF16, 16, 16, DType::BF16),
    (F32, 1, 32, DType::F32),
    (F64, 11, 64, DType::F64),
    (U4, 21, 4, DType::U8),
    (I4, 22, 4, DType::I32),
    (I8, 3, 8, DType::I32),
    (U16, 4, 16, DType::I32),
    (I16, 5, 16, DType::I32),
    (U64, 13, 64, DType::I64),
];

impl ElementType {
    /// The dtype of the tensors that stand for this type on `device`.
    ///
    /// A narrow integer is carried in `i32`, and `u64` in the bits of an `i64`. Where a device lacks
    /// them, half types are carried in `f32`, and `u8` and `i64` in `i32`.
    pub fn carrier(self, device: &Device) -> DType {
        match self.row().3 {
            dtype if device.supports_dtype(dtype) || matches!(self, U64 | F64) => dtype,
            dtype if dtype.is_float() => DType::F32,
            _ => DType::I32,
        }
    }

    /// A tensor in the [carrier](Self::carrier), from little-endian elements of this type.
    pub fn upload(
        self,
        bytes: impl Into<HostBytes>,
        shape: &[usize],
        device: &Device,
    ) -> Result<Tensor> {
        let (bytes, dtype) = (bytes.into(), self.carrier(device));
        if self.has_the_bits_of(dtype) {
            return Tensor::from_bytes(bytes, shape, dtype, device);
        }
        let count = shape
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size));
        let count =
            count.filter(|count| count.saturating_mul(self.bits()).div_ceil(8) == bytes.len());
        let misfit = || {
            CoreError::dim_mismatch(format!(
                "{} bytes do not fill shape {shape:?} of {self}",
                bytes.len()
            ))
        };
        let (carrier, mut carried) = (Self::of(dtype)?, Vec::new());
        for number in self.decode(&bytes).take(count.ok_or_else(misfit)?) {
            if self == I64 && carrier.fit(number) != number {
                let problem =
                    format!("{number} does not fit the i32 that {device} has in place of i64");
                return Err(CoreError::invalid_argument("upload", problem));
            }
            carrier.encode(number, &mut carried);
        }
        Tensor::from_bytes(carried, shape, dtype, device)
    }

    /// Undoes [`upload`](Self::upload). Waits for the device.
    pub fn download(self, tensor: &Tensor) -> Result<Vec<u8>> {
        let bytes = tensor.to_bytes()?;
        if self.has_the_bits_of(tensor.dtype()) {
            return Ok(bytes);
        }
        let mut own = Vec::new();
        Self::of(tensor.dtype())?
            .decode(&bytes)
            .for_each(|number| self.encode(number, &mut own));
        Ok(match self.bits() {
            4 => own
                .chunks(2)
                .map(|pair| pair.iter().rfold(0, |byte, half| byte << 4 | half & 15))
                .collect(),
            _ => own,
        })
    }

    fn has_the_bits_of(self, dtype: DType) -> bool {
        self.row().3 == dtype && self.bits() == 8 * dtype.size()
    }

    fn row(self) -> (Self, i64, usize, DType) {
        *TABLE
            .iter()
            .find(|row| row.0 == self)
            .expect("every type has a row")
    }

    pub(crate) fn from_code(code: i64) -> Result<Self, String> {
        TABLE
            .iter()
            .find(|row| row.1 == code)
            .map(|row| row.0)
            .ok_or_else(|| match code {
                8 => "strings".into(),
                14 | 15 => "complex numbers".into(),
                17..=20 | 23 | 24 => "floats of 8 bits or fewer".into(),
                _ => format!("element type {code}"),
            })
    }

    pub(crate) fn of(dtype: DType) -> Result<Self> {
        let found = TABLE.iter().find(|row| row.3 == dtype).map(|row| row.0);
        found.ok_or_else(|| CoreError::not_implemented(format!("{dtype} in ONNX models")))
    }

    pub(crate) fn bits(self) -> usize {
        self.row().2
    }

    pub(crate) fn is_float(self) -> bool {
        self.row().3.is_float()
    }

    pub(crate) fn is_signed(self) -> bool {
        !matches!(self, Bool | U4 | U8 | U16 | U32 | U64)
    }

    /// The least and the greatest value of an integer type.
    pub(crate) fn range(self) -> [i64; 2] {
        let most = i64::MAX >> (64 - self.bits());
        if self.is_signed() {
            [!most, most]
        } else {
            [0, most.saturating_mul(2).saturating_add(1)]
        }
    }

    /// As a cast would make it: floats round or saturate, and integers wrap.
    pub(crate) fn fit(self, number: Scalar) -> Scalar {
        let (float, spare) = (number.to_f64(), 64 - self.bits());
        match (self, number) {
            (Bool, _) => Scalar::Bool(float != 0.0),
            (F16, _) => f16::from_f64(float).to_f64().into(),
            (BF16, _) => bf16::from_f64(float).to_f64().into(),
            (F32, Scalar::Int(int)) => (int as f32).into(),
            (F32, _) => (float as f32).into(),
            (F64, _) => float.into(),
            (_, Scalar::Float(_)) => number
                .to_i64()
                .clamp(self.range()[0], self.range()[1])
                .into(),
            _ if self.is_signed() => (number.to_i64() << spare >> spare).into(),
            _ => (((number.to_i64() as u64) << spare >> spare) as i64).into(),
        }
    }

    pub(crate) fn decode(self, bytes: &[u8]) -> impl Iterator<Item = Scalar> {
        let (bits, is_signed) = (self.bits(), self.is_signed());
        (0..bytes.len() * 8 / bits).map(move |index| {
            let word = bytes[index * bits / 8..][..bits.div_ceil(8)]
                .iter()
                .rfold(0, |word, &byte| word << 8 | u64::from(byte));
            let top = word >> (index * bits % 8) << (64 - bits);
            match self {
                Bool => Scalar::Bool(word != 0),
                F16 => f16::from_bits(word as u16).to_f64().into(),
                BF16 => bf16::from_bits(word as u16).to_f64().into(),
                F32 => f32::from_bits(word as u32).into(),
                F64 => f64::from_bits(word).into(),
                _ if is_signed => (top as i64 >> (64 - bits)).into(),
                _ => ((top >> (64 - bits)) as i64).into(),
            }
        })
    }

    /// Four bits take a whole byte here.
    pub(crate) fn encode(self, number: Scalar, bytes: &mut Vec<u8>) {
        let (word, len) = match self {
            F16 => (f16::from_f64(number.to_f64()).to_bits().into(), 2),
            BF16 => (bf16::from_f64(number.to_f64()).to_bits().into(), 2),
            F32 => ((number.to_f64() as f32).to_bits().into(), 4),
            F64 => (number.to_f64().to_bits(), 8),
            I32 => (number.to_i64() as u64, 4),
            _ => (number.to_i64() as u64, self.bits().div_ceil(8)),
        };
        bytes.extend(&word.to_le_bytes()[..len]);
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
