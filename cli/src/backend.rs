//! The backends that this binary links, and the `--backend` flag that picks one.

use anyhow::Result;
use tensorjack::{Device, DeviceConfig};

// The linker drops a crate that no code names, and its registration with it.
#[cfg(feature = "cpu")]
use tensorjack_cpu_core as _;
#[cfg(all(feature = "cuda", any(target_os = "linux", target_os = "windows")))]
use tensorjack_cuda as _;
#[cfg(all(feature = "rocm", any(target_os = "linux", target_os = "windows")))]
use tensorjack_rocm as _;
#[cfg(feature = "wgpu")]
use tensorjack_wgpu as _;

/// The `--backend` flag. Add it to a command with `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct BackendArg {
    /// Where to compute: auto, cpu, wgpu, cuda, rocm or NAME:INDEX [default: auto]
    #[arg(long = "backend", value_name = "BACKEND")]
    pub name: Option<String>,
}

impl BackendArg {
    /// Opens the device that the flag names, or else the one that the environment does, or the best.
    pub fn open(&self) -> Result<Device> {
        open(self.name.as_deref())
    }
}

/// Opens a device by a name such as `wgpu` or `cuda:1`. With none, the environment decides.
pub fn open(name: Option<&str>) -> Result<Device> {
    let mut config = DeviceConfig::from_env();
    if let Some(name) = name {
        config = config.with_backend(name);
    }
    Ok(tensorjack::get_device(&config)?)
}
