//! What the conformance suite cannot reach: the instruction sets that this machine would not pick,
//! and the tighter bounds that `math` states.

use std::sync::Arc;

use tensorjack::{Device, Result, Tensor};
use tensorjack_conformance::Suite;

use crate::backend::Cpu;
use crate::simd::levels;

fn devices() -> impl Iterator<Item = Device> {
    levels()
        .into_iter()
        .map(|level| Device::new(Arc::new(Cpu::new(level))))
}

#[test]
fn the_slower_instruction_sets_conform_too() {
    for device in devices().skip(1) {
        let report = Suite::new().run(&device);
        let failures: Vec<_> = report.failures().map(ToString::to_string).collect();
        assert!(
            failures.is_empty(),
            "{}:\n{}",
            device.info().description(),
            failures.join("\n")
        );
        assert_eq!(report.unsupported_count(), 0);
    }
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
        ("sin", Tensor::sin, f64::sin, 2.0),
        ("cos", Tensor::cos, f64::cos, 2.0),
    ];
    let inputs: Vec<f32> = (0..=u32::MAX).step_by(2053).map(f32::from_bits).collect();
    for device in devices() {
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
