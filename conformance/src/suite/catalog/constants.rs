//! The dtypes, sizes and values that many ops are tried with.

use tensorjack::DType;
use tensorjack::DType::BF16;
use tensorjack::DType::Bool;
use tensorjack::DType::F16;
use tensorjack::DType::F32;
use tensorjack::DType::F64;
use tensorjack::DType::I32;
use tensorjack::DType::I64;
use tensorjack::DType::U8;
use tensorjack::DType::U32;

// The first dtype of each list is the one that most sizes run in.
pub(crate) const ALL: &[DType] = &[F32, F16, BF16, F64, I32, U32, I64, U8, Bool];

pub(super) const NUMBERS: &[DType] = &[F32, F16, BF16, F64, I32, U32, I64, U8];

pub(crate) const FLOATS: &[DType] = &[F32, F16, BF16, F64];

pub(super) const INTEGERS: &[DType] = &[I32, U32, I64, U8];

pub(super) const BITS: &[DType] = &[I32, U32, I64, U8, Bool];

/// More rows than a GPU dispatches along one axis.
pub(super) const MANY: usize = 70_001;

/// Its square is more elements than 65,535 workgroups of 256 threads hold.
pub(super) const GIANT: usize = 4099;

pub(super) const NAN: &[f64] = &[f64::NAN];

pub(super) const EITHER_NAN: &[f64] = &[f64::NAN, crate::number::NEGATIVE_NAN];

pub(super) const INFINITIES: &[f64] = &[f64::INFINITY, f64::NEG_INFINITY];
