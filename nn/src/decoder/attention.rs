//! A layer's self-attention.

use std::ops::Range;

use tensorjack::{AttentionOptions, DType, Result, Tensor};

use super::config::DecoderConfig;
use super::family::Family;
use super::parts::{Norm, is_captured, observe_if_named, projection, soft_cap};
use crate::placed::{Split, share};
use crate::{Builder, KvCache, Linear, impl_module};

/// Capped scores are tensors of their own, so they are made about this many at a time.
const SCORES_AT_ONCE: usize = 1 << 22;

/// The cosines and sines of the positions being fed.
pub(super) type Tables = (Tensor, Tensor);

#[derive(Debug)]
pub(super) struct Attention {
    path: String,
    dropout_path: Option<String>,
    /// For the queries, the keys and the values, or one for all three.
    inputs: Vec<Linear>,
    output: Linear,
    /// For the queries and the keys, or none.
    head_norms: Vec<Norm>,
    /// Only observations show on which side of the transpose the norms are.
    norms_after_transpose: bool,
    /// Of the queries, the keys and the values.
    head_counts: [usize; 3],
    /// Those that this rank attends with.
    own_heads: [Range<usize>; 3],
    /// Of what the queries' heads give, over ranks.
    split: Option<Split>,
    head_dim: usize,
    layer: usize,
    window: Option<usize>,
    scale: f64,
    cap: Option<f64>,
}
impl_module!(Attention {
    inputs,
    output,
    head_norms
});

/// A rank's heads of the queries, the keys and the values. Queries go with their keys, and with more
/// ranks than keys, several ranks have the same one.
fn heads_of(config: &DecoderConfig, rank: usize, size: usize) -> [Range<usize>; 3] {
    let (count, group) = (config.key_heads, config.heads / config.key_heads);
    let (queries, keys) = if size <= count {
        let keys = share(count, rank, size);
        (keys.start * group..keys.end * group, keys)
    } else {
        let key = ((rank + 1) * count - 1) / size;
        let sharers = share(size, key, count);
        let own = share(group, rank - sharers.start, sharers.len());
        (key * group + own.start..key * group + own.end, key..key + 1)
    };
    [queries, keys.clone(), keys]
}

impl Attention {
    pub(super) fn new(builder: &Builder, config: &DecoderConfig, layer: usize) -> Result<Self> {
        let (family, head_dim) = (config.family, config.head_dim);
        let (names, hidden) = (&family.names().attention, config.hidden_size);
        let head_counts = [config.heads, config.key_heads, config.key_heads];
        let widths = head_counts.map(|it| it * head_dim);
        let (rank, size) = builder.ranks().map_or((0, 1), |it| (it.rank(), it.size()));
        let rows = |rank, part: usize, top: usize| {
            let heads = &heads_of(config, rank, size)[part];
            top + heads.start * head_dim..top + heads.end * head_dim
        };
        let inputs = names.inputs.iter().enumerate().map(|(index, name)| {
            let parts = if names.inputs.len() == 1 {
                0..3
            } else {
                index..index + 1
            };
            let top = |part: usize| widths[parts.start..part].iter().sum();
            let builder = builder.child(name).with_runs(|rank| {
                parts
                    .clone()
                    .map(|part| rows(rank, part, top(part)))
                    .collect()
            });
            projection(builder, config, [hidden, top(parts.end)], config.qkv_bias)
        });
        let head_norms = ["q_norm", "k_norm"].into_iter();
        let head_norms = head_norms.filter(|_| family.has_head_norms());
        let depth = if config.scales_by_depth { layer + 1 } else { 1 };
        Ok(Self {
            path: builder.path().into(),
            dropout_path: names
                .inner_dropout
                .map(|it| builder.child(it).path().into()),
            inputs: inputs.collect::<Result<_>>()?,
            output: projection(
                builder.child(names.output),
                config,
                [widths[0], hidden],
                config.output_bias,
            )?,
            head_norms: head_norms
                .map(|name| Norm::new(&builder.child(name), config, head_dim))
                .collect::<Result<_>>()?,
            norms_after_transpose: family == Family::Gemma3,
            head_counts,
            own_heads: heads_of(config, rank, size),
            split: builder
                .ranks()
                .map(|ranks| Split::new(ranks, |rank| vec![rows(rank, 0, 0)])),
            head_dim,
            layer,
            window: config.window.filter(|_| config.sliding[layer]),
            scale: config.attention_scale / depth as f64,
            cap: config.attention_cap,
        })
    }

    pub(super) fn forward(
        &self,
        x: &Tensor,
        rope: Option<&Tables>,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let [mut q, mut k, v] = if self.split.is_some() && is_captured(x) {
            let all = self.heads(x, self.head_counts, Linear::forward)?;
            let own = |part: usize| {
                all[part].narrow(1, self.own_heads[part].start, self.own_heads[part].len())
            };
            [own(0)?, own(1)?, own(2)?]
        } else {
            self.heads(
                x,
                self.own_heads.each_ref().map(Range::len),
                Linear::forward_own,
            )?
        };
        if let Some(tables) = rope {
            (q, k) = (self.rotate(&q, tables)?, self.rotate(&k, tables)?);
        }
        let heads = cache.attend(
            self.layer,
            self.window,
            [&q, &k, &v],
            |q, k, v| match self.cap {
                Some(cap) => self.attend_with_cap(q, k, v, cap),
                None => self.attend(q, k, v),
            },
        )?;
        let mut flat = heads.transpose(1, 2)?.flatten(2, 3)?;
        if let Some(split) = &self.split {
            flat = split.gather(&flat)?;
        }
        let output = self.output.forward(&flat)?;
        observe_if_named(output, self.dropout_path.as_deref())?.observe(&self.path)
    }

    /// The queries, keys and values, as `[batch, heads, positions, width]`.
    fn heads(
        &self,
        x: &Tensor,
        counts: [usize; 3],
        project: fn(&Linear, &Tensor) -> Result<Tensor>,
    ) -> Result<[Tensor; 3]> {
        let [batch, positions, _] = x.sizes()?;
        let fused = match &self.inputs[..] {
            [fused] => project(fused, x)?.split(counts.map(|it| it * self.head_dim), 2)?,
            _ => Vec::new(),
        };
        let heads = |index: usize| {
            let flat = match fused.get(index) {
                Some(part) => part.clone(),
                None => project(&self.inputs[index], x)?,
            };
            let heads = flat.reshape([batch, positions, counts[index], self.head_dim])?;
            match self.head_norms.get(index) {
                Some(norm) if self.norms_after_transpose => norm.forward(&heads.transpose(1, 2)?),
                Some(norm) => norm.forward(&heads)?.transpose(1, 2),
                None => heads.transpose(1, 2),
            }
        };
        Ok([heads(0)?, heads(1)?, heads(2)?])
    }

    fn rotate(&self, x: &Tensor, (cos, sin): &Tables) -> Result<Tensor> {
        let rotated = 2 * cos.size(-1)?;
        if rotated == self.head_dim {
            return x.rope(cos, sin, false);
        }
        let rest = x.narrow(3, rotated, self.head_dim - rotated)?;
        Tensor::cat(&[x.narrow(3, 0, rotated)?.rope(cos, sin, false)?, rest], 3)
    }

    fn attend(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let options = AttentionOptions::new()
            .with_causal(true)
            .with_scale(self.scale);
        match self.window {
            Some(window) if k.size(2)? > window => {
                q.attention(k, v, options.with_mask(&self.seen(q, k.size(2)?)?))
            }
            _ => q.attention(k, v, options),
        }
    }

    /// Which of `keys` each query sees, where the last of both are one position.
    fn seen(&self, q: &Tensor, keys: usize) -> Result<Tensor> {
        let queries = q.size(2)?;
        let past = (keys - queries) as i64;
        let causal = Tensor::ones([queries, keys], DType::Bool, q.device())?.tril(past)?;
        match self.window {
            Some(window) => causal.triu(past + 1 - window as i64),
            None => Ok(causal),
        }
    }

    fn attend_with_cap(&self, q: &Tensor, k: &Tensor, v: &Tensor, cap: f64) -> Result<Tensor> {
        let ([batch, heads, queries, width], [_, key_heads, keys, _]) = (q.sizes()?, k.sizes()?);
        let (k, v) = (k.cast(DType::F32)?, v.cast(DType::F32)?);
        let step = (SCORES_AT_ONCE / (batch * heads * keys)).max(1);
        let blocks = (0..queries).step_by(step).map(|start| {
            let count = step.min(queries - start);
            let end = keys - queries + start + count;
            let first = self
                .window
                .map_or(0, |it| (end - count + 1).saturating_sub(it));
            let seen = |all: &Tensor| all.narrow(2, first, end - first);
            let q = q.narrow(2, start, count)?;
            // The heads that share keys become rows of one product.
            let grouped = [batch, key_heads, heads / key_heads * count];
            let rows = q
                .cast(DType::F32)?
                .reshape([&grouped[..], &[width]].concat())?;
            let scores = rows.matmul(&seen(&k)?.transpose(2, 3)?)?.mul(self.scale)?;
            let mut scores = soft_cap(&scores, cap)?.reshape([batch, heads, count, end - first])?;
            if count > 1 {
                let hidden = self.seen(&q, end - first)?.logical_not()?;
                scores = scores.masked_fill(&hidden, f32::NEG_INFINITY)?;
            }
            let weights = scores
                .softmax(-1)?
                .reshape([&grouped[..], &[end - first]].concat())?;
            weights
                .matmul(&seen(&v)?)?
                .reshape([batch, heads, count, width])
        });
        Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, 2)?.cast(q.dtype())
    }
}
