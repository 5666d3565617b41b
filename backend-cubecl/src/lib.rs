//! The GPU kernels of tensorjack, for any CubeCL runtime
