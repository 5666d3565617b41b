//! The tests of data sets, the loader and the trainer.

mod loader;
mod ranks;
mod readers;
mod trainer;

use std::fmt::Display;

use tensorjack::Device;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn cpu() -> Device {
    tensorjack_cpu::device().unwrap()
}

#[track_caller]
fn assert_fails<T>(result: std::result::Result<T, impl Display>, words: &str) {
    let message = result.err().map(|error| error.to_string());
    assert!(
        message.as_ref().is_some_and(|it| it.contains(words)),
        "expected {words:?} in {message:?}"
    );
}
