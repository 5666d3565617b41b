//! Layers. Each knows its path in the model, and offers its output for observation under it.

mod activation;
mod attention;
mod channel_norm;
mod conv;
mod dropout;
mod embedding;
mod layer;
mod linear;
mod mode;
mod norm;
mod recurrent;
mod resize;
mod slot;
mod transformer;

pub use activation::PRelu;
pub use attention::MultiheadAttention;
pub use channel_norm::{BatchNorm, GroupNorm};
pub use conv::{Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use layer::{Lambda, Layer, Sequential};
pub use linear::{Adapter, Linear};
pub use mode::{Mode, eval_mode, train_mode};
pub use norm::{LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm, RecurrentOptions, Rnn};
pub use resize::{Pool, Upsample};
pub(crate) use slot::AdapterSlot;
pub use transformer::{
    TransformerDecoder, TransformerDecoderLayer, TransformerEncoder, TransformerEncoderLayer,
    TransformerOptions,
};
