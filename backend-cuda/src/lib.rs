//! The CUDA backend of tensorjack
