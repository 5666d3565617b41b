//! The gradient of attention, a block of queries at a time.
//!
//! The weights of all queries are never held at once, and a causal block skips the keys that lie
//! after it.

use super::steps::{block_bytes, widen};
use crate::backend::DeviceKind;
use crate::{DType, Result, Tensor};

/// The most bytes of scores in a block on the host, unless one query alone has more.
const BLOCK_BYTES: usize = 16 << 20;

/// The most queries in a causal block. Smaller blocks skip more keys, and cost more launches.
fn causal_block(kind: DeviceKind) -> usize {
    if kind == DeviceKind::Gpu { 512 } else { 64 }
}

pub(super) fn run(inputs: &[Tensor], causal: bool, scale: f64) -> Result<[Tensor; 3]> {
    let [q, k, v, g] = [0, 1, 2, 3].map(|position| widen(&inputs[position]));
    let (q, k, v, g) = (q?, k?, v?, g?);
    if g.numel() == 0 || k.size(2)? == 0 {
        return Ok([q.zeros_like()?, k.zeros_like()?, v.zeros_like()?]);
    }
    let attention = Attention {
        q: q.mul(scale)?,
        k,
        v,
        mask: inputs.get(4),
        causal,
    };
    let [mut by_q, by_k, by_v] = attention.gradients(&g)?;
    by_q.mul_assign(scale)?;
    Ok([by_q, by_k, by_v])
}

struct Attention<'a> {
    /// Already scaled.
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Option<&'a Tensor>,
    causal: bool,
}

impl Attention<'_> {
    fn gradients(&self, g: &Tensor) -> Result<[Tensor; 3]> {
        let [batch, heads, queries, width] = self.q.sizes()?;
        let [_, key_heads, keys, _] = self.k.sizes()?;
        let bytes = block_bytes(g.device(), BLOCK_BYTES);
        let fitting = (bytes / (batch * heads * g.dtype().size()) / keys).max(1);
        let block = if self.causal {
            fitting.min(causal_block(g.device().info().kind()))
        } else {
            fitting
        };

        // Those of keys and values are summed transposed, so that the large matrices of scores are
        // multiplied as they lie.
        let transposed_zeros =
            |x: &Tensor| Tensor::zeros([batch, key_heads, x.size(3)?, keys], g.dtype(), g.device());
        let (mut by_k, mut by_v) = (transposed_zeros(&self.k)?, transposed_zeros(&self.v)?);
        let mut by_q = self.q.zeros_like()?;
        for start in (0..queries).step_by(block) {
            let length = block.min(queries - start);
            let seen = if self.causal {
                (start + length + keys).saturating_sub(queries)
            } else {
                keys
            };
            if seen == 0 {
                continue;
            }
            // The queries that share a key head become rows of one matrix, so keys are never repeated.
            let rows = |x: &Tensor| {
                x.narrow(2, start, length)?.reshape([
                    batch,
                    key_heads,
                    heads / key_heads * length,
                    x.size(3)?,
                ])
            };
            let (q, g) = (rows(&self.q)?, rows(g)?);
            let (k, v) = (self.k.narrow(2, 0, seen)?, self.v.narrow(2, 0, seen)?);
            let scores = q.matmul(&k.transpose(2, 3)?)?;
            let weights = self
                .weights(scores.reshape([batch, heads, length, seen])?, start)?
                .reshape(scores.shape())?;
            drop(scores);

            let mut by_scores = g.matmul(&v.transpose(2, 3)?)?;
            by_scores.sub_assign(&by_scores.mul(&weights)?.sum([3], true)?)?;
            by_scores.mul_assign(&weights)?;
            by_q.slice_assign(
                &by_scores
                    .matmul(&k)?
                    .reshape([batch, heads, length, width])?,
                2,
                start,
            )?;
            add_to_first_keys(&mut by_k, q.transpose(2, 3)?.matmul(&by_scores)?)?;
            add_to_first_keys(&mut by_v, g.transpose(2, 3)?.matmul(&weights)?)?;
        }
        Ok([by_q, by_k.transpose(2, 3)?, by_v.transpose(2, 3)?])
    }

    /// The softmax of the masked scores of the queries from `start`, over the first keys.
    fn weights(&self, mut scores: Tensor, start: usize) -> Result<Tensor> {
        let [batch, heads, length, seen] = scores.sizes()?;
        let (queries, keys) = (self.q.size(2)?, self.k.size(2)?);
        if let Some(mask) = self.mask {
            let mask = mask
                .expand([batch, heads, queries, keys])?
                .narrow(2, start, length)?
                .narrow(3, 0, seen)?;
            scores = match mask.dtype() {
                DType::Bool => scores.masked_fill(&mask.logical_not()?, f64::NEG_INFINITY)?,
                _ => scores.add(&widen(&mask)?)?,
            };
        }
        if self.causal {
            // The block's last query lines up with the last key that is seen.
            let range =
                |from: i64, to: usize| Tensor::arange(from, to, 1, DType::I32, scores.device());
            let own_key = range(seen as i64 - length as i64, seen)?.unsqueeze(1)?;
            scores = scores.masked_fill(&range(0, seen)?.gt(&own_key)?, f64::NEG_INFINITY)?;
        }
        let weights = scores.softmax(3)?;
        if self.mask.is_none() && (!self.causal || seen >= length) {
            return Ok(weights);
        }
        let blind = scores.amax([3], true)?.eq(f64::NEG_INFINITY)?;
        weights.masked_fill(&blind, 0)
    }
}

fn add_to_first_keys(total: &mut Tensor, mut part: Tensor) -> Result<()> {
    part.add_assign(&total.narrow(3, 0, part.size(3)?)?)?;
    total.slice_assign(&part, 3, 0)
}
