//! The generation loop.

use std::hash::{BuildHasher, RandomState};

use anyhow::anyhow;
use serde::Serialize;
use tensorjack::Tensor;
use tensorjack_nn::{CausalLm, KvCache};

use crate::error::{Result, ensure};
use crate::ids::upload_ids;
use crate::sampling::{pick, step_seed};
use crate::tokenizer::{TextStream, Tokenizer};

/// Room is made for at most this many new tokens at first, since a generation may end early.
const RESERVED_TOKENS: usize = 1024;
const MAX_TEMPERATURE: f32 = 1e6;

/// Continues texts and answers messages.
///
/// It keeps its KV cache between calls, so a conversation computes only what each turn adds.
pub struct Generator<'a> {
    model: &'a dyn CausalLm,
    tokenizer: &'a Tokenizer,
    max_tokens: usize,
    temperature: f32,
    seed: Option<u64>,
    cache: KvCache,
    /// The ids in the cache.
    cached: Vec<u32>,
}

impl<'a> Generator<'a> {
    /// One that takes the likeliest token, up to 128 times.
    pub fn new(model: &'a dyn CausalLm, tokenizer: &'a Tokenizer) -> Self {
        Self {
            model,
            tokenizer,
            max_tokens: 128,
            temperature: 0.0,
            seed: None,
            cache: KvCache::default(),
            cached: Vec::new(),
        }
    }

    /// Stops after this many new tokens, if the model has not ended its text before.
    pub fn with_max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Samples at this temperature, which is at most a million. 0 takes the likeliest token.
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self {
            temperature,
            ..self
        }
    }

    /// Makes sampling repeatable. Without it, each generation has a new seed.
    pub fn with_seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Reads `text`, and gives the tokens that continue it.
    pub fn complete(&mut self, text: &str) -> Result<Generation<'_, 'a>> {
        let prompt = self.tokenizer.encode(text, true)?;
        let text = TextStream::new(self.tokenizer, &prompt);
        self.start(prompt, text)
    }

    /// Reads the whole conversation, laid out by [`Tokenizer::chat`], and gives the assistant's next turn.
    pub fn reply(&mut self, messages: &[impl Serialize]) -> Result<Generation<'_, 'a>> {
        let prompt = self
            .tokenizer
            .encode(&self.tokenizer.chat(messages, true)?, false)?;
        self.start(prompt, TextStream::new(self.tokenizer, &[]))
    }

    fn start(&mut self, prompt: Vec<u32>, text: TextStream<'a>) -> Result<Generation<'_, 'a>> {
        let (temperature, context) = (self.temperature, self.model.context_length());
        ensure!(
            (0.0..=MAX_TEMPERATURE).contains(&temperature),
            "the temperature is {temperature}; expected a number from 0 to {MAX_TEMPERATURE}"
        );
        ensure!(
            !prompt.is_empty(),
            "the prompt is empty, and this model needs at least one token to continue"
        );
        ensure!(
            prompt.len() <= context,
            "the prompt is too long: it has {} tokens, and the model's context is {context}",
            prompt.len()
        );
        if self.cached.is_empty() {
            self.cache =
                KvCache::with_capacity(prompt.len() + self.max_tokens.min(RESERVED_TOKENS));
        }
        // The last token is always fed, for its logits.
        let pairs = self.cached.iter().zip(&prompt[..prompt.len() - 1]);
        let shared = pairs.take_while(|(old, new)| old == new).count();
        self.cached.truncate(shared);
        self.cache.truncate(shared);
        let logits = self.feed(&prompt[shared..])?;
        // A device may report a failure only at this read, and what it cached is then spoilt.
        let first_logits: Vec<f32> = logits.to_vec().inspect_err(|_| self.cached.clear())?;
        if let Some(id) = first_logits.iter().position(|logit| !logit.is_finite()) {
            let logit = first_logits[id];
            return Err(
                anyhow!("the logit of token {id} is {logit}; the weights may be damaged").into(),
            );
        }
        Ok(Generation {
            seed: self.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
            is_done: self.max_tokens == 0,
            generator: self,
            prompt,
            first_logits,
            logits,
            text,
            last: None,
            count: 0,
        })
    }

    fn feed(&mut self, ids: &[u32]) -> Result<Tensor> {
        let logits = self
            .model
            .next_logits(&upload_ids(ids, self.model)?, &mut self.cache)?;
        self.cached.extend(ids);
        Ok(logits)
    }
}

/// One new token.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its id. The last may be one of the [end tokens](Tokenizer::end_tokens).
    pub id: u32,
    /// What it adds to the text: nothing for a special token, or for part of a character.
    pub text: String,
}

/// The tokens of one generation, each computed when it is asked for. Drop it to stop early.
///
/// It ends with an end token, at the most tokens, after an error, or with a warning at the end of
/// the model's context.
pub struct Generation<'g, 'a> {
    generator: &'g mut Generator<'a>,
    prompt: Vec<u32>,
    first_logits: Vec<f32>,
    logits: Tensor,
    text: TextStream<'a>,
    seed: u64,
    /// The token that has been given out and not yet fed.
    last: Option<u32>,
    count: usize,
    is_done: bool,
}

impl Generation<'_, '_> {
    /// The ids of the prompt.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// The `count` likeliest first tokens, with their logits, from the highest down.
    pub fn top_logits(&self, count: usize) -> Vec<(u32, f32)> {
        let mut logits: Vec<_> = (0..).zip(self.first_logits.iter().copied()).collect();
        logits.sort_by(|a, b| b.1.total_cmp(&a.1));
        logits.truncate(count);
        logits
    }

    fn step(&mut self) -> Result<Token> {
        let generator = &mut *self.generator;
        if let Some(last) = self.last {
            self.logits = generator.feed(&[last])?;
        }
        let id = pick(
            &self.logits,
            generator.temperature,
            step_seed(self.seed, self.count),
        )?;
        (self.last, self.count) = (Some(id), self.count + 1);
        self.is_done =
            self.count == generator.max_tokens || generator.tokenizer.end_tokens().contains(&id);
        let context = generator.model.context_length();
        if !self.is_done && generator.cache.len() == context {
            tracing::warn!("stopped at the end of the model's context of {context} tokens");
            self.is_done = true;
        }
        let mut text = self.text.push(id)?;
        if self.is_done {
            text += &self.text.held_back()?;
        }
        Ok(Token { id, text })
    }
}

impl Iterator for Generation<'_, '_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.is_done).then(|| {
            self.step().inspect_err(|_| {
                self.is_done = true;
                self.generator.cached.clear();
            })
        })
    }
}
