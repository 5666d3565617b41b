//! The tests of loading and running. `against_onnxruntime.py` has those of the operators.

mod loading;
#[path = "../../src/proto.rs"]
#[allow(dead_code, reason = "the tests write only part of the schema")]
mod proto;
mod running;
mod write;

#[track_caller]
fn assert_fails<T>(result: tensorjack::Result<T>, words: &str) {
    let message = result.err().map(|error| error.to_string());
    assert!(
        message.as_ref().is_some_and(|it| it.contains(words)),
        "expected {words:?} in {message:?}"
    );
}

fn cpu() -> tensorjack::Device {
    tensorjack_cpu::device().unwrap()
}
