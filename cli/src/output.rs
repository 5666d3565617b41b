//! Results on stdout, and everything else on stderr. Use these in place of `println!`, which panics
//! when the reader has gone.

use std::cell::Cell;
use std::fmt::{self, Display};
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde::Serialize;
use tensorjack_text::Download;
use tracing_subscriber::EnvFilter;

thread_local! {
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, this thread shows no results, notes or bars. Warnings still go out.
pub struct Quiet(());

impl Quiet {
    pub fn unless(speaks: bool) -> Self {
        IS_QUIET.set(!speaks);
        Self(())
    }
}

impl Drop for Quiet {
    fn drop(&mut self) {
        IS_QUIET.set(false);
    }
}

/// Writes `text` to stdout at once, and says whether anyone is still reading.
pub fn stream(text: impl Display) -> Result<bool> {
    if IS_QUIET.get() {
        return Ok(true);
    }
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to stdout"),
    }
}

/// Writes a line to stdout. A closed pipe is no error, so that a check keeps its exit status.
pub fn line(text: impl Display) -> Result<()> {
    stream(format_args!("{text}\n")).map(drop)
}

/// Writes one JSON value, as one line, to stdout.
pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string(value)?)
}

/// Shows a value as JSON without holding the text, which for a tensor can outgrow memory.
pub struct Json<'a, T>(pub &'a T);

impl<T: Serialize> Display for Json<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        struct Sink<'a, 'b>(&'a mut fmt::Formatter<'b>);
        impl Write for Sink<'_, '_> {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                let text = str::from_utf8(bytes).map_err(io::Error::other)?;
                self.0.write_str(text).map_err(io::Error::other)?;
                Ok(bytes.len())
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        serde_json::to_writer(Sink(f), self.0).map_err(|_| fmt::Error)
    }
}

/// Writes a line to stderr.
pub fn note(text: impl Display) {
    if !IS_QUIET.get() {
        // With stderr closed there is nobody left to tell.
        let _ = writeln!(io::stderr(), "{text}");
    }
}

/// A bar on stderr, shown only on a terminal and cleared when dropped. `template` is indicatif's.
pub fn progress(total: u64, template: &str) -> ProgressBar {
    if IS_QUIET.get() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style)
}

/// Shows a bar for each file that is downloaded.
pub fn downloads() -> impl Fn(Download<'_>) {
    let shown = Mutex::new(None::<ProgressBar>);
    move |download| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        shown.take_if(|bar| bar.message() != download.file);
        let bar = shown.get_or_insert_with(|| {
            let (file, total) = (download.file, download.total.unwrap_or(0));
            let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
            let bar = progress(total, template).with_message(file.to_owned());
            // A log has no bar, and should still show what the wait is for.
            if bar.is_hidden() {
                note(format_args!("downloading {file} ({})", HumanBytes(total)));
            }
            bar
        });
        bar.set_position(download.done);
    }
}

/// An error and its causes as one message, without the causes that it already quotes.
pub fn explain(error: &anyhow::Error) -> String {
    let mut message = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}

/// Sends tensorjack's warnings to stderr, or whatever `RUST_LOG` asks for.
pub fn start_logging() {
    let asked = std::env::var("RUST_LOG")
        .ok()
        .filter(|filter| !filter.is_empty());
    // A program that calls `main` may have a subscriber of its own.
    let _ = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(
            asked.as_deref().unwrap_or("off,tensorjack=warn"),
        ))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(asked.is_some())
        .log_internal_errors(false)
        .without_time()
        .try_init();
}
