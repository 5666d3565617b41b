//! The crate as its users see it, on the CPU backend.

mod capture;
mod checkpoint;
mod config;
mod encoders;
mod families;
mod files;
mod gguf;
mod layers;
mod llama;
mod lora;
mod minimal_backend;
mod module;
mod optimizers;
mod packing;
mod placement;
mod porting;
mod pytorch;
mod suite_shapes;
mod support;
mod train;
