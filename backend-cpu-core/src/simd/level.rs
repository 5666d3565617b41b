//! Which instructions the processor has, and which of them may be used.

use std::fmt;

use tensorjack::{CoreError, Result};

#[cfg(target_arch = "aarch64")]
use super::arm::{Dotprod, I8mm};
#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512, Avx512Bf16, Avx512Vnni, AvxVnni};
use super::{Isa, with_vectors};

/// Names the highest level that may be used.
const CAP: &str = "TENSORJACK_CPU_LEVEL";

/// The instructions of products. Each variant holds the proof that the processor has them.
#[derive(Clone, Copy)]
pub(crate) enum Path {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(Avx512Bf16),
    #[cfg(target_arch = "aarch64")]
    Dotprod(Dotprod),
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

impl Path {
    /// The lowest path whose vectors are as wide.
    #[inline]
    pub(crate) fn without_dot_products(self) -> Self {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) | Self::Avx512(_) => self,
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(isa) => Self::Avx2(isa.avx2()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(isa) => Self::Avx512(isa.avx512()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(isa) => Self::Avx512(isa.vnni().avx512()),
            _ => Self::Portable,
        }
    }
}

/// The instructions that kernels use.
#[derive(Clone, Copy)]
pub(crate) struct Level {
    /// Its place in `NAMES`.
    rank: u8,
    path: Path,
    general: fearless_simd::Level,
    is_recent_zen: bool,
}

/// Every level of this architecture, lowest first.
const NAMES: &[&str] = if cfg!(target_arch = "x86_64") {
    &[
        "sse2",
        "avx2",
        "avx-vnni",
        "avx512",
        "avx512-vnni",
        "avx512-bf16",
    ]
} else if cfg!(target_arch = "aarch64") {
    &["neon", "dotprod", "i8mm"]
} else if cfg!(target_feature = "simd128") {
    &["simd128"]
} else {
    &["portable"]
};

impl Level {
    /// The level of this rank, if the processor has it.
    fn detect(rank: usize) -> Option<Self> {
        use fearless_simd::Level as General;
        let best = General::new();
        #[cfg(target_arch = "x86_64")]
        let avx2 = || best.as_avx2().map(General::Avx2);
        let (path, general) = match NAMES[rank] {
            #[cfg(target_arch = "x86_64")]
            "sse2" => (Path::Portable, General::Sse2(best.as_sse2()?)),
            #[cfg(target_arch = "x86_64")]
            "avx2" => (Path::Avx2(Avx2::detect()?), avx2()?),
            #[cfg(target_arch = "x86_64")]
            "avx-vnni" => (Path::AvxVnni(AvxVnni::detect()?), avx2()?),
            #[cfg(target_arch = "x86_64")]
            "avx512" => (Path::Avx512(Avx512::detect()?), avx2()?),
            #[cfg(target_arch = "x86_64")]
            "avx512-vnni" => (Path::Avx512Vnni(Avx512Vnni::detect()?), best),
            #[cfg(target_arch = "x86_64")]
            "avx512-bf16" => (Path::Avx512Bf16(Avx512Bf16::detect()?), best),
            #[cfg(target_arch = "aarch64")]
            "dotprod" => (Path::Dotprod(Dotprod::detect()?), best),
            #[cfg(target_arch = "aarch64")]
            "i8mm" => (Path::I8mm(I8mm::detect()?), best),
            _ => (Path::Portable, best),
        };
        Some(Self {
            rank: rank as u8,
            path,
            general,
            is_recent_zen: NAMES[rank] == "avx512-bf16" && is_amd(),
        })
    }

    /// Every level that this processor has, highest first.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..NAMES.len()).rev().filter_map(Self::detect)
    }

    /// The highest level that the processor has and the environment allows.
    pub(crate) fn from_env() -> Result<Self> {
        Self::up_to(&std::env::var_os(CAP).unwrap_or_default().to_string_lossy())
    }

    /// The highest level that is not above the one named. An empty name allows all.
    pub(crate) fn up_to(name: &str) -> Result<Self> {
        let cap = NAMES
            .iter()
            .rposition(|known| name.is_empty() || known.eq_ignore_ascii_case(name));
        cap.and_then(|cap| Self::all().find(|level| usize::from(level.rank) <= cap))
            .ok_or_else(|| {
                let known = NAMES.join(", ");
                CoreError::invalid_config(format!("{CAP} is `{name}`; expected one of {known}"))
            })
    }

    #[inline(always)]
    pub(crate) fn path(self) -> Path {
        self.path
    }

    /// The instructions of every kernel but the products.
    #[inline(always)]
    pub(crate) fn general(self) -> fearless_simd::Level {
        self.general
    }

    /// Whether this is the highest level of an AMD Zen 4 or later, whose memory suits another order of reads.
    #[inline]
    pub(crate) fn is_recent_zen(self) -> bool {
        self.is_recent_zen
    }

    /// The 32-bit lanes in a vector of products.
    #[inline]
    pub(crate) fn lanes(self) -> usize {
        with_vectors!(self, isa => isa.lanes())
    }
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&NAMES[usize::from(self.rank)].to_uppercase())
    }
}
