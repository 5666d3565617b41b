//! Calling the libraries that panic on some malformed files: the tokenizer and the JPEG decoder.

use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};

use anyhow::{Result, anyhow, bail};

/// What `call` gives, with a panic as an error.
pub fn guarded<T, E: Display>(call: impl FnOnce() -> Result<T, E>) -> Result<T> {
    // The hook would print the panic beside our message.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    panic::set_hook(hook);
    match result {
        Ok(result) => result.map_err(|error| anyhow!("{error:#}")),
        Err(panic) => match panic.downcast_ref::<String>() {
            Some(message) => bail!("it is malformed: {message}"),
            None => bail!("it is malformed"),
        },
    }
}
