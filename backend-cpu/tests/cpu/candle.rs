//! Conversion to and from candle.

use tensorjack::{DType, Tensor};
use tensorjack_cpu::candle_core::{self as candle, Device::Cpu};
use tensorjack_cpu::{device, from_candle, from_candle_shared, to_candle};

/// `[[1, 4], [2, 5]]`, through an offset and a transposition.
fn view() -> candle::Tensor {
    let matrix = candle::Tensor::arange(0_f32, 6.0, &Cpu)
        .unwrap()
        .reshape((2, 3))
        .unwrap();
    matrix.narrow(1, 1, 2).unwrap().t().unwrap()
}

#[test]
fn every_dtype_keeps_its_values_and_order_both_ways() {
    use candle::DType::*;
    for dtype in [U8, U32, I32, I64, F16, BF16, F32, F64] {
        let ours = from_candle(
            &view().to_dtype(dtype).unwrap().t().unwrap(),
            &device().unwrap(),
        )
        .unwrap();
        assert_eq!(ours.dtype().name(), dtype.as_str());
        let theirs = to_candle(&ours.transpose(0, 1).unwrap(), &Cpu).unwrap();
        assert_eq!(theirs.dtype(), dtype);
        assert_eq!(
            theirs.to_dtype(F32).unwrap().to_vec2::<f32>().unwrap(),
            [[1.0, 4.0], [2.0, 5.0]]
        );
    }
    let flags = from_candle_shared(&view()).unwrap().gt(2).unwrap();
    assert_eq!(
        to_candle(&flags, &Cpu).unwrap().to_vec2::<u8>().unwrap(),
        [[0, 1], [0, 1]]
    );
    let empty = to_candle(
        &Tensor::zeros([0, 3], DType::F32, &device().unwrap()).unwrap(),
        &Cpu,
    )
    .unwrap();
    assert_eq!(from_candle_shared(&empty).unwrap().shape(), [0, 3]);
}

#[test]
fn only_the_shared_conversion_sees_what_candle_writes_later() {
    let variable = candle::Var::new(&[1_f32, 2.0], &Cpu).unwrap();
    let (copied, shared) = (
        from_candle(&variable, &device().unwrap()).unwrap(),
        from_candle_shared(&variable).unwrap(),
    );
    variable
        .set(&candle::Tensor::new(&[7_f32, 8.0], &Cpu).unwrap())
        .unwrap();
    assert_eq!(copied.to_vec::<f32>().unwrap(), [1.0, 2.0]);
    assert_eq!(shared.to_vec::<f32>().unwrap(), [7.0, 8.0]);
}

#[test]
fn an_update_in_place_never_writes_to_candles_storage() {
    let theirs = candle::Tensor::new(&[1_f32, 2.0], &Cpu).unwrap();
    let mut ours = from_candle_shared(&theirs).unwrap();
    ours.add_assign(10.0).unwrap();
    assert_eq!(ours.to_vec::<f32>().unwrap(), [11.0, 12.0]);
    assert_eq!(theirs.to_vec1::<f32>().unwrap(), [1.0, 2.0]);
}

#[test]
fn a_dtype_that_we_lack_is_named() {
    let short = candle::Tensor::new(&[1_i16], &Cpu).unwrap();
    let error = from_candle(&short, &device().unwrap()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "from_candle: there is no dtype for candle's I16"
    );
}
