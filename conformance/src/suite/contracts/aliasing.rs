//! Memory that two values share though they must not, and bytes that lie oddly on the host.

use tensorjack::{DType, Device, HostBytes, Result, Tensor};

use super::checks::{Breach, every_op, expect, expect_right};
use crate::case::invariants::copy;
use crate::case::run::attempt;

/// Writes ones over all but the first element, in place if the handle is the only one.
fn overwrite(x: Tensor) -> Result<()> {
    let (length, mut flat) = (x.numel(), x.reshape([x.numel()])?);
    drop(x);
    let ones = Tensor::ones([length - 1], flat.dtype(), flat.device())?;
    flat.slice_assign(&ones, 0, 1)?;
    flat.to_bytes().map(drop)
}

/// A backend may hand out an operand, a constant or a cached result in place of a new buffer. An
/// update of one must then not show in the other.
pub(super) fn results_own_their_memory(device: &Device) -> Result<(), Breach> {
    for case in every_op("aliased") {
        let inputs = || {
            case.upload(device)?
                .iter()
                .map(copy)
                .collect::<Result<Vec<_>>>()
        };
        let after_its_operands = attempt(|| {
            let inputs = inputs()?;
            let outputs = case.launch(&inputs, device)?;
            inputs.into_iter().try_for_each(overwrite).map(|()| outputs)
        });
        expect_right(&case, after_its_operands, device)
            .map_err(|breach| breach.within("after an update of its operands"))?;
        let after_an_earlier_result = attempt(|| {
            let inputs = inputs()?;
            case.launch(&inputs, device)?
                .into_iter()
                .try_for_each(overwrite)?;
            case.launch(&inputs, device)
        });
        expect_right(&case, after_an_earlier_result, device)
            .map_err(|breach| breach.within("after an update of an earlier result"))?;
    }
    // A pool may remember that a block holds zeros.
    for length in [2, 67, 70_001, 1_100_003] {
        for value in [0, 0, 3, 3] {
            let constant = || Tensor::full([length], value, DType::F32, device);
            expect(
                "a constant, after an update of its like",
                &constant()?,
                |_| value,
            )?;
            overwrite(constant()?)?;
        }
    }
    Ok(())
}

/// The bytes from an offset on.
struct Shifted(Vec<u8>, usize);

impl AsRef<[u8]> for Shifted {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1..]
    }
}

/// A tensor in a mapped file may start at any byte.
pub(super) fn uploads_may_be_unaligned(device: &Device) -> Result<(), Breach> {
    for length in [1, 67, 4096, 300_007] {
        for shift in [1, 2, 4, 8] {
            let mut bytes = vec![0xff; shift];
            bytes.extend((0..length).flat_map(|i| ((i % 1009) as f32).to_le_bytes()));
            let x = Tensor::from_bytes(
                HostBytes::new(Shifted(bytes, shift)),
                [length],
                DType::F32,
                device,
            )?;
            let what = format!("{length} values from an address {shift} past an aligned one");
            expect(&what, &x, |i| i % 1009)?;
            expect(&what, &x.add(&x)?, |i| 2 * (i % 1009))?;
        }
    }
    Ok(())
}
