//! The conformance suite, on the visitor's device.

use std::cell::RefCell;
use std::sync::Arc;

use tensorjack::Device;
use tensorjack_conformance::{Report, Suite};
use wasm_bindgen::prelude::*;

use crate::Compute;
use crate::blocking::Blocking;

#[wasm_bindgen]
extern "C" {
    pub type Listener;

    #[wasm_bindgen(method)]
    fn starting(this: &Listener, name: &str, done: usize, total: usize);

    #[wasm_bindgen(method)]
    fn finished(this: &Listener, passed: bool, text: &str, html: &str);
}

thread_local! {
    /// A function that may be suspended takes only numbers, so its arguments wait here.
    static NEXT: RefCell<Option<(Device, Suite, Listener)>> = const { RefCell::new(None) };
}

/// Chooses the cases whose names contain `filter`, for `run_suite`, and counts them.
#[wasm_bindgen]
pub fn choose_cases(on: &Compute, filter: &str, listener: Listener) -> usize {
    let device = Device::new(Arc::new(Blocking(on.0.backend().clone())));
    let suite = Suite::new().with_filter(filter);
    let count = suite.names().len();
    NEXT.set(Some((device, suite, listener)));
    count
}

// SAFETY: nothing else has this name.
#[unsafe(no_mangle)]
extern "C" fn run_suite(total: usize) {
    let Some((device, suite, listener)) = NEXT.take() else {
        return;
    };
    let mut done = 0;
    let report = suite.run_with_progress(&device, &mut |name| {
        listener.starting(name, done, total);
        done += 1;
    });
    let (passed, text) = (report.passed(), report.to_string());
    listener.finished(passed, &text, &Report::to_html(&[report]));
}
