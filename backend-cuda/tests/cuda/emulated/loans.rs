//! Device memory that another library lends or borrows.

use tensorjack::backend::{AddressSpace, Loan};
use tensorjack::{CoreError, DType, Result, Tensor};

use super::{emulated, open};

fn check() -> Result<()> {
    let device = open()?;
    let whole = Tensor::from_vec((0..300).map(|i| i as f32).collect(), [300], &device)?
        .mul(2)?
        .lend()?;
    // In neither the first block of the allocation, nor at the start of a vector.
    let start = whole.start().wrapping_add(4 * 67);
    // SAFETY: the bytes are within `whole`, which the loan keeps.
    let part = unsafe { Loan::new(whole.space(), start, 4 * 5, whole) };
    let mut x = Tensor::from_loan(part, (&[5], &[1]), DType::F32, &device)?;
    assert_eq!(
        x.add(1)?.to_vec::<f32>()?,
        [135.0, 137.0, 139.0, 141.0, 143.0]
    );
    assert_eq!(
        x.lend()?.start().wrapping_add(4 * x.layout().offset()),
        start
    );

    let whole = Tensor::ones([64], DType::F32, &device)?.lend()?;
    let start = whole.start();
    x = Tensor::from_loan(whole, (&[64], &[1]), DType::F32, &device)?;
    x.slice_assign(&Tensor::zeros([2], DType::F32, &device)?, 0, 0)?;
    assert_ne!(
        x.lend()?.start(),
        start,
        "an update wrote to borrowed memory"
    );

    let bad = x.index_select(0, &Tensor::from_vec(vec![64_u32], [1], &device)?)?;
    assert!(matches!(bad.lend(), Err(CoreError::IndexOutOfRange { .. })));
    static ON_HOST: [f32; 1] = [0.0];
    // SAFETY: it is constant.
    let on_host = unsafe { Loan::new(AddressSpace::Host, ON_HOST.as_ptr().cast(), 4, ()) };
    let error = Tensor::from_loan(on_host, (&[1], &[1]), DType::F32, &device).unwrap_err();
    assert!(error.to_string().contains("cannot read"), "{error}");
    Ok(())
}

#[test]
fn borrowed_memory_is_read_in_place_and_never_written() {
    emulated(&[], || check().unwrap());
}
