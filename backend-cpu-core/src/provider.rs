//! Registering the backend.

use std::io::Write;
use std::sync::{Arc, Once};

use tensorjack::Result;
use tensorjack::backend::{Backend, DeviceInfo, Provider};

use crate::simd::Level;

/// Offers the CPU. Pass it to [`tensorjack::register`] where linking does not register it.
pub fn provider() -> &'static dyn Provider {
    &Cpu
}

struct Cpu;

tensorjack::register_backend!(Cpu);

impl Provider for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn priority(&self) -> u32 {
        100
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![crate::cpu::Cpu::new(Level::from_env()?).info()])
    }

    fn open(&self, _: usize) -> Result<Arc<dyn Backend>> {
        if cfg!(unoptimized) {
            static SAID: Once = Once::new();
            SAID.call_once(warn_of_slowness);
        }
        Ok(Arc::new(crate::cpu::Cpu::new(Level::from_env()?)))
    }
}

fn warn_of_slowness() {
    const MESSAGE: &str = "the CPU kernels are unoptimized, and so are many times slower. Build with \
        --release, or add `[profile.dev.package.tensorjack-cpu-core]` and `opt-level = 3` to Cargo.toml";
    if tracing::event_enabled!(tracing::Level::WARN) {
        tracing::warn!("{MESSAGE}");
    } else {
        // A closed stderr must not keep the device from opening.
        let _ = writeln!(std::io::stderr(), "warning: tensorjack: {MESSAGE}");
    }
}
