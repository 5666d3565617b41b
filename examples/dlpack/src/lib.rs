//! Functions on DLPack tensors, for `with_pytorch.py`. After an error, each prints it and gives null.

use std::ffi::c_void;
use std::ptr::NonNull;

use tensorjack::{Result, Tensor};
use tensorjack_cpu_core as _;
use tensorjack_cuda as _;
use tensorjack_interop::{Managed, from_dlpack, to_dlpack};

type Pointer = NonNull<c_void>;

/// Also gives the address at which we hold the result's first element.
fn apply(x: Managed, address: &mut usize, op: fn(Tensor) -> Result<Tensor>) -> Option<Pointer> {
    let exported = from_dlpack(x).and_then(op).and_then(|y| {
        if y.numel() > 0 {
            *address = y.lend()?.start().addr() + y.layout().offset() * y.dtype().size();
        }
        to_dlpack(&y)
    });
    exported
        .map(Managed::into_raw)
        .inspect_err(|error| eprintln!("{error}"))
        .ok()
}

macro_rules! export {
    ($($name:ident: $op:expr;)*) => {$(
        /// # Safety
        ///
        /// `x` must be as [`Managed::from_raw`] asks.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(x: Pointer, address: &mut usize) -> Option<Pointer> {
            // SAFETY: the caller has promised it.
            apply(unsafe { Managed::from_raw(x) }, address, $op)
        }
    )*};
}

export! {
    view: Ok;
    gram: |x| x.matmul(&x.transpose(0, 1)?);
    set_first_row: |mut x| {
        let ones = Tensor::ones([1, x.size(1)?], x.dtype(), x.device())?;
        x.slice_assign(&ones, 0, 0).map(|()| x)
    };
}
