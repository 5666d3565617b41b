//! What the conformance suite cannot reach: the instruction sets that this machine would not pick,
//! the tighter bounds that `math` states, and results that are written over an operand.

use std::sync::Arc;

use tensorjack::op::{Activations, VisionOp, Window};
use tensorjack::quant::{QuantFormat, QuantizedTensor};
use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_conformance::Suite;

use crate::cpu::Cpu;
use crate::input::Input;
use crate::simd::Level;

fn device(level: Level) -> Device {
    Device::new(Arc::new(Cpu::new(level)))
}

/// The highest level for each set of instructions that kernels other than products use.
fn general_levels() -> Vec<Level> {
    let mut levels: Vec<_> = Level::all().collect();
    levels.dedup_by_key(|level| std::mem::discriminant(&level.general()));
    levels
}

#[test]
fn the_slower_instruction_sets_conform_too() {
    let general: Vec<_> = general_levels().iter().map(Level::to_string).collect();
    for level in Level::all().skip(1) {
        let filters: &[_] = if general.contains(&level.to_string()) {
            &[""]
        } else {
            &["linear", "matmul", "conv2d", "attention"]
        };
        for filter in filters {
            // Addresses, memory and threads are the same at every level.
            let shared = [
                "address-of-",
                "position-of-",
                "stride-of-",
                "models/",
                "history/",
                "contracts/",
            ];
            let suite = shared.into_iter().fold(Suite::new(), Suite::with_skip);
            let report = suite.with_filter(*filter).run(&device(level));
            let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
            assert!(failures.is_empty(), "{level}:\n{}", failures.join("\n"));
            assert_eq!(report.unsupported_count(), 0);
        }
    }
}

/// Blocks of one byte over and over have the largest codes, which with activations of one sign
/// overflow any sum that is kept too narrow. A few other bytes in each block keep its scales finite.
fn extreme_blocks(format: QuantFormat, count: usize) -> Vec<u8> {
    use QuantFormat::*;
    let mut bytes = Vec::new();
    for index in 0..count {
        let start = bytes.len();
        bytes.extend((0..format.block_bytes()).map(|place| match index % 5 {
            0 => 0xff,
            1 => 0x80,
            2 => 0x77,
            _ => ((start + place).pow(2) % 251) as u8,
        }));
        let exponents: &[_] = match format {
            MXFP4 => &[0],
            Q2_K => &[81, 83],
            Q3_K => &[109],
            Q6_K => &[209],
            _ => &[1, 3],
        };
        for place in exponents {
            bytes[start + place] = if format == MXFP4 { 0x78 } else { 0x20 } + (index % 7) as u8;
        }
    }
    bytes
}

#[test]
fn every_integer_kernel_agrees_with_the_portable_one() -> Result<()> {
    // Past one block of depth, and with rows and columns that fill no whole tile.
    let (depth, columns) = (2304, 53);
    for (&format, rows) in QuantFormat::ALL.iter().flat_map(|it| [(it, 2), (it, 11)]) {
        if format == QuantFormat::Nf4 {
            continue;
        }
        let product = |level| {
            let (device, blocks) = (device(level), columns * depth / format.block_len());
            let weight = QuantizedTensor::from_bytes(
                extreme_blocks(format, blocks),
                [columns, depth],
                format,
                &device,
            )?;
            let value = |index| [1.0, -1.0, (index % 97) as f32 / 48.0 - 1.0][index / depth % 3];
            let x = Tensor::from_vec(
                (0..rows * depth).map(value).collect(),
                [rows, depth],
                &device,
            )?;
            x.linear(&weight.with_activations(Activations::Int8), None)?
                .to_vec::<f32>()
        };
        let expected = product(Level::all().last().unwrap())?;
        let largest = expected
            .iter()
            .fold(0.0, |peak: f32, it| peak.max(it.abs()));
        assert!(largest.is_normal());
        for level in Level::all() {
            for (actual, expected) in product(level)?.into_iter().zip(&expected) {
                let close = (actual - expected).abs() <= 1e-5 * largest;
                assert!(
                    close,
                    "{format} on {level}, {rows} rows: {actual}, not {expected}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_convolution_writes_over_a_residual_that_it_owns() -> Result<()> {
    let window = Window {
        stride: [1; 2],
        padding: [1; 2],
        dilation: [1; 2],
    };
    let op = VisionOp::Conv2dRelu { window, groups: 1 }.into();
    // A last vector that is partly filled, one that is nearly empty, and sums too deep to be done in place.
    for (channels, side, in_place) in [(3, 11, true), (5, 9, true), (131, 9, false)] {
        for device in general_levels().into_iter().map(device) {
            let shapes: [&[usize]; 4] = [
                &[2, channels, side, side],
                &[7, channels, 3, 3],
                &[7],
                &[2, 7, side, side],
            ];
            let seeded = shapes.into_iter().zip(0..);
            let operands =
                seeded.map(|(shape, seed)| Tensor::randn(shape, seed, DType::F32, &device));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let expected = Tensor::apply(&op, &Vec::from_iter(&operands), &device)?;
            let address = |x: &Tensor| Input::new(x.operand()).map(|it| it.all::<u8>().as_ptr());
            let before = address(&operands[3])?;
            let actual = Tensor::apply_owned(&op, operands, &device)?;
            assert_eq!(actual[0].to_vec::<f32>()?, expected[0].to_vec::<f32>()?);
            assert_eq!(address(&actual[0])? == before, in_place);
        }
    }
    Ok(())
}

#[test]
fn scratch_that_no_memory_holds_is_an_error() -> Result<()> {
    let one = Tensor::from_vec(vec![1_f64], [1, 1], &crate::device()?)?;
    let row = one.expand([1, tensorjack::MAX_ELEMENTS])?;
    let error = row.matmul(&row.transpose(0, 1)?).unwrap_err();
    assert!(matches!(error, CoreError::OutOfMemory { .. }), "{error}");
    Ok(())
}

#[test]
fn a_cap_picks_its_level_and_an_unknown_one_is_refused() {
    let name = |cap: &str| Level::up_to(cap).map(|level| level.to_string());
    for level in Level::all().map(|level| level.to_string()) {
        assert_eq!(name(&level.to_lowercase()).unwrap(), level);
    }
    assert_eq!(name("").ok(), Level::all().next().map(|it| it.to_string()));
    let error = name("avx3").unwrap_err().to_string();
    assert!(
        error.contains("TENSORJACK_CPU_LEVEL is `avx3`; expected one of"),
        "{error}"
    );
}

#[test]
fn elementary_functions_keep_their_bounds_over_all_magnitudes() {
    type Function = (
        &'static str,
        fn(&Tensor) -> Result<Tensor>,
        fn(f64) -> f64,
        f64,
    );
    let functions: [Function; 6] = [
        ("exp", Tensor::exp, f64::exp, 2.0),
        ("log", Tensor::log, f64::ln, 2.0),
        ("tanh", Tensor::tanh, f64::tanh, 3.0),
        ("erf", Tensor::erf, libm::erf, 2.0),
        ("sin", Tensor::sin, libm::sin, 2.0),
        ("cos", Tensor::cos, libm::cos, 2.0),
    ];
    let inputs: Vec<f32> = (0..=u32::MAX).step_by(2053).map(f32::from_bits).collect();
    for device in general_levels().into_iter().map(device) {
        let x = Tensor::from_vec(inputs.clone(), [inputs.len()], &device).unwrap();
        for (name, function, exact, bound) in functions {
            for (&input, actual) in inputs
                .iter()
                .zip(function(&x).unwrap().to_vec::<f32>().unwrap())
            {
                let expected = exact(input.into());
                let nearest = expected as f32;
                let ulp = f64::from(nearest.abs().next_up() - nearest.abs());
                let close =
                    actual == nearest || (f64::from(actual) - expected).abs() <= bound * ulp;
                let on = device.info().description();
                assert!(
                    close || actual.is_nan() && expected.is_nan(),
                    "{name}({input:e}) is {actual:e}, not {expected:e}, on {on}"
                );
            }
        }
    }
}
