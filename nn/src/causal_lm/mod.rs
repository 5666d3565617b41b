//! What language models have in common.

mod cache;
mod layer_cache;
mod loss;
mod rotary;

pub use cache::KvCache;
pub use rotary::Rotary;
use tensorjack::{CoreError, Device, Result, Tensor};

use crate::Module;

/// A prompt is fed this many positions at a time, which bounds the memory for activations.
const CHUNK: usize = 512;

/// A model that predicts each token from those before it.
///
/// Implement the first five methods, and `tensorjack-text` generates, scores and fine-tunes with it.
pub trait CausalLm: Module + Send + Sync {
    /// How many token ids there are.
    fn vocab_size(&self) -> usize;

    /// The most positions that the model takes.
    fn context_length(&self) -> usize;

    /// The device that holds the parameters.
    fn device(&self) -> &Device;

    /// Runs the layers: `[batch, positions]` of ids to `[batch, positions, hidden]`.
    ///
    /// The ids follow the positions in `cache`, which may differ by row. So take positions from
    /// [`KvCache::rotary`] or [`KvCache::positions`], and attend through [`KvCache::attend`].
    ///
    /// This is for the methods below to call. They check the ids, and move the cache on.
    fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor>;

    /// The output layer: `[..., hidden]` to `[..., vocabulary]` of `f32`.
    fn logits(&self, hidden: &Tensor) -> Result<Tensor>;

    /// The states of a whole text, as `[batch, positions, hidden]`. It keeps no keys or values.
    ///
    /// Logits are large. Pass a few rows at a time to [`logits`](Self::logits) to bound them.
    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        let positions = check_ids(ids, 0, self.context_length())?;
        self.decode(ids, &mut KvCache::pass_through(positions))
    }

    /// The logits at every position: `[batch, positions]` of ids to `[batch, positions, vocabulary]`.
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.logits(&self.hidden_states(ids)?)
    }

    /// Appends `ids` of `[batch, positions]` to `cache`, and gives the logits of the token that
    /// follows them, as `[batch, vocabulary]`. On an error the cache keeps its length.
    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        feed(
            ids,
            cache,
            self.context_length(),
            |ids, cache| self.decode(ids, cache),
            |last| self.logits(last),
        )
    }

    /// [`next_logits`](Self::next_logits) for texts of unequal lengths: row `i` of `ids` is appended
    /// to `caches[i]`. The weights are read once for all, and no row is padded.
    fn next_logits_batch(&self, ids: &Tensor, caches: &mut [&mut KvCache]) -> Result<Tensor> {
        if caches.is_empty() || ids.shape().first() != Some(&caches.len()) {
            let (count, shape) = (caches.len(), ids.shape());
            let problem =
                format!("expected a row of ids for each of {count} caches, got {shape:?}");
            return Err(CoreError::invalid_argument("decode", problem));
        }
        KvCache::joined(caches, |cache| self.next_logits(ids, cache))
    }

    /// The mean cross-entropy of what should follow each of `ids`, which are `[batch, positions]`.
    ///
    /// `targets` has an entry for each id in row-major order. `None` leaves a position out, as for
    /// a prompt or for padding on the right. Logits are computed for the others alone, in chunks.
    fn loss(&self, ids: &Tensor, targets: &[Option<u32>]) -> Result<Tensor> {
        let hidden = || self.hidden_states(ids);
        let logits = |hidden: &Tensor| self.logits(hidden);
        loss::chunked(
            ids,
            targets,
            self.vocab_size(),
            self.device(),
            hidden,
            logits,
        )
    }

    /// Has training keep only each layer's input, and compute the rest again in the backward pass.
    /// The gradients are the same. Implement it with `tensorjack_autodiff::checkpoint`.
    #[doc(alias = "gradient_checkpointing")]
    fn checkpoint_activations(&mut self) -> Result<()> {
        Err(CoreError::not_implemented(
            "activation checkpointing in this model",
        ))
    }
}

impl Module for Box<dyn CausalLm> {
    fn children(&self) -> Vec<&dyn Module> {
        vec![&**self]
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        vec![&mut **self]
    }
}

impl CausalLm for Box<dyn CausalLm> {
    fn vocab_size(&self) -> usize {
        (**self).vocab_size()
    }

    fn context_length(&self) -> usize {
        (**self).context_length()
    }

    fn device(&self) -> &Device {
        (**self).device()
    }

    fn decode(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        (**self).decode(ids, cache)
    }

    fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        (**self).logits(hidden)
    }

    fn hidden_states(&self, ids: &Tensor) -> Result<Tensor> {
        (**self).hidden_states(ids)
    }

    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        (**self).forward(ids)
    }

    fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        (**self).next_logits(ids, cache)
    }

    fn loss(&self, ids: &Tensor, targets: &[Option<u32>]) -> Result<Tensor> {
        (**self).loss(ids, targets)
    }

    fn checkpoint_activations(&mut self) -> Result<()> {
        (**self).checkpoint_activations()
    }
}

/// Runs `layers` on each chunk of `ids`, and `head` on the state of the last position.
pub(crate) fn feed(
    ids: &Tensor,
    cache: &mut KvCache,
    context: usize,
    layers: impl Fn(&Tensor, &mut KvCache) -> Result<Tensor>,
    head: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let positions = check_ids(ids, cache.len(), context)?;
    let run = |ids: &Tensor, cache: &mut KvCache| {
        let positions = ids.size(1)?;
        let mut chunk = |start: usize| {
            let ids = ids.narrow(1, start, CHUNK.min(positions - start))?;
            let states = layers(&ids, cache)?;
            cache.advance(&ids)?;
            states.narrow(1, ids.size(1)? - 1, 1)
        };
        let mut starts = (CHUNK..positions).step_by(CHUNK);
        starts.try_fold(chunk(0)?, |_, start| chunk(start))
    };
    cache.prepare(positions, context, |ids, fresh| run(ids, fresh).map(drop))?;
    let lens: Vec<_> = cache.lens().collect();
    run(ids, cache)
        .and_then(|last| head(&last)?.squeeze(1))
        .inspect_err(|_| cache.rewind(&lens))
}

/// Gives the number of positions.
fn check_ids(ids: &Tensor, past: usize, context: usize) -> Result<usize> {
    let problem = match *ids.shape() {
        [_, positions] if past + positions > context => format!(
            "{} tokens are more than the model's context of {context}",
            past + positions
        ),
        [_, positions] if ids.numel() > 0 => return Ok(positions),
        _ => format!(
            "expected ids of [batch, positions] that are not empty, got {:?}",
            ids.shape()
        ),
    };
    Err(CoreError::invalid_argument("decode", problem))
}
