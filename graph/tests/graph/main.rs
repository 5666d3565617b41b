//! The tests of recording, saving and replaying.

mod files;
mod patterns;
mod replay;

use tensorjack::op::Op;
use tensorjack::{DType, Device, Result, Tensor};
use tensorjack_graph::Graph;

fn cpu() -> Device {
    tensorjack_cpu::device().unwrap()
}

fn normal(shape: &[usize], seed: u64) -> Tensor {
    Tensor::randn(shape, seed, DType::F32, &cpu()).unwrap()
}

/// Without the views.
fn names(graph: &Graph) -> Vec<&str> {
    let computes = |op: &&Op| !matches!(op, Op::View(_));
    graph.ops().filter(computes).map(|op| op.name()).collect()
}

#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) {
    assert_eq!(actual.spec(), expected.spec());
    let (actual, expected) = (
        actual.to_vec::<f32>().unwrap(),
        expected.to_vec::<f32>().unwrap(),
    );
    let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 2e-5 * b.abs().max(1.0);
    assert!(
        actual.iter().zip(&expected).all(is_close),
        "{actual:?} is not {expected:?}"
    );
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().map(|error| error.to_string());
    assert!(
        message.as_ref().is_some_and(|it| it.contains(words)),
        "expected {words:?} in {message:?}"
    );
}
