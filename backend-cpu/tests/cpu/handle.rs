//! The tensor handle: operators, updates in place, devices and host data.

use tensorjack::{CoreError, DType, Device, HostBytes, Result, Tensor};

/// A device equal to no other, on the CPU backend.
fn second_device() -> Device {
    Device::new(tensorjack_cpu::device().unwrap().backend().clone())
}

fn vector(values: &[f32]) -> Result<Tensor> {
    Tensor::from_vec(values.to_vec(), [values.len()], &tensorjack_cpu::device()?)
}

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().to_string()
}

#[test]
fn operators_keep_the_order_of_their_operands() -> Result<()> {
    let (a, b) = (vector(&[8.0, 2.0])?, vector(&[2.0, 4.0])?);
    assert_eq!((&a - &b)?.to_vec::<f32>()?, [6.0, -2.0]);
    assert_eq!((&a / 4.0)?.to_vec::<f32>()?, [2.0, 0.5]);
    assert_eq!((4.0 / &a)?.to_vec::<f32>()?, [0.5, 2.0]);
    assert_eq!((-&(&a * 2)?)?.to_vec::<f32>()?, [-16.0, -4.0]);
    assert_eq!(
        message(&a.cast(DType::I32)? * 0.5),
        "mul: i32 cannot hold 0.5"
    );
    Ok(())
}

#[test]
fn a_failed_update_leaves_the_tensor_as_it_was() -> Result<()> {
    let mut x = vector(&[1.0, 2.0])?.mul(1)?;
    assert!(
        message(x.slice_assign(&vector(&[7.0, 8.0])?, 0, 1))
            .starts_with("slice_assign: 2 positions from 1")
    );
    assert_eq!(
        message(x.add_assign(&x.expand([3, 2])?)),
        "add: shape [3, 2] does not broadcast to [2]"
    );
    assert_eq!(x.to_vec::<f32>()?, [1.0, 2.0]);
    Ok(())
}

#[test]
fn operands_on_two_devices_are_refused_until_one_is_moved() -> Result<()> {
    let (x, other) = (vector(&[1.0, 2.0, 3.0])?.slice(0, .., 2)?, second_device());
    let moved = x.to_device(&other)?;
    assert!(message(x.add(&moved)).starts_with("add: the operands are on two devices"));
    assert_eq!(moved.device(), &other);
    assert_eq!(moved.add(&moved)?.to_vec::<f32>()?, [2.0, 6.0]);
    Ok(())
}

#[test]
fn host_data_is_checked_and_may_be_unaligned() -> Result<()> {
    let device = tensorjack_cpu::device()?;
    let unaligned = HostBytes::from(vec![u32::MAX, 0x0000_3f80, 0])
        .slice(2..6)
        .unwrap();
    assert_eq!(
        Tensor::from_bytes(unaligned.clone(), [], DType::U32, &device)?.item::<u32>()?,
        0x3f80_ffff
    );
    assert_eq!(
        message(Tensor::from_bytes(
            unaligned.clone(),
            [4],
            DType::Bool,
            &device
        )),
        "from_bytes: a bool must be 0 or 1"
    );
    assert_eq!(
        message(Tensor::from_bytes(unaligned, [2], DType::F32, &device)),
        "from_bytes: shape [2] of f32 takes 8 bytes, got 4"
    );
    assert_eq!(
        message(vector(&[1.0])?.to_vec::<i32>()),
        "to_vec: asked for i32 from a tensor of f32; cast it first"
    );
    Ok(())
}

#[test]
fn an_allocation_that_cannot_succeed_is_an_error() -> Result<()> {
    let huge = Tensor::zeros([1 << 24, 1 << 23], DType::F32, &tensorjack_cpu::device()?);
    assert!(
        matches!(huge, Err(CoreError::OutOfMemory { .. })),
        "{huge:?}"
    );
    assert!(message(vector(&[1.0])?.reshape([1; 17])).ends_with("rank 17 is over the limit of 16"));
    Ok(())
}

#[test]
fn display_shows_values_and_only_the_ends_of_a_large_tensor() -> Result<()> {
    let device = tensorjack_cpu::device()?;
    let x = vector(&[1.0, 2.5, f32::NAN, -4.0])?.reshape([2, 2])?;
    assert_eq!(
        x.transpose(0, 1)?.to_string(),
        "[[1.0, NaN],\n [2.5, -4.0]]"
    );
    assert_eq!(
        format!("{:6.2}", x.cast(DType::BF16)?.select(0, 0)?),
        "[  1.00,   2.50]"
    );
    assert_eq!(x.select(0, 0)?.select(0, 1)?.gt(2)?.to_string(), "true");
    assert_eq!(x.narrow(0, 0, 0)?.to_string(), "[]");

    let large = Tensor::arange(0, 2000, 1, DType::I64, &device)?.reshape([2, 1000])?;
    assert_eq!(
        large.to_string(),
        "[[0, 1, 2, ..., 997, 998, 999],\n [1000, 1001, 1002, ..., 1997, 1998, 1999]]"
    );
    Ok(())
}

#[test]
fn select_and_split_take_the_right_parts() -> Result<()> {
    let x = vector(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0])?.reshape([2, 3])?;
    let column = x.select(-1, -2)?;
    assert_eq!(
        (column.shape(), column.to_vec::<f32>()?),
        (&[2][..], vec![1.0, 4.0])
    );
    assert!(message(x.select(1, 3)).starts_with("select: "));

    let parts = x
        .split([1, 0, 2], 1)?
        .iter()
        .map(Tensor::to_vec)
        .collect::<Result<Vec<Vec<f32>>>>()?;
    assert_eq!(parts, [vec![0.0, 3.0], vec![], vec![1.0, 2.0, 4.0, 5.0]]);
    assert_eq!(
        message(x.split([1, 1], -1)),
        "split: sizes [1, 1] do not add up to dim 1 of size 3"
    );
    Ok(())
}

#[test]
fn a_large_selected_slice_and_its_source_are_updated_apart() -> Result<()> {
    let (device, len) = (tensorjack_cpu::device()?, 1 << 15);
    let mut table = Tensor::arange(0, 4 * len, 1, DType::I32, &device)?.reshape([4, len])?;
    let index = Tensor::from_vec(vec![1_u32], [1], &device)?;
    let pick = |table: &Tensor| table.narrow(0, 1, 3)?.index_select(0, &index);
    let (kept, mut changed) = (pick(&table)?, pick(&table)?);
    changed.add_assign(1)?;
    assert_eq!(table.select(0, 2)?.to_vec::<i32>()?, kept.to_vec::<i32>()?);
    table.mul_assign(0)?;
    let expected = |start: usize| Vec::from_iter((start..start + len).map(|it| it as i32));
    assert_eq!(
        (kept.to_vec()?, changed.to_vec()?),
        (expected(2 * len), expected(2 * len + 1))
    );
    Ok(())
}
