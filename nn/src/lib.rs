//! Weights, layers, models and optimizers on [`tensorjack`]. It names no backend.
//!
//! | To | Start at |
//! |---|---|
//! | Run a language model | [`Llama`] |
//! | Write a model | [`Builder`], [`Module`], [`Linear`] |
//! | Train one | [`Gradients`], [`Optimizer`], [`LoraConfig`] |
//! | Read or write weights | [`Checkpoint`], [`save_safetensors`], [`gguf`] |

pub mod files;
pub mod gguf;

mod builder;
mod checkpoint;
mod format;
mod layers;
mod llama;
mod lora;
mod module;
mod parameter;
mod random;
mod train;

pub use builder::{Builder, Init};
pub use checkpoint::{Checkpoint, save_safetensors};
pub use format::{WeightFormat, WeightOptions};
pub use layers::*;
pub use llama::{KvCache, Llama, LlamaConfig};
pub use lora::{LoraConfig, load_lora, save_lora};
pub use module::Module;
pub use parameter::{Parameter, ParameterValue};
pub use train::{AdamW, Batcher, Gradients, Optimizer, Schedule, Sgd};
