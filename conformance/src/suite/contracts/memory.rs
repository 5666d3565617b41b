//! Updates in place, stray writes and reused memory.

use tensorjack::{Device, Result, Tensor};

use super::checks::{Breach, KERNELS, expect, resident, vector};

pub(super) fn updates_leave_other_handles(device: &Device) -> Result<(), Breach> {
    let mut x = vector(67, |i| i, device)?;
    let (clone, view, unread) = (x.clone(), x.narrow(0, 3, 5)?, x.add(&x)?);
    x.add_assign(1)?;
    expect("a clone, after add_assign", &clone, |i| i)?;
    expect("a view, after add_assign", &view, |i| i + 3)?;
    drop((clone, view));
    // Only results that a lazy backend has yet to compute hold the buffer now.
    let later = x.mul(3)?;
    x.slice_assign(&vector(2, |_| 0, device)?, 0, 0)?;
    x.mul_assign(&vector(67, |_| 2, device)?)?;
    expect(
        "an updated tensor",
        &x,
        |i| if i < 2 { 0 } else { 2 * (i + 1) },
    )?;
    expect("a result from before an update", &unread, |i| 2 * i)?;
    expect("a result from between updates", &later, |i| 3 * (i + 1))
}

pub(super) fn updates_read_overlapping_views(device: &Device) -> Result<(), Breach> {
    const SIDE: usize = 67;
    let mut x = vector(SIDE * SIDE, |i| i, device)?.reshape([SIDE, SIDE])?;
    x.add_assign(&x.transpose(0, 1)?)?;
    expect("x += transpose(x)", &x, |i| i + i % SIDE * SIDE + i / SIDE)?;
    let mut x = vector(5000, |i| i, device)?;
    x.slice_assign(&x.narrow(0, 0, 4999)?, 0, 1)?;
    expect("x[1:] = x[:-1]", &x, |i| i.saturating_sub(1))
}

const ODD_LENGTHS: [usize; 4] = [1, 7, 67, 1031];

/// Outputs land in the holes between guards, if the backend pools its memory.
pub(super) fn writes_stay_in_outputs(device: &Device) -> Result<(), Breach> {
    for length in ODD_LENGTHS {
        let guards: Vec<_> = resident(24, length, 7.0, device)?
            .into_iter()
            .step_by(2)
            .collect();
        let ones = vector(length, |_| 1, device)?;
        let mut held = Vec::new();
        for (op, work) in KERNELS {
            held.truncate(held.len() % 6);
            held.push(work(&ones)?);
            expect(op, &held[held.len() - 1], |_| 1)?;
            expect(
                &format!("an unrelated tensor, after {op}"),
                &Tensor::cat(&guards, 0)?,
                |_| 7,
            )?;
        }
    }
    Ok(())
}

/// Outputs land in memory that held NaN, if the backend pools it.
pub(super) fn reused_memory_is_invisible(device: &Device) -> Result<(), Breach> {
    for length in ODD_LENGTHS {
        let ones = vector(length, |_| 1, device)?;
        for (op, work) in KERNELS {
            drop(resident(4, length, f32::NAN, device)?);
            expect(&format!("{op}, in reused memory"), &work(&ones)?, |_| 1)?;
        }
    }
    Ok(())
}
