//! The crate as its users see it, on the CPU backend.

mod checkpoint;
mod config;
mod files;
mod gguf;
mod llama;
mod module;
mod support;
