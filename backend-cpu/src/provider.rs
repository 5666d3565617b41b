//! Registering the backend.

use std::sync::Arc;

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
        Ok(vec![self.open(0)?.info()])
    }

    fn open(&self, _: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(crate::cpu::Cpu::new(Level::from_env()?)))
    }
}
