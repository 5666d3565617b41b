//! Our own `f32` functions over the whole range of floats, subnormals included, to the bounds that
//! the manual states. The suite samples far fewer values, to bounds that suit any backend.

use tensorjack::{Device, Result, Tensor};

use crate::own_device;

const COUNT: usize = 1 << 19;

/// Floats spread over every exponent, then over the range where most functions are interesting.
fn floats(multiplier: u32) -> Vec<f32> {
    let scattered = (0..COUNT as u32).map(|i| i.wrapping_mul(multiplier));
    let moderate = |bits: u32| f32::from_bits(bits & 0x87ff_ffff | 0x3800_0000) * 128.0;
    let mut values: Vec<_> = scattered
        .map(|bits| {
            if bits % 2 == 0 {
                f32::from_bits(bits ^ bits >> 31)
            } else {
                moderate(bits)
            }
        })
        .collect();
    values[..6].copy_from_slice(&[0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY]);
    values
}

fn ulps(actual: f32, exact: f64) -> f64 {
    let rounded = exact as f32;
    if !actual.is_finite() || !rounded.is_finite() {
        return if actual == rounded || (actual.is_nan() && exact.is_nan()) {
            0.0
        } else {
            f64::INFINITY
        };
    }
    let size = rounded.abs().min(f32::MAX.next_down());
    (f64::from(actual) - exact).abs() / f64::from(size.next_up() - size)
}

fn upload(values: &[f32], device: &Device) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()], device).unwrap()
}

fn assert_within(name: &str, bound: f64, result: Result<Tensor>, exact: impl Fn(usize) -> f64) {
    let actual = result.unwrap().to_vec::<f32>().unwrap();
    let errors = actual
        .iter()
        .enumerate()
        .map(|(i, &actual)| (ulps(actual, exact(i)), i));
    let (worst, at) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    println!("{name}: {worst:.2} ULP");
    assert!(
        worst <= bound,
        "{name} gave {:e} for {:e} at {at}: {worst} ULP",
        actual[at],
        exact(at)
    );
}

#[test]
fn functions_of_one_argument() {
    type Row = (
        &'static str,
        f64,
        fn(&Tensor) -> Result<Tensor>,
        fn(f64) -> f64,
    );
    let Some(device) = own_device() else { return };
    let rows: [Row; 9] = [
        ("sqrt", 0.5, Tensor::sqrt, f64::sqrt),
        ("exp", 2.0, Tensor::exp, f64::exp),
        ("expm1", 3.0, Tensor::expm1, f64::exp_m1),
        ("log", 2.0, Tensor::log, f64::ln),
        ("log1p", 2.0, Tensor::log1p, f64::ln_1p),
        ("sin", 2.0, Tensor::sin, f64::sin),
        ("cos", 2.0, Tensor::cos, f64::cos),
        ("tanh", 3.0, Tensor::tanh, f64::tanh),
        ("erf", 3.0, Tensor::erf, libm::erf),
    ];
    let values = floats(0x9e37_79b9);
    let x = upload(&values, &device);
    for (name, bound, function, exact) in rows {
        assert_within(name, bound, function(&x), |i| exact(values[i].into()));
    }
}

#[test]
fn functions_of_two_arguments() {
    let Some(device) = own_device() else { return };
    let (a, mut b) = (floats(0x9e37_79b9), floats(0x85eb_ca6b));
    b.rotate_left(2);
    let (x, y) = (upload(&a, &device), upload(&b, &device));
    assert_within("div", 0.5, x.div(&y), |i| f64::from(a[i]) / f64::from(b[i]));
    assert_within("fmod", 0.0, x.fmod(&y), |i| {
        f64::from(a[i]) % f64::from(b[i])
    });
    assert_within("pow", 4.0, x.pow(&y), |i| f64::from(a[i]).powf(b[i].into()));

    // The hardest powers: bases near one, with results near the ends of the range.
    let bases: Vec<f32> = (0..COUNT).map(|i| 0.6 + i as f32 / COUNT as f32).collect();
    let exponents: Vec<f32> = bases
        .iter()
        .map(|base| (87.0 / base.ln()).clamp(-1e9, 1e9))
        .collect();
    let powers = upload(&bases, &device).pow(&upload(&exponents, &device));
    assert_within("large pow", 4.0, powers, |i| {
        f64::from(bases[i]).powf(exponents[i].into())
    });
}
