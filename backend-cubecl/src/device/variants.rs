//! Code that only some devices run.
//!
//! A software driver runs none of it, so most testing never does. Each variant therefore has to
//! pass a trial on the device itself, before its first use there.

use std::fmt;
use std::sync::OnceLock;

use cubecl::features::{MmaConfig, Plane};
use cubecl::ir::{DeviceProperties, ElemType, FloatKind, UIntKind};
use tensorjack::Result;
use tensorjack::backend::{DeviceKind, Meter};

use super::{CAN_BLOCK, Gpu};
use crate::ir::{Cores, FRAGMENT, PLANE};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Variant {
    /// Reductions through shuffles within a plane (a warp or subgroup).
    Planes,
    /// The device's own 8-bit and 16-bit stores and `f16` conversions.
    NarrowTypes,
    /// The device's C math library, in place of our `f32` functions.
    MathLibrary,
    /// Products on tensor cores. Each type stands alone, as older devices have only some.
    Product(Cores),
    Attention(Cores),
}

impl Variant {
    const ALL: [Variant; 9] = [
        Variant::Planes,
        Variant::NarrowTypes,
        Variant::MathLibrary,
        Variant::Product(Cores::F16),
        Variant::Product(Cores::Bf16),
        Variant::Product(Cores::Tf32),
        Variant::Product(Cores::Int8),
        Variant::Attention(Cores::F16),
        Variant::Attention(Cores::Bf16),
    ];

    fn index(self) -> usize {
        let index = Variant::ALL.iter().position(|&it| it == self);
        index.expect("attention takes only half types")
    }
}

/// What the name of every kernel on tensor cores starts with.
pub(crate) const TENSOR_CORES: &str = "tensor-cores";

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Variant::Planes => f.write_str("plane-shuffles"),
            Variant::NarrowTypes => f.write_str("narrow-types"),
            Variant::MathLibrary => f.write_str("math-library"),
            Variant::Product(cores) => write!(f, "{TENSOR_CORES}-{}", cores.name()),
            Variant::Attention(cores) => write!(f, "{TENSOR_CORES}-attention-{}", cores.name()),
        }
    }
}

/// What kernels may rely on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    /// A GPU interface on a CPU gains nothing from many threads, coalesced loads or unrolling.
    pub(crate) is_software: bool,
    pub(crate) has_64_bit_integers: bool,
    /// The fewest threads that a plane can have.
    pub(crate) plane_size: u32,
    variants: [bool; Variant::ALL.len()],
}

impl Target {
    pub(crate) fn has(self, variant: Variant) -> bool {
        self.variants[variant.index()]
    }

    pub(crate) fn without(mut self, variant: Variant) -> Self {
        self.variants[variant.index()] = false;
        self
    }
}

pub(crate) struct Variants {
    offered: Target,
    passed: [OnceLock<bool>; Variant::ALL.len()],
}

/// The least shared memory that the kernels on tensor cores need.
const SHARED_FOR_CORES: usize = 64 << 10;

impl Variants {
    /// Of `tensor_cores`, it offers those that the device lists too.
    pub(crate) fn new(
        device: &DeviceProperties,
        kind: DeviceKind,
        math_library: bool,
        tensor_cores: &[Cores],
    ) -> Self {
        let narrow = [
            ElemType::from(UIntKind::U8),
            UIntKind::U16.into(),
            FloatKind::F16.into(),
        ];
        let (hardware, has_planes) = (&device.hardware, device.features.plane.contains(Plane::Ops));
        let has_cores = |cores: Cores| {
            let config = MmaConfig {
                a_type: cores.factor_type().into(),
                b_type: cores.factor_type().into(),
                cd_type: cores.sum_type().into(),
                m: FRAGMENT,
                n: FRAGMENT,
                k: cores.depth(),
            };
            tensor_cores.contains(&cores)
                && device.features.matmul.cmma.contains(&config)
                && has_planes
                && [hardware.plane_size_min, hardware.plane_size_max] == [PLANE; 2]
                && hardware.max_shared_memory_size >= SHARED_FOR_CORES
        };
        let offered = Target {
            is_software: kind == DeviceKind::SoftwareGpu,
            has_64_bit_integers: device.supports_type(UIntKind::U64),
            plane_size: hardware.plane_size_min,
            variants: Variant::ALL.map(|variant| match variant {
                // A trial has to wait for its results.
                _ if !CAN_BLOCK => false,
                Variant::Planes => has_planes,
                Variant::NarrowTypes => narrow.into_iter().all(|ty| device.supports_type(ty)),
                Variant::MathLibrary => math_library,
                Variant::Product(cores) | Variant::Attention(cores) => has_cores(cores),
            }),
        };
        Self {
            offered,
            passed: Default::default(),
        }
    }

    pub(crate) fn offered(&self) -> Target {
        self.offered
    }
}

impl Gpu {
    /// The same device, for work that is ours and not the caller's.
    pub(crate) fn uncounted(&self) -> Gpu {
        Gpu {
            meter: Meter::new(),
            is_counted: false,
            ..self.clone()
        }
    }

    /// The same device, uncounted, whose kernels have no variant but `only`.
    pub(super) fn on_trial(&self, only: Option<Variant>) -> Gpu {
        let target = Target {
            variants: Variant::ALL.map(|variant| Some(variant) == only),
            ..self.variants.offered
        };
        Gpu {
            trial: Some(target),
            ..self.uncounted()
        }
    }

    /// Whether the device offers `variant` and it has passed its trial, which this runs if needed.
    pub(crate) fn trusts(&self, variant: Variant) -> Result<bool> {
        let target = self.trial.unwrap_or(self.variants.offered);
        if self.trial.is_some() || !target.has(variant) {
            return Ok(target.has(variant));
        }
        let verdict = &self.variants.passed[variant.index()];
        if let Some(&passed) = verdict.get() {
            return Ok(passed);
        }
        let fault = self.trial_of(variant)?;
        Ok(*verdict.get_or_init(|| {
            match &fault {
                Some(fault) => self.usage.drop_variant(&variant.to_string(), fault),
                None => tracing::debug!(%variant, "a GPU kernel variant passed its trial"),
            }
            fault.is_none()
        }))
    }
}
