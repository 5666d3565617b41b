//! One text as it grows.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};

use tensorjack::Tensor;

use super::sampling::step_seed;
use super::stop::StopFilter;
use super::{Prompt, Setup, Token};
use crate::error::Result;
use crate::tokenizer::TextStream;

pub(super) struct Sequence<'a> {
    /// Those of the next token, as `[1, vocabulary]`.
    pub(super) logits: Tensor,
    pub(super) is_done: bool,
    prompt: Vec<u32>,
    first_logits: Vec<f32>,
    new: Vec<u32>,
    /// Every id of the prompt and of what is new.
    seen: BTreeSet<u32>,
    text: TextStream<'a>,
    stop: StopFilter,
    seed: u64,
}

impl<'a> Sequence<'a> {
    pub(super) fn new(
        setup: &Setup<'a>,
        prompt: Prompt<'a>,
        logits: Tensor,
        values: Vec<f32>,
    ) -> Self {
        Self {
            logits,
            is_done: setup.max_tokens == 0,
            seen: prompt.ids.iter().copied().collect(),
            prompt: prompt.ids,
            first_logits: values,
            new: Vec::new(),
            text: prompt.text,
            stop: StopFilter::default(),
            seed: (setup.sampling.seed).unwrap_or_else(|| RandomState::new().hash_one(())),
        }
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// The token that has been given out and not yet fed.
    pub(super) fn last(&self) -> Option<u32> {
        self.new.last().copied()
    }

    pub(super) fn top_logits(&self, count: usize) -> Vec<(u32, f32)> {
        let mut logits: Vec<_> = (0..).zip(self.first_logits.iter().copied()).collect();
        logits.sort_by(|a, b| b.1.total_cmp(&a.1));
        logits.truncate(count);
        logits
    }

    /// The next id, still on the device.
    pub(super) fn pick(&self, setup: &Setup<'_>) -> Result<Tensor> {
        let seed = step_seed(self.seed, self.new.len());
        Ok(setup.sampling.pick(&self.logits, &self.seen, seed)?)
    }

    pub(super) fn push(&mut self, setup: &Setup<'_>, id: u32) -> Result<Token> {
        self.new.push(id);
        self.seen.insert(id);
        let is_ended =
            self.new.len() == setup.max_tokens || setup.tokenizer.end_tokens().contains(&id);
        let context = setup.model.context_length();
        let is_last = is_ended || self.prompt.len() + self.new.len() > context;
        let mut text = self.text.push(id)?;
        if is_last {
            text += &self.text.held_back()?;
        }
        let (text, is_stopped) = self.stop.push(&text, &setup.stops, is_last);
        if is_last && !is_ended && !is_stopped {
            tracing::warn!("stopped at the end of the model's context of {context} tokens");
        }
        self.is_done = is_last || is_stopped;
        Ok(Token { id, text })
    }
}
