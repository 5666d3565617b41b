//! `examples/dlpack` checks the layout of the structures against PyTorch.

use std::ffi::c_void;
use std::ptr::{NonNull, null};
use std::sync::Arc;

use tensorjack::{DType, Device, Result, Tensor};
use tensorjack_interop::ndarray::{Array, s};
use tensorjack_interop::{Managed, from_dlpack, from_ndarray, to_dlpack, to_ndarray};

fn cpu() -> Device {
    tensorjack_cpu_core::device().unwrap()
}

/// Another library's tensor of the numbers 0 to 11.
#[repr(C)]
struct Theirs {
    version: [u32; 2],
    context: *const c_void,
    deleter: extern "C" fn(Box<Theirs>),
    flags: u64,
    data: *const f32,
    device: [i32; 2],
    ndim: i32,
    dtype: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    values: Arc<[f32; 12]>,
}

fn import(change: impl FnOnce(&mut Theirs)) -> (Result<Tensor>, Arc<[f32; 12]>) {
    extern "C" fn delete(_: Box<Theirs>) {}
    let values = Arc::new(std::array::from_fn(|i| i as f32));
    let mut theirs = Box::new(Theirs {
        version: [1, 1],
        context: null(),
        deleter: delete,
        flags: 0,
        data: values.as_ptr(),
        device: [1, 0],
        ndim: 2,
        dtype: [2, 32, 1, 0],
        shape: const { &[2, 3] }.as_ptr(),
        strides: null(),
        byte_offset: 0,
        values: values.clone(),
    });
    change(&mut theirs);
    // SAFETY: the structure is laid out as DLPack's, and what it points to is constant.
    let managed = unsafe { Managed::from_raw(NonNull::from(Box::leak(theirs)).cast()) };
    (from_dlpack(managed), values)
}

#[test]
fn an_import_reads_in_place_is_never_written_and_is_deleted_with_its_last_view() -> Result<()> {
    let (x, values) = import(|it| (it.strides, it.byte_offset) = (const { &[1, 4] }.as_ptr(), 8));
    let x = x?;
    assert_eq!(x.to_vec::<f32>()?, [2.0, 6.0, 10.0, 3.0, 7.0, 11.0]);
    assert_eq!(x.lend()?.start(), values[2..].as_ptr().cast());
    let view = x.narrow(0, 1, 1)?;
    drop(x);
    assert_eq!(Arc::strong_count(&values), 2);
    drop(view);
    assert_eq!(Arc::strong_count(&values), 1);

    let (x, values) = import(|_| {});
    let mut x = x?;
    x.add_assign(1)?;
    assert_eq!((x.to_vec::<f32>()?[5], values[5]), (6.0, 5.0));
    Ok(())
}

#[test]
fn a_tensor_that_we_cannot_hold_is_refused_and_deleted() {
    type Change = fn(&mut Theirs);
    let changes: [(&str, Change); 9] = [
        ("expected DLPack 1, got 2.0", |it| it.version = [2, 0]),
        ("no dtype", |it| it.dtype = [5, 64, 1, 0]),
        ("of type 8", |it| it.device = [8, 0]),
        ("unknown backend `cuda`", |it| it.device = [2, 0]),
        ("at most 16 dims", |it| it.ndim = -1),
        ("strides must not be negative", |it| {
            it.strides = const { &[3, -1] }.as_ptr()
        }),
        ("too many elements", |it| {
            it.shape = const { &[i64::MAX; 2] }.as_ptr()
        }),
        ("no memory holds", |it| it.data = null()),
        ("aligned", |it| it.byte_offset = 2),
    ];
    for (cause, change) in changes {
        let (result, values) = import(change);
        let error = result.unwrap_err().to_string();
        assert!(
            error.contains(cause) && Arc::strong_count(&values) == 1,
            "{error}"
        );
    }
}

#[test]
fn an_export_outlives_its_tensor_and_does_not_see_updates() -> Result<()> {
    let mut x = Tensor::from_vec(vec![1_i32, 2, 3, 4], [2, 2], &cpu())?.mul(2)?;
    let exported = to_dlpack(&x.narrow(1, 1, 1)?)?;
    x.add_assign(1)?;
    drop(x);
    assert_eq!(from_dlpack(exported)?.to_vec::<i32>()?, [4, 8]);
    for shape in [&[][..], &[0, 3]] {
        let y = from_dlpack(to_dlpack(&Tensor::ones(shape, DType::BF16, &cpu())?)?)?;
        assert_eq!((y.shape(), y.dtype()), (shape, DType::BF16));
    }
    Ok(())
}

#[test]
fn arrays_of_any_layout_keep_their_values() -> Result<()> {
    let whole = Array::from_shape_fn((4, 3), |(row, column)| (10 * row + column) as i64);
    let part = |rows, columns| whole.clone().slice_move(s![rows, columns]);
    let reversed = whole.clone().slice_move(s![..;-1, ..]);
    for array in [
        part(0..4, 0..3),
        part(1..3, 0..3),
        part(1..4, 1..3),
        part(2..2, 0..3),
        reversed,
        whole.clone().reversed_axes(),
    ] {
        let tensor = from_ndarray(array.clone(), &cpu())?;
        assert_eq!(
            tensor.to_vec::<i64>()?,
            Vec::from_iter(array.iter().copied())
        );
        assert_eq!(to_ndarray::<i64>(&tensor)?, array.into_dyn());
    }
    Ok(())
}
