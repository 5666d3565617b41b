//! The crate as its users see it, on the CPU backend.

mod capture;
mod checkpoint;
mod config;
mod encoders;
mod families;
mod files;
mod gguf;
mod llama;
mod lora;
mod minimal_backend;
mod module;
mod packing;
mod pytorch;
mod suite_shapes;
mod support;
mod train;
