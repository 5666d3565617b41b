//! Picking the instruction set, and compiling a kernel once for each.
//!
//! Most kernels use `fearless_simd`, through [`dispatch`]. Products use the few operations of
//! [`Vector`] and [`Isa`] instead, because that crate has no 8-bit dot product, and its AVX-512
//! needs every extension of Ice Lake.

#[cfg(target_arch = "aarch64")]
pub(crate) mod arm;
mod level;
pub(crate) mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

pub(crate) use level::{Level, Path};
pub(crate) use vector::{Floats, Isa, SIGNED, Vector, array};

/// Compiles `$body` once for each set of `fearless_simd`, and runs the one for `$level`.
///
/// On x86-64 those are AVX-512, AVX2 and SSE2. SSE4.2 would add a third to the build time, for
/// processors from before 2013.
#[cfg(target_arch = "x86_64")]
macro_rules! dispatch {
    ($level:expr, $simd:pat => $body:expr) => {{
        let level = $level.general();
        if let Some(token) = level.as_avx512() {
            $crate::simd::dispatch!(@with token, $simd => $body)
        } else if let Some(token) = level.as_avx2() {
            $crate::simd::dispatch!(@with token, $simd => $body)
        } else {
            let token = level.as_sse2().expect("every x86-64 processor has SSE2");
            $crate::simd::dispatch!(@with token, $simd => $body)
        }
    }};
    (@with $token:ident, $simd:pat => $body:expr) => {{
        let $simd = $token;
        fearless_simd::Simd::vectorize($token, #[inline(always)] || $body)
    }};
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! dispatch {
    ($level:expr, $simd:pat => $body:expr) => {
        fearless_simd::dispatch!($level.general(), $simd => $body)
    };
}

/// Compiles `$body` once for each [`Isa`], and runs the one for `$level`.
macro_rules! with_isa {
    ($level:expr, $isa:pat => $body:expr) => {{
        use $crate::simd::{Path, with_isa};
        match $level.path() {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Bf16(isa) => with_isa!(@with isa.vnni(), $isa => $body),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512Vnni(isa) => with_isa!(@with isa, $isa => $body),
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(isa) => with_isa!(@with isa, $isa => $body),
            #[cfg(target_arch = "x86_64")]
            Path::AvxVnni(isa) => with_isa!(@with isa, $isa => $body),
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(isa) => with_isa!(@with isa, $isa => $body),
            #[cfg(target_arch = "aarch64")]
            Path::I8mm(isa) => with_isa!(@with isa, $isa => $body),
            #[cfg(target_arch = "aarch64")]
            Path::Dotprod(isa) => with_isa!(@with isa, $isa => $body),
            Path::Portable => with_isa!(@portable $isa => $body),
        }
    }};
    (@with $token:expr, $isa:pat => $body:expr) => {{
        let token = $token;
        let $isa = token;
        $crate::simd::Isa::enable(token, #[inline(always)] || $body)
    }};
    (@portable $isa:pat => $body:expr) => {{
        #[cfg(target_arch = "x86_64")]
        let result = {
            let simd = fearless_simd::Level::baseline().as_sse2();
            let simd = simd.expect("every x86-64 processor has SSE2");
            $crate::simd::with_isa!(@with $crate::simd::portable::Portable(simd), $isa => $body)
        };
        #[cfg(not(target_arch = "x86_64"))]
        let result = fearless_simd::dispatch!(fearless_simd::Level::baseline(), simd => {
            $crate::simd::with_isa!(@with $crate::simd::portable::Portable(simd), $isa => $body)
        });
        result
    }};
}

/// As [`with_isa`] for a body with no dot product, which is compiled once for each width of vector.
macro_rules! with_vectors {
    ($level:expr, $isa:pat => $body:expr) => {{
        use $crate::simd::with_isa;
        match $level.path().without_dot_products() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Path::Avx512(isa) => with_isa!(@with isa, $isa => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Path::Avx2(isa) => with_isa!(@with isa, $isa => $body),
            _ => with_isa!(@portable $isa => $body),
        }
    }};
}
pub(crate) use {dispatch, with_isa, with_vectors};
