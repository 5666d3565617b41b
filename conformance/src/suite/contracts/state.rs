//! What one call leaves behind, where a call of another kind then finds it.

use tensorjack::op::Precision;
use tensorjack::{DType, Device, Result, Tensor};

use super::checks::{Breach, every_op, expect, expect_right};
use crate::case::run::attempt;
use crate::suite::{Layout, catalog};

/// A library's handle keeps its math mode, so a product may set one that the next op inherits.
pub(super) fn precision_ends_with_its_call(device: &Device) -> Result<(), Breach> {
    let weighted = catalog::models::weighted().into_iter();
    let weighted =
        weighted.map(|it| it.forms[0].case(it.op, it.op, DType::F32, Layout::Contiguous));
    let cases: Vec<_> = every_op("after").into_iter().chain(weighted).collect();
    let modes = [
        (DType::F32, Precision::Tf32),
        (DType::F16, Precision::Full),
        (DType::BF16, Precision::Full),
    ];
    for (dtype, precision) in modes.into_iter().filter(|it| device.supports_dtype(it.0)) {
        let x = Tensor::eye(64, dtype, device)?;
        let context = format!("after a product in {dtype} with {precision:?} precision");
        for case in &cases {
            let outputs = attempt(|| {
                let inputs = case.upload(device)?;
                x.matmul_with(&x, precision)?.to_bytes()?;
                case.launch(&inputs, device)
            });
            expect_right(case, outputs, device).map_err(|breach| breach.within(&context))?;
        }
    }
    Ok(())
}

/// A backend may remember that memory holds a constant, or keep a repacked copy of a weight. Each
/// way of updating in place must end that by itself.
pub(super) fn each_update_is_seen(device: &Device) -> Result<(), Breach> {
    type Update = fn(&mut Tensor, &Tensor) -> Result<()>;
    // Each adds 1 to the last row, given a tensor of what that row should become.
    let updates: [(_, Update); 5] = [
        ("add_assign of a number", |x, _| x.add_assign(1)),
        ("add_assign of a row", |x, row| {
            x.add_assign(&row.full_like(1)?)
        }),
        ("sub_assign of a tensor", |x, _| {
            x.sub_assign(&x.full_like(-1)?.contiguous()?)
        }),
        ("slice_assign of a row", |x, row| x.slice_assign(row, 0, -1)),
        ("slice_assign of it all", |x, row| {
            x.slice_assign(&row.expand(x.shape())?, 0, 0)
        }),
    ];
    for (update, apply) in updates {
        for (side, value) in [(8, 0), (8, 3), (272, 0), (272, 3)] {
            let full = |rows, value| Tensor::full([rows, side], value, DType::F32, device);
            let (ones, row) = (full(1, 1)?, full(1, value + 1)?);
            let last_row_sums = |x: &Tensor| {
                let sums = [ones.linear(x, None)?, ones.matmul(&x.transpose(0, 1)?)?];
                Tensor::cat(&sums, 0)?.narrow(1, side - 1, 1)
            };
            let mut x = full(side, value)?;
            expect("products of a constant", &last_row_sums(&x)?, |_| {
                side * value
            })?;
            apply(&mut x, &row)?;
            let what = format!("products after {update} in their weight");
            expect(&what, &last_row_sums(&x)?, |_| side * (value + 1))?;
            drop(x);
            // Several, since the products' own buffers were freed too.
            let again: Result<Vec<_>> = (0..4).map(|_| full(side, value)).collect();
            for x in again? {
                expect(
                    &format!("a constant, after {update} in its like"),
                    &x,
                    |_| value,
                )?;
            }
        }
    }
    Ok(())
}
