//! Weights, layers, models and optimizers on [`tensorjack`]. It names no backend.
//!
//! | To | Start at |
//! |---|---|
//! | Run a language model | [`Decoder`], [`Placement`] |
//! | Encode text, or classify images | [`Bert`], [`ResNet`] |
//! | Write a model | [`Builder`], [`Module`], [`Linear`], [`CausalLm`] |
//! | Train one | [`Gradients`], [`Optimizer`], [`LoraConfig`] |
//! | Read or write weights | [`Checkpoint`], [`save_safetensors`], [`gguf`] |

pub mod gguf;

mod bert;
mod blocks;
mod builder;
mod causal_lm;
mod checkpoint;
mod decoder;
mod format;
mod layers;
mod lora;
mod loss;
mod module;
mod pack;
mod parameter;
#[cfg(feature = "image")]
mod pixels;
mod placed;
mod random;
mod resnet;
mod settings;
mod train;
mod warning;

pub use bert::{Bert, BertConfig, BertOutput};
pub use builder::{Builder, Init};
pub use causal_lm::{CausalLm, KvCache, Rotary};
pub use checkpoint::{Checkpoint, save_safetensors};
/// The name in the first release, when only Llama loaded.
#[doc(no_inline)]
pub use decoder::{Decoder as Llama, DecoderConfig as LlamaConfig};
pub use decoder::{Decoder, DecoderConfig, Placement};
pub use format::{WeightFormat, WeightOptions};
pub use layers::{
    Adapter, BatchNorm, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, Dropout,
    Embedding, GroupNorm, Gru, Lambda, Layer, LayerNorm, Linear, Lstm, Mode, MultiheadAttention,
    PRelu, Pool, RecurrentOptions, RmsNorm, Rnn, Sequential, TransformerDecoder,
    TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer, TransformerOptions,
    Upsample, eval_mode, train_mode,
};
pub use lora::{LoraConfig, load_lora, save_lora};
pub use loss::{CrossEntropy, ctc_loss};
pub use module::Module;
pub use parameter::{Parameter, ParameterValue};
#[cfg(feature = "image")]
pub use pixels::ImageProcessor;
pub use resnet::{ResNet, ResNetConfig};
pub use tensorjack_derive::Module;
pub use train::{
    Adafactor, Adagrad, Adam, AdamW, Batcher, Gradients, Groups, Lion, LossScale, Muon, Optimizer,
    Plateau, RmsProp, Schedule, Sgd,
};

/// Reads UTF-8 or UTF-16 text, dropping a byte-order mark and giving every line a `\n` ending.
///
/// Errors name the file, and the line where it stops being text. The limit is 1 GiB.
pub fn read_text(path: impl AsRef<std::path::Path>) -> tensorjack::Result<String> {
    tensorjack_files::read_text(path)
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/models.md")]
struct ModelsPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/training.md")]
struct TrainingPage;

#[cfg(doctest)]
#[doc = include_str!("../../docs/parallel.md")]
struct ParallelPage;
