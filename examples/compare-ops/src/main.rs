//! Reads the JSON of `tensorjack bench --ops` on stdin, and prints a peer's seconds for each row.
//!
//! `docs/scripts/compare_ops.py` runs it and makes the table.

mod burn;
mod candle;

use std::error::Error;
use std::time::{Duration, Instant};

use serde::Deserialize;

#[derive(Deserialize)]
struct Report {
    ops: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    op: String,
    shapes: Vec<Vec<usize>>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let time: fn(&Row) -> Option<f64> = match std::env::args().nth(1).as_deref() {
        Some("candle") => candle::time,
        Some("burn-flex") => |row| burn::time::<burn_flex::Flex>(row, false),
        #[cfg(feature = "burn-wgpu")]
        Some("burn-wgpu") => |row| burn::time::<burn_wgpu::Wgpu>(row, true),
        _ => return Err("name a peer: candle, burn-flex, or burn-wgpu with that feature".into()),
    };
    let report: Report = serde_json::from_reader(std::io::stdin())?;
    println!(
        "{}",
        serde_json::to_string(&report.ops.iter().map(time).collect::<Vec<_>>())?
    );
    Ok(())
}

/// The method of `bench --ops`: the median of 7 samples of at least 15 ms, after a warm-up.
fn median_seconds<T>(call: impl Fn() -> T) -> f64 {
    let time = |calls: u32| {
        let start = Instant::now();
        (0..calls).for_each(|_| drop(std::hint::black_box(call())));
        start.elapsed()
    };
    time(1);
    let mut calls = 1;
    while time(calls) < Duration::from_millis(15) {
        calls *= 2;
    }
    let mut samples = [(); 7].map(|()| time(calls));
    samples.sort();
    samples[3].as_secs_f64() / f64::from(calls)
}
