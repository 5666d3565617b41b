//! One decoder layer.

use tensorjack::{AttentionOptions, Result, Tensor};

use super::LlamaConfig;
use crate::{Builder, KvCache, Linear, RmsNorm, impl_module};

/// The cosines and sines of the positions being fed.
type Tables = (Tensor, Tensor);

#[derive(Debug)]
pub(super) struct DecoderLayer {
    path: String,
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}
impl_module!(DecoderLayer {
    input_layernorm,
    self_attn,
    post_attention_layernorm,
    mlp
});

impl DecoderLayer {
    pub(super) fn new(builder: &Builder, config: &LlamaConfig, layer: usize) -> Result<Self> {
        let norm = |name| {
            RmsNorm::new(
                &builder.child(name),
                config.hidden_size,
                config.rms_norm_eps,
            )
        };
        Ok(Self {
            path: builder.path().into(),
            input_layernorm: norm("input_layernorm")?,
            self_attn: Attention::new(&builder.child("self_attn"), config, layer)?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: Mlp::new(&builder.child("mlp"), config)?,
        })
    }

    pub(super) fn forward(&self, x: &Tensor, rope: &Tables, cache: &mut KvCache) -> Result<Tensor> {
        // No variable holds a branch's result, so a backend that fuses the sum need not store it.
        let normed = self.input_layernorm.forward(x)?;
        let x = x.add(&self.self_attn.forward(&normed, rope, cache)?)?;
        let normed = self.post_attention_layernorm.forward(&x)?;
        x.add(&self.mlp.forward(&normed)?)?.observe(&self.path)
    }
}

#[derive(Debug)]
struct Attention {
    path: String,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    head_dim: usize,
    layer: usize,
}
impl_module!(Attention {
    q_proj,
    k_proj,
    v_proj,
    o_proj
});

impl Attention {
    fn new(builder: &Builder, config: &LlamaConfig, layer: usize) -> Result<Self> {
        let linear = |name, inputs, outputs| {
            Linear::new(&builder.child(name), inputs, outputs, config.attention_bias)
        };
        let (width, head_dim) = (config.hidden_size, config.head_dim);
        Ok(Self {
            path: builder.path().into(),
            q_proj: linear("q_proj", width, config.heads * head_dim)?,
            k_proj: linear("k_proj", width, config.key_heads * head_dim)?,
            v_proj: linear("v_proj", width, config.key_heads * head_dim)?,
            o_proj: linear("o_proj", config.heads * head_dim, width)?,
            head_dim,
            layer,
        })
    }

    fn forward(&self, x: &Tensor, (cos, sin): &Tables, cache: &mut KvCache) -> Result<Tensor> {
        let q = self.split_heads(&self.q_proj.forward(x)?)?;
        let k = self.split_heads(&self.k_proj.forward(x)?)?;
        let v = self.split_heads(&self.v_proj.forward(x)?)?;
        let (q, k) = (q.rope(cos, sin, false)?, k.rope(cos, sin, false)?);
        let (k, v) = cache.append(self.layer, &k, &v)?;
        let heads = q.attention(&k, &v, AttentionOptions::new().with_causal(true))?;
        self.o_proj
            .forward(&heads.transpose(1, 2)?.flatten(2, 3)?)?
            .observe(&self.path)
    }

    /// `[batch, positions, heads * width]` to `[batch, heads, positions, width]`.
    fn split_heads(&self, x: &Tensor) -> Result<Tensor> {
        let [batch, positions, width] = x.sizes()?;
        x.reshape([batch, positions, width / self.head_dim, self.head_dim])?
            .transpose(1, 2)
    }
}

#[derive(Debug)]
struct Mlp {
    path: String,
    activation_path: String,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}
impl_module!(Mlp {
    gate_proj,
    up_proj,
    down_proj
});

impl Mlp {
    fn new(builder: &Builder, config: &LlamaConfig) -> Result<Self> {
        let linear = |name, inputs, outputs| {
            Linear::new(&builder.child(name), inputs, outputs, config.mlp_bias)
        };
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            path: builder.path().into(),
            activation_path: builder.child("act_fn").path().into(),
            gate_proj: linear("gate_proj", width, inner)?,
            up_proj: linear("up_proj", width, inner)?,
            down_proj: linear("down_proj", inner, width)?,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let gate = self
            .gate_proj
            .forward(x)?
            .silu()?
            .observe(&self.activation_path)?;
        let hidden = gate.mul(&self.up_proj.forward(x)?)?;
        drop(gate);
        self.down_proj.forward(&hidden)?.observe(&self.path)
    }
}
