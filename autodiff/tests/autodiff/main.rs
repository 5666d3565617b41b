//! Gradients on the CPU backend. They are written in public ops, so one backend shows them all.

mod checkpoint;
mod custom;
mod graph;
mod rules;
mod second;

use tensorjack::{DType, Device, Result, Tensor};
use tensorjack_autodiff::variable;

fn cpu() -> Device {
    tensorjack_cpu::device().unwrap()
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_vec(values.to_vec(), [values.len()], &cpu()).unwrap()
}

fn tracked(values: &[f32]) -> Tensor {
    variable(&floats(values)).unwrap()
}

fn normal(shape: &[usize], seed: u64, dtype: DType) -> Tensor {
    Tensor::randn(shape, seed, dtype, &cpu()).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(DType::F32).unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) {
    assert_eq!(actual.shape(), expected.shape());
    for (a, e) in values(actual).into_iter().zip(values(expected)) {
        assert!(
            (a - e).abs() <= tolerance * (1.0 + e.abs()),
            "{a} is not {e}"
        );
    }
}
