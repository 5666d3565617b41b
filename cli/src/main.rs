//! The `tensorjack` program.

use std::backtrace::Backtrace;
use std::cell::Cell;
use std::process::ExitCode;
use std::{panic, thread};

thread_local! {
    static LAST_PANIC: Cell<String> = const { Cell::new(String::new()) };
}

/// A tokenizer or an image decoder may panic on a malformed file, which we report as an error.
/// So the main thread's panic is printed only if nothing catches it.
fn main() -> ExitCode {
    let (print, main) = (panic::take_hook(), thread::current().id());
    panic::set_hook(Box::new(move |info| match thread::current().id() == main {
        true => LAST_PANIC.set(format!("{info}\n{}", Backtrace::capture())),
        false => print(info),
    }));
    panic::catch_unwind(tensorjack_cli::main).unwrap_or_else(|panic| {
        eprintln!("{}", LAST_PANIC.take());
        panic::resume_unwind(panic)
    })
}
