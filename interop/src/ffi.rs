//! The structures of DLPack 1, as `dlpack.h` lays them out.

use std::ffi::c_void;

use tensorjack::DType;

pub(crate) const VERSION: [u32; 2] = [1, 0];
pub(crate) const READ_ONLY: u64 = 1;

pub(crate) const CPU: i32 = 1;
pub(crate) const CUDA: i32 = 2;
/// The host's memory, pinned by CUDA.
pub(crate) const CUDA_HOST: i32 = 3;

/// The code of each dtype's kind of number.
pub(crate) const CODES: [(DType, u8); 9] = [
    (DType::I32, 0),
    (DType::I64, 0),
    (DType::U8, 1),
    (DType::U32, 1),
    (DType::F16, 2),
    (DType::F32, 2),
    (DType::F64, 2),
    (DType::BF16, 4),
    (DType::Bool, 6),
];

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct DataType {
    pub(crate) code: u8,
    pub(crate) bits: u8,
    pub(crate) lanes: u16,
}

impl DataType {
    pub(crate) fn of((dtype, code): (DType, u8)) -> Self {
        Self {
            code,
            bits: 8 * dtype.size() as u8,
            lanes: 1,
        }
    }
}

#[repr(C)]
pub(crate) struct Tensor {
    pub(crate) data: *mut c_void,
    /// Its type and its index.
    pub(crate) device: [i32; 2],
    pub(crate) ndim: i32,
    pub(crate) dtype: DataType,
    pub(crate) shape: *mut i64,
    /// In elements. Null means row-major order.
    pub(crate) strides: *mut i64,
    pub(crate) byte_offset: u64,
}

#[repr(C)]
pub(crate) struct ManagedTensorVersioned {
    pub(crate) version: [u32; 2],
    pub(crate) manager_ctx: *mut c_void,
    pub(crate) deleter: Option<unsafe extern "C" fn(*mut ManagedTensorVersioned)>,
    pub(crate) flags: u64,
    pub(crate) tensor: Tensor,
}
