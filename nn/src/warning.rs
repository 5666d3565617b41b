//! Warnings that reach a program with no logging set up.

use std::fmt::Arguments;
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// Warns through `tracing`, or on stderr if that has no subscriber.
macro_rules! warning {
    ($($message:tt)*) => {
        if !$crate::warning::print_if_unheard(format_args!($($message)*)) {
            tracing::warn!($($message)*);
        }
    };
}
pub(crate) use warning;

pub(crate) fn print_if_unheard(message: Arguments<'_>) -> bool {
    let is_unheard = tracing::dispatcher::get_default(|it| it.is::<NoSubscriber>());
    is_unheard && writeln!(std::io::stderr(), "tensorjack: warning: {message}").is_ok()
}
