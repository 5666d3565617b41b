//! Times `((a * b + c).tanh() * 0.5).exp()` on 4M elements, fused and unfused, in turn.

use std::time::Instant;

use tensorjack::{DType, Device, DeviceConfig, Result, Tensor, get_device};
use tensorjack_wgpu as _;

const ROUNDS: usize = 15;

/// Gives a function that runs the chain once, and tells its seconds and launches.
fn chain(device: Device) -> Result<impl Fn() -> Result<(f64, usize)>> {
    let input = |seed| Tensor::randn([4 << 20], seed, DType::F32, &device);
    let (a, b, c) = (input(1)?, input(2)?, input(3)?);
    Ok(move || {
        device.synchronize()?;
        let (start, before) = (Instant::now(), device.counters().launches);
        let _result = a.mul(&b)?.add(&c)?.tanh()?.mul(0.5)?.exp()?;
        device.synchronize()?;
        Ok((
            start.elapsed().as_secs_f64(),
            device.counters().launches - before,
        ))
    })
}

fn main() -> Result<()> {
    let device = get_device(&DeviceConfig::new().with_backend("wgpu"))?;
    println!("{}", device.info().description());
    let chains = [
        chain(device.clone())?,
        chain(tensorjack_cubecl::unfused(&device)?)?,
    ];
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (chain, rounds) in chains.iter().zip(&mut rounds) {
            rounds.push(chain()?);
        }
    }
    let [fused, unfused] = rounds.map(|mut rounds| {
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        rounds[ROUNDS / 2]
    });
    for (name, (seconds, launches)) in [("fused", fused), ("unfused", unfused)] {
        println!(
            "{name}: median {:.2} ms, launches: {launches}",
            seconds * 1e3
        );
    }
    println!("fused is {:.2} times as fast", unfused.0 / fused.0);
    Ok(())
}
