//! Selection, on registries of providers that only pretend to have devices.

use alloc::boxed::Box;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use super::{DeviceConfig, Registry};
use crate::backend::DeviceKind::{self, Cpu, Gpu, SoftwareGpu};
use crate::backend::{Backend, Buffer, DeviceInfo, Operand, Provider};
use crate::op::Primitive;
use crate::{CoreError, DType, HostBytes, Result, Spec};

struct Pretend {
    name: &'static str,
    priority: u32,
    kinds: Vec<DeviceKind>,
    probes: AtomicUsize,
}

impl Provider for Pretend {
    fn name(&self) -> &str {
        self.name
    }

    fn priority(&self) -> u32 {
        self.priority
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.probes.fetch_add(1, Ordering::Relaxed);
        if self.kinds.is_empty() {
            return Err(CoreError::device_not_available("no driver"));
        }
        let info =
            |(index, &kind)| DeviceInfo::new(self.name, index, kind).with_description("llvmpipe");
        Ok(self.kinds.iter().enumerate().map(info).collect())
    }

    fn open(&self, index: usize) -> Result<Arc<dyn Backend>> {
        Ok(Arc::new(Idle(self.devices()?.remove(index))))
    }
}

struct Idle(DeviceInfo);

impl Backend for Idle {
    fn info(&self) -> DeviceInfo {
        self.0.clone()
    }

    fn supports_dtype(&self, _: DType) -> bool {
        false
    }

    fn upload(&self, _: HostBytes, _: DType) -> Result<Buffer> {
        Err(CoreError::not_implemented("upload"))
    }

    fn download(&self, _: &Operand) -> Result<Vec<u8>> {
        Err(CoreError::not_implemented("download"))
    }

    fn run_primitive(&self, _: &Primitive, _: &mut [Operand], _: &[Spec]) -> Result<Vec<Buffer>> {
        Err(CoreError::not_implemented("ops"))
    }
}

/// A registry of a CPU and the given GPUs, registered worst first, and the CPU's provider.
fn machine(cuda: &[DeviceKind], wgpu: &[DeviceKind]) -> (Registry, &'static Pretend) {
    let registry = Registry::new(false);
    let [cpu, ..] = [
        ("cpu", 100, &[Cpu][..]),
        ("wgpu", 200, wgpu),
        ("cuda", 300, cuda),
    ]
    .map(|(name, priority, kinds)| {
        let provider = &*Box::leak(Box::new(Pretend {
            name,
            priority,
            kinds: kinds.into(),
            probes: AtomicUsize::new(0),
        }));
        registry.add(provider).unwrap();
        provider
    });
    (registry, cpu)
}

/// The selected device, or the error.
fn outcome(registry: &Registry, config: DeviceConfig) -> String {
    registry
        .select(&config)
        .map_or_else(|error| error.to_string(), |(device, _)| device.to_string())
}

fn environment(variables: &[(&str, &str)]) -> DeviceConfig {
    DeviceConfig::from_variables(|name| {
        variables
            .iter()
            .find(|(key, _)| *key == name)
            .map(|(_, value)| value.to_string())
    })
}

#[test]
fn the_best_backend_wins_and_worse_ones_are_not_probed() {
    let (registry, cpu) = machine(&[Gpu], &[Gpu]);
    assert_eq!(outcome(&registry, DeviceConfig::new()), "cuda:0");
    assert_eq!(cpu.probes.load(Ordering::Relaxed), 0);
    assert_eq!(
        outcome(&machine(&[], &[SoftwareGpu, Gpu]).0, DeviceConfig::new()),
        "wgpu:1"
    );
}

#[test]
fn falling_back_gives_each_reason_and_choosing_gives_none() {
    let (registry, _) = machine(&[], &[SoftwareGpu]);
    let (fallback, reasons) = registry.select(&DeviceConfig::new()).unwrap();
    assert_eq!(
        reasons.unwrap(),
        "cuda: no driver; wgpu: llvmpipe is a software adapter, used only when asked for by name"
    );
    let (chosen, reasons) = registry
        .select(&DeviceConfig::new().with_force_cpu(true))
        .unwrap();
    assert_eq!(
        (fallback, reasons),
        (chosen, None),
        "opening twice gives one device"
    );
    assert_eq!(
        outcome(&registry, DeviceConfig::new().with_backend("WGPU")),
        "wgpu:0"
    );
}

#[test]
fn what_is_asked_for_and_missing_is_an_error() {
    let (registry, cpu) = machine(&[Gpu, Gpu], &[]);
    let named = |name| outcome(&registry, DeviceConfig::new().with_backend(name));
    assert_eq!(named("wgpu"), "device not available: wgpu: no driver");
    assert_eq!(
        named("tpu"),
        "device not available: unknown backend `tpu`; this program links cuda, wgpu, cpu"
    );
    assert!(named("cuda:x").starts_with("invalid configuration: the backend is `cuda:x`"));
    assert_eq!(named("cuda:1"), "cuda:1");
    let third = DeviceConfig::new().with_cuda_device(2);
    assert_eq!(
        outcome(&registry, third),
        "device not available: cuda: there is no device 2; it has 2"
    );
    assert!(
        outcome(&Registry::new(false), DeviceConfig::new()).contains("`use tensorjack_cpu as _;`")
    );
    assert!(
        registry
            .add(cpu)
            .unwrap_err()
            .to_string()
            .contains("cpu is registered already")
    );
}

#[test]
fn the_environment_selects_and_code_overrides_it() {
    let (registry, _) = machine(&[Gpu, Gpu], &[Gpu]);
    let selected = |variables| outcome(&registry, environment(variables));
    assert_eq!(
        selected(&[
            ("TENSORJACK_BACKEND", " wgpu "),
            ("RUST_AI_CUDA_DEVICE", "1")
        ]),
        "wgpu:0"
    );
    assert_eq!(
        selected(&[
            ("TENSORJACK_BACKEND", ""),
            ("RUST_AI_CUDA_DEVICE", "1"),
            ("RUST_AI_FORCE_CPU", "0")
        ]),
        "cuda:1"
    );
    let forced = environment(&[("RUST_AI_FORCE_CPU", "True")]);
    assert_eq!(
        outcome(&registry, forced.clone().with_backend("auto")),
        "cpu:0"
    );
    assert_eq!(outcome(&registry, forced.with_backend("wgpu")), "wgpu:0");
}

#[test]
fn a_malformed_or_contradictory_environment_is_an_error() {
    let (registry, _) = machine(&[Gpu], &[]);
    for (name, value) in [
        ("TENSORJACK_BACKEND", "cuda:"),
        ("RUST_AI_FORCE_CPU", "maybe"),
        ("RUST_AI_CUDA_DEVICE", "-1"),
    ] {
        let error = outcome(&registry, environment(&[(name, value)]));
        assert!(
            error.starts_with(&alloc::format!(
                "invalid configuration: {name} is `{value}`"
            )),
            "{error}"
        );
    }
    let both = environment(&[("TENSORJACK_BACKEND", "cuda"), ("RUST_AI_FORCE_CPU", "1")]);
    assert!(outcome(&registry, both).contains("RUST_AI_FORCE_CPU is set"));
}
