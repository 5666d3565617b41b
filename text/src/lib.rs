//! Language models on [`tensorjack`]. It names no backend, and takes any [`CausalLm`].
//!
//! | To | Start at |
//! |---|---|
//! | Load a model by its name or path | `Hub`, [`ModelFiles`] |
//! | Stream a reply | [`Generator`] |
//! | Turn text into ids, and back | [`Tokenizer`] |
//! | Train an adapter, or every weight | [`Finetune`], [`Dataset`] |
//! | Measure quality or speed | [`Perplexity`], [`Throughput`] |

mod error;
mod finetune;
mod generate;
#[cfg(feature = "hub")]
mod hub;
mod ids;
mod model_files;
mod perplexity;
mod throughput;
mod tokenizer;

pub use error::{Error, Result};
pub use finetune::{Dataset, Finetune, FinetuneOptions};
pub use generate::{Batch, Generation, Generator, Token};
#[cfg(feature = "hub")]
pub use hub::{Download, Hub};
pub use model_files::ModelFiles;
pub use perplexity::Perplexity;
#[doc(no_inline)]
pub use tensorjack_nn::{CausalLm, WeightOptions};
#[doc(no_inline)]
pub use tensorjack_train::{Event, History};
pub use throughput::Throughput;
pub use tokenizer::{Message, Tokenizer};

#[cfg(all(doctest, feature = "hub"))]
#[doc = include_str!("../../docs/text.md")]
struct TextPage;
