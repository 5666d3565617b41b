//! The encoder and the decoder of the first transformer, with PyTorch's parameters.

use tensorjack::{AttentionOptions, Result, Tensor};

use crate::{Builder, Dropout, LayerNorm, Linear, MultiheadAttention, impl_module};

/// The sizes and settings of a transformer's layers.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct TransformerOptions {
    width: usize,
    heads: usize,
    inner_width: usize,
    dropout: f64,
    activation: fn(&Tensor) -> Result<Tensor>,
    eps: f64,
    norm_first: bool,
}

impl TransformerOptions {
    /// `inner_width` is that of the feed-forward part. As in PyTorch, that uses ReLU, dropout is 0.1,
    /// and the norms have an epsilon of 1e-5 and come after each residual sum.
    pub fn new(width: usize, heads: usize, inner_width: usize) -> Self {
        Self {
            width,
            heads,
            inner_width,
            dropout: 0.1,
            activation: Tensor::relu,
            eps: 1e-5,
            norm_first: false,
        }
    }

    /// The probability of every dropout.
    pub fn with_dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// The feed-forward part's activation, such as `Tensor::gelu`.
    pub fn with_activation(self, activation: fn(&Tensor) -> Result<Tensor>) -> Self {
        Self { activation, ..self }
    }

    /// The norms' epsilon.
    pub fn with_eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Whether each norm comes before its branch.
    pub fn with_norm_first(self, norm_first: bool) -> Self {
        Self { norm_first, ..self }
    }

    fn attention(self, builder: &Builder, name: &str) -> Result<MultiheadAttention> {
        MultiheadAttention::new(
            &builder.child(name),
            self.width,
            self.heads,
            true,
            self.dropout,
        )
    }

    fn norm(self, builder: &Builder, name: &str) -> Result<LayerNorm> {
        LayerNorm::new(&builder.child(name), self.width, self.eps)
    }

    fn residuals(self, builder: &Builder, count: usize) -> Result<Vec<Residual>> {
        let residual = |number| {
            Ok(Residual {
                norm: self.norm(builder, &format!("norm{number}"))?,
                dropout: Dropout::new(
                    &builder.child(format_args!("dropout{number}")),
                    self.dropout,
                )?,
                norm_first: self.norm_first,
            })
        };
        (1..=count).map(residual).collect()
    }
}

#[derive(Debug, Clone)]
struct Residual {
    norm: LayerNorm,
    dropout: Dropout,
    norm_first: bool,
}
impl_module!(Residual { norm, dropout });

impl Residual {
    fn around(&self, x: &Tensor, branch: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.norm_first {
            true => x.add(&self.dropout.forward(&branch(&self.norm.forward(x)?)?)?),
            false => self
                .norm
                .forward(&x.add(&self.dropout.forward(&branch(x)?)?)?),
        }
    }
}

#[derive(Debug, Clone)]
struct FeedForward {
    up: Linear,
    dropout: Dropout,
    down: Linear,
    activation: fn(&Tensor) -> Result<Tensor>,
}
impl_module!(FeedForward { up, dropout, down });

impl FeedForward {
    fn new(builder: &Builder, options: TransformerOptions) -> Result<Self> {
        Ok(Self {
            up: Linear::new(
                &builder.child("linear1"),
                options.width,
                options.inner_width,
                true,
            )?,
            dropout: Dropout::new(&builder.child("dropout"), options.dropout)?,
            down: Linear::new(
                &builder.child("linear2"),
                options.inner_width,
                options.width,
                true,
            )?,
            activation: options.activation,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let active = (self.activation)(&self.up.forward(x)?)?;
        self.down.forward(&self.dropout.forward(&active)?)
    }
}

/// Self-attention and a feed-forward part, on `[batch, positions, width]`.
#[derive(Debug, Clone)]
pub struct TransformerEncoderLayer {
    path: String,
    attention: MultiheadAttention,
    feed_forward: FeedForward,
    residuals: Vec<Residual>,
}
impl_module!(TransformerEncoderLayer {
    attention,
    feed_forward,
    residuals
});

impl TransformerEncoderLayer {
    /// A layer with the children `self_attn`, `linear1`, `linear2`, `norm1` and `norm2`.
    pub fn new(builder: &Builder, options: TransformerOptions) -> Result<Self> {
        Ok(Self {
            path: builder.path().into(),
            attention: options.attention(builder, "self_attn")?,
            feed_forward: FeedForward::new(builder, options)?,
            residuals: options.residuals(builder, 2)?,
        })
    }

    /// `masking` is as for [`MultiheadAttention::forward`].
    pub fn forward(&self, x: &Tensor, masking: AttentionOptions<'_>) -> Result<Tensor> {
        let x = self.residuals[0].around(x, |x| self.attention.forward(x, x, x, masking))?;
        self.residuals[1]
            .around(&x, |x| self.feed_forward.forward(x))?
            .observe(&self.path)
    }
}

/// Self-attention, attention to an encoder's output, and a feed-forward part.
#[derive(Debug, Clone)]
pub struct TransformerDecoderLayer {
    path: String,
    attention: MultiheadAttention,
    cross: MultiheadAttention,
    feed_forward: FeedForward,
    residuals: Vec<Residual>,
}
impl_module!(TransformerDecoderLayer {
    attention,
    cross,
    feed_forward,
    residuals
});

impl TransformerDecoderLayer {
    /// A layer with the children of an encoder's, and `multihead_attn` and `norm3`.
    pub fn new(builder: &Builder, options: TransformerOptions) -> Result<Self> {
        Ok(Self {
            path: builder.path().into(),
            attention: options.attention(builder, "self_attn")?,
            cross: options.attention(builder, "multihead_attn")?,
            feed_forward: FeedForward::new(builder, options)?,
            residuals: options.residuals(builder, 3)?,
        })
    }

    /// `masking` is for the positions of `x`, and is usually causal. `memory_masking` is for those of `memory`.
    pub fn forward(
        &self,
        x: &Tensor,
        memory: &Tensor,
        masking: AttentionOptions<'_>,
        memory_masking: AttentionOptions<'_>,
    ) -> Result<Tensor> {
        let x = self.residuals[0].around(x, |x| self.attention.forward(x, x, x, masking))?;
        let x = self.residuals[1].around(&x, |x| {
            self.cross.forward(x, memory, memory, memory_masking)
        })?;
        self.residuals[2]
            .around(&x, |x| self.feed_forward.forward(x))?
            .observe(&self.path)
    }
}

macro_rules! stacks {
    ($($name:ident of $layer:ident ($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("[`", stringify!($layer), "`]s in turn.")]
        #[derive(Debug, Clone)]
        pub struct $name {
            path: String,
            layers: Vec<$layer>,
            norm: Option<LayerNorm>,
        }
        impl_module!($name { layers, norm });

        impl $name {
            /// A stack with the children `layers.0` and so on, and if asked for, a last `norm`.
            pub fn new(builder: &Builder, options: TransformerOptions, layers: usize, norm: bool) -> Result<Self> {
                let layer = |index| $layer::new(&builder.child("layers").child(index), options);
                Ok(Self {
                    path: builder.path().into(),
                    layers: (0..layers).map(layer).collect::<Result<_>>()?,
                    norm: norm.then(|| options.norm(builder, "norm")).transpose()?,
                })
            }

            #[doc = concat!("See [`", stringify!($layer), "::forward`].")]
            pub fn forward(&self, x: &Tensor, $($argument: $type),*) -> Result<Tensor> {
                let mut layers = self.layers.iter();
                let x = layers.try_fold(x.clone(), |x, layer| layer.forward(&x, $($argument),*))?;
                self.norm.iter().try_fold(x, |x, norm| norm.forward(&x))?.observe(&self.path)
            }
        }
    )*};
}
stacks! {
    TransformerEncoder of TransformerEncoderLayer(masking: AttentionOptions<'_>);
    TransformerDecoder of TransformerDecoderLayer(
        memory: &Tensor, masking: AttentionOptions<'_>, memory_masking: AttentionOptions<'_>
    );
}
