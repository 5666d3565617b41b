//! Tensors that change hands with no copy.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::{NonNull, null_mut};

use tensorjack::backend::{AddressSpace, Loan};
use tensorjack::{CoreError, DType, Device, DeviceConfig, Layout, MAX_RANK, Result, Tensor};

use crate::ffi::{self, DataType, ManagedTensorVersioned};

/// Owns a `DLManagedTensorVersioned`, and calls its deleter when dropped.
#[derive(Debug)]
pub struct Managed(NonNull<ManagedTensorVersioned>);

// SAFETY: the structure is only read, and DLPack lets any thread call the deleter.
unsafe impl Send for Managed {}
// SAFETY: as above.
unsafe impl Sync for Managed {}

impl Managed {
    /// Takes over another library's tensor.
    ///
    /// # Safety
    ///
    /// `pointer` must be a valid `DLManagedTensorVersioned` that nothing else will delete. Nothing
    /// may write to its memory until it is deleted.
    pub unsafe fn from_raw(pointer: NonNull<c_void>) -> Self {
        Self(pointer.cast())
    }

    /// Hands the tensor to a library that will call its deleter.
    pub fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).0.cast()
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        // SAFETY: this owns the structure, whose deleter is at one place in every version.
        unsafe {
            if let Some(delete) = (*self.0.as_ptr()).deleter {
                delete(self.0.as_ptr());
            }
        }
    }
}

#[repr(C)]
struct Exported {
    managed: ManagedTensorVersioned,
    /// The shape and then the strides, which `managed` points into.
    sizes: Vec<i64>,
    _memory: Loan,
}

unsafe extern "C" fn delete_exported(managed: *mut ManagedTensorVersioned) {
    // SAFETY: it is the first field of the box that `to_dlpack` leaked, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
}

/// Shares a tensor on the CPU or on CUDA, with its strides. It is marked read-only. Waits for the device.
pub fn to_dlpack(tensor: &Tensor) -> Result<Managed> {
    let (op, dtype, layout) = ("to_dlpack", tensor.dtype(), tensor.layout());
    let code = ffi::CODES.into_iter().find(|it| it.0 == dtype);
    let code = code.ok_or_else(|| CoreError::unsupported(op, dtype, "DLPack"))?;
    let (loan, first) = match tensor.numel() {
        // Only a tensor with memory can tell where its device keeps that.
        0 => (Tensor::zeros([1], dtype, tensor.device())?.lend()?, None),
        _ => (tensor.lend()?, Some(layout.offset() * dtype.size())),
    };
    let device = match loan.space() {
        AddressSpace::Host => [ffi::CPU, 0],
        AddressSpace::Cuda(index) => [ffi::CUDA, index as i32],
        other => return Err(CoreError::not_implemented(format!("DLPack in {other:?}"))),
    };
    let sizes = layout.shape().iter().chain(layout.strides());
    let mut sizes: Vec<_> = sizes.map(|&size| size as i64).collect();
    let shape = sizes.as_mut_ptr();
    let managed = ManagedTensorVersioned {
        version: ffi::VERSION,
        manager_ctx: null_mut(),
        deleter: Some(delete_exported),
        flags: ffi::READ_ONLY,
        tensor: ffi::Tensor {
            // Many readers ignore `byte_offset`.
            data: first.map_or(null_mut(), |first| loan.start().wrapping_add(first) as _),
            device,
            ndim: tensor.rank() as i32,
            dtype: DataType::of(code),
            shape,
            strides: shape.wrapping_add(tensor.rank()),
            byte_offset: 0,
        },
    };
    let exported = Box::new(Exported {
        managed,
        sizes,
        _memory: loan,
    });
    Ok(Managed(NonNull::from(Box::leak(exported)).cast()))
}

fn refuse(message: String) -> CoreError {
    CoreError::invalid_argument("from_dlpack", message)
}

/// Views another library's tensor on the device that holds it, whose backend must be linked.
///
/// No op writes to its memory. It is deleted once no tensor needs it, or at once on an error.
pub fn from_dlpack(managed: Managed) -> Result<Tensor> {
    // SAFETY: a `Managed` is valid, and every version starts with its number.
    let [major, minor] = unsafe { (*managed.0.as_ptr()).version };
    if major != ffi::VERSION[0] {
        return Err(refuse(format!("expected DLPack 1, got {major}.{minor}")));
    }
    // SAFETY: it is of the version that these structures describe.
    let source = unsafe { &managed.0.as_ref().tensor };
    let (dtype, (space, device)) = (dtype_of(source.dtype)?, place_of(source.device)?);
    let rank = usize::try_from(source.ndim)
        .ok()
        .filter(|&rank| rank <= MAX_RANK);
    let rank = rank.ok_or_else(|| {
        refuse(format!(
            "expected at most {MAX_RANK} dims, got {}",
            source.ndim
        ))
    })?;
    // SAFETY: a valid tensor has this many sizes, and as many strides unless it has none.
    let read =
        |list: *mut i64| Vec::from_iter((0..rank).map(|dim| unsafe { list.add(dim).read() }));
    let unsigned = |what: &str, list: Vec<i64>| {
        let sizes: Result<Vec<_>, _> = list.iter().map(|&size| usize::try_from(size)).collect();
        sizes.map_err(|_| {
            refuse(format!(
                "{what} must not be negative, got {list:?}; copy the tensor first"
            ))
        })
    };
    let shape = unsigned("sizes", read(source.shape))?;
    if shape.contains(&0) {
        return Tensor::zeros(shape, dtype, &device);
    }
    let count = shape
        .iter()
        .try_fold(1, |count: usize, &size| count.checked_mul(size));
    count.ok_or_else(|| refuse(format!("shape {shape:?} has too many elements")))?;
    let strides = match source.strides.is_null() {
        true => Layout::dense(&shape).strides().to_vec(),
        // A dim of one element may have any stride.
        false => {
            let dims = read(source.strides).into_iter().zip(&shape);
            unsigned(
                "strides",
                dims.map(|(stride, &size)| stride * i64::from(size > 1))
                    .collect(),
            )?
        }
    };
    let reach = |end: usize, (size, stride): (&usize, &usize)| {
        end.checked_add((size - 1).checked_mul(*stride)?)
    };
    let elements = shape.iter().zip(&strides).try_fold(1, reach);
    let bytes = elements.and_then(|count| count.checked_mul(dtype.size()));
    let bytes = bytes.filter(|_| !source.data.is_null());
    let bytes = bytes.ok_or_else(|| {
        refuse(format!(
            "no memory holds shape {shape:?} with strides {strides:?}"
        ))
    })?;
    let start = source
        .data
        .cast::<u8>()
        .wrapping_add(source.byte_offset as usize);
    // SAFETY: the bytes lie between the tensor's first element and its last, and whoever made the
    // `Managed` has promised that they stay as they are.
    let loan = unsafe { Loan::new(space, start, bytes, managed) };
    Tensor::from_loan(loan, (&shape, &strides), dtype, &device)
}

fn dtype_of(theirs: DataType) -> Result<DType> {
    let known = ffi::CODES
        .into_iter()
        .find(|&ours| DataType::of(ours) == theirs);
    let missing = || {
        refuse(format!(
            "there is no dtype for {theirs:?}; cast the tensor first"
        ))
    };
    Ok(known.ok_or_else(missing)?.0)
}

fn place_of([kind, index]: [i32; 2]) -> Result<(AddressSpace, Device)> {
    let (space, backend) = match (kind, usize::try_from(index)) {
        (ffi::CPU | ffi::CUDA_HOST, _) => (AddressSpace::Host, "cpu".into()),
        (ffi::CUDA, Ok(index)) => (AddressSpace::Cuda(index), format!("cuda:{index}")),
        _ => {
            return Err(refuse(format!(
                "expected the CPU or CUDA, got device {index} of type {kind}"
            )));
        }
    };
    Ok((
        space,
        tensorjack::get_device(&DeviceConfig::new().with_backend(&backend))?,
    ))
}
