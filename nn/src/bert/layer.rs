//! One encoder layer.

use tensorjack::{AttentionOptions, Result, Tensor};

use super::BertConfig;
use crate::settings::Activation;
use crate::{Builder, LayerNorm, Linear, impl_module};

#[derive(Debug)]
pub(super) struct EncoderLayer {
    path: String,
    attention_path: String,
    attention: SelfAttention,
    attention_output: Output,
    intermediate: Intermediate,
    output: Output,
}
impl_module!(EncoderLayer {
    attention,
    attention_output,
    intermediate,
    output
});

impl EncoderLayer {
    pub(super) fn new(builder: &Builder, config: &BertConfig) -> Result<Self> {
        let attention = builder.child("attention");
        Ok(Self {
            path: builder.path().into(),
            attention_path: attention.path().into(),
            attention: SelfAttention::new(&attention.child("self"), config)?,
            attention_output: Output::new(&attention.child("output"), config.hidden_size, config)?,
            intermediate: Intermediate::new(&builder.child("intermediate"), config)?,
            output: Output::new(&builder.child("output"), config.intermediate_size, config)?,
        })
    }

    pub(super) fn forward(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let attended = self.attention.forward(x, mask)?;
        let x = self.attention_output.forward(&attended, x)?;
        let x = x.observe(&self.attention_path)?;
        let widened = self.intermediate.forward(&x)?;
        self.output.forward(&widened, &x)?.observe(&self.path)
    }
}

#[derive(Debug)]
struct SelfAttention {
    path: String,
    query: Linear,
    key: Linear,
    value: Linear,
    heads: usize,
}
impl_module!(SelfAttention { query, key, value });

impl SelfAttention {
    fn new(builder: &Builder, config: &BertConfig) -> Result<Self> {
        let width = config.hidden_size;
        let linear = |name| Linear::new(&builder.child(name), width, width, true);
        Ok(Self {
            path: builder.path().into(),
            query: linear("query")?,
            key: linear("key")?,
            value: linear("value")?,
            heads: config.heads,
        })
    }

    fn forward(&self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
        let [batch, positions, width] = x.sizes()?;
        let by_head = [batch, positions, self.heads, width / self.heads];
        let project = |linear: &Linear| linear.forward(x)?.reshape(by_head)?.transpose(1, 2);
        let (q, k) = (project(&self.query)?, project(&self.key)?);
        let unmasked = AttentionOptions::new();
        let options = mask.map_or(unmasked, |mask| unmasked.with_mask(mask));
        let heads = q.attention(&k, &project(&self.value)?, options)?;
        heads.transpose(1, 2)?.flatten(2, 3)?.observe(&self.path)
    }
}

#[derive(Debug)]
struct Intermediate {
    path: String,
    activation_path: String,
    dense: Linear,
    activation: Activation,
}
impl_module!(Intermediate { dense });

impl Intermediate {
    fn new(builder: &Builder, config: &BertConfig) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            path: builder.path().into(),
            activation_path: builder.child("intermediate_act_fn").path().into(),
            dense: Linear::new(&builder.child("dense"), width, inner, true)?,
            activation: config.activation,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let active = self.activation.apply(&self.dense.forward(x)?)?;
        active.observe(&self.activation_path)?.observe(&self.path)
    }
}

/// Projects a branch to the model's width, adds it to the residual, and normalizes.
#[derive(Debug)]
struct Output {
    path: String,
    dropout_path: String,
    dense: Linear,
    norm: LayerNorm,
}
impl_module!(Output { dense, norm });

impl Output {
    fn new(builder: &Builder, inputs: usize, config: &BertConfig) -> Result<Self> {
        let width = config.hidden_size;
        Ok(Self {
            path: builder.path().into(),
            dropout_path: builder.child("dropout").path().into(),
            dense: Linear::new(&builder.child("dense"), inputs, width, true)?,
            norm: LayerNorm::new(&builder.child("LayerNorm"), width, config.layer_norm_eps)?,
        })
    }

    fn forward(&self, branch: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let branch = self.dense.forward(branch)?.observe(&self.dropout_path)?;
        self.norm
            .forward(&branch.add(residual)?)?
            .observe(&self.path)
    }
}
