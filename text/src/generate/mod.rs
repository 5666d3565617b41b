//! The generation loop.

mod batch;
mod sampling;
mod sequence;
mod stop;

use anyhow::anyhow;
pub use batch::Batch;
use sampling::Sampling;
use sequence::Sequence;
use serde::Serialize;
use tensorjack::Tensor;
use tensorjack_nn::{CausalLm, KvCache};

use crate::error::{Result, ensure};
use crate::ids::upload_ids;
use crate::tokenizer::{TextStream, Tokenizer};

/// Room is made for at most this many new tokens at first, since a generation may end early.
const RESERVED_TOKENS: usize = 1024;
/// Progress through a prompt is reported after this many tokens.
const PIECE: usize = 512;

type Progress<'a> = Box<dyn Fn(usize, usize) + Send + Sync + 'a>;

/// Continues texts and answers messages.
///
/// It keeps its KV cache between calls, so a conversation computes only what each turn adds.
/// The settings of sampling apply as in `transformers`, in the order of their methods here.
pub struct Generator<'a> {
    setup: Setup<'a>,
    cache: KvCache,
    /// The ids in the cache.
    cached: Vec<u32>,
}

/// All that stays the same from one generation to the next.
struct Setup<'a> {
    model: &'a dyn CausalLm,
    tokenizer: &'a Tokenizer,
    max_tokens: usize,
    sampling: Sampling,
    stops: Vec<String>,
    progress: Progress<'a>,
}

impl<'a> Generator<'a> {
    /// One that takes the likeliest token, up to 128 times.
    pub fn new(model: &'a dyn CausalLm, tokenizer: &'a Tokenizer) -> Self {
        let setup = Setup {
            model,
            tokenizer,
            max_tokens: 128,
            sampling: Sampling::default(),
            stops: Vec::new(),
            progress: Box::new(|_, _| {}),
        };
        Self {
            setup,
            cache: KvCache::default(),
            cached: Vec::new(),
        }
    }

    /// Stops after this many new tokens, if the model has not ended its text before.
    pub fn with_max_tokens(mut self, max_tokens: usize) -> Self {
        self.setup.max_tokens = max_tokens;
        self
    }

    /// Makes tokens of the prompt and of the text so far less likely: their logits are divided by
    /// `penalty`, or multiplied if negative. 1 changes nothing.
    pub fn with_repetition_penalty(mut self, penalty: f32) -> Self {
        self.setup.sampling.repetition_penalty = penalty;
        self
    }

    /// Samples at this temperature, which is at most a million. 0 takes the likeliest token.
    pub fn with_temperature(mut self, temperature: f32) -> Self {
        self.setup.sampling.temperature = temperature;
        self
    }

    /// Samples from the `k` likeliest tokens. 0 takes all.
    pub fn with_top_k(mut self, k: usize) -> Self {
        self.setup.sampling.top_k = k;
        self
    }

    /// Samples from the fewest likeliest tokens whose probabilities reach `p`. 1 takes all.
    pub fn with_top_p(mut self, p: f32) -> Self {
        self.setup.sampling.top_p = p;
        self
    }

    /// Samples from the tokens that are at least `p` times as likely as the likeliest. 0 takes all.
    pub fn with_min_p(mut self, p: f32) -> Self {
        self.setup.sampling.min_p = p;
        self
    }

    /// Makes sampling repeatable. Without it, each generation has a new seed.
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.setup.sampling.seed = Some(seed);
        self
    }

    /// Also stops where the new text has `stop`, which is left out of it. Call it once for each.
    pub fn with_stop(mut self, stop: impl Into<String>) -> Self {
        self.setup.stops.push(stop.into());
        self
    }

    /// Calls `progress` with how many of a prompt's tokens have been read, and how many it has:
    /// first with those that the cache already holds, and then after each 512.
    pub fn with_progress(mut self, progress: impl Fn(usize, usize) + Send + Sync + 'a) -> Self {
        self.setup.progress = Box::new(progress);
        self
    }

    /// Reads `text`, and gives the tokens that continue it.
    pub fn complete(&mut self, text: &str) -> Result<Generation<'_, 'a>> {
        self.start(self.setup.text_prompt(text)?)
    }

    /// Reads the whole conversation, laid out by [`Tokenizer::chat`], and gives the assistant's next turn.
    pub fn reply(&mut self, messages: &[impl Serialize]) -> Result<Generation<'_, 'a>> {
        self.start(self.setup.chat_prompt(messages)?)
    }

    /// [`complete`](Self::complete) for several texts of any lengths, which are decoded together.
    pub fn complete_batch(&self, texts: &[impl AsRef<str>]) -> Result<Batch<'_, 'a>> {
        let prompts = texts.iter().map(|it| self.setup.text_prompt(it.as_ref()));
        Batch::new(&self.setup, prompts)
    }

    /// [`reply`](Self::reply) for several conversations, which are decoded together.
    pub fn reply_batch<M: Serialize>(&self, chats: &[impl AsRef<[M]>]) -> Result<Batch<'_, 'a>> {
        let prompts = chats.iter().map(|it| self.setup.chat_prompt(it.as_ref()));
        Batch::new(&self.setup, prompts)
    }

    fn start(&mut self, prompt: Prompt<'a>) -> Result<Generation<'_, 'a>> {
        // The last token is always fed, for its logits.
        let pairs = self.cached.iter().zip(&prompt.ids[..prompt.ids.len() - 1]);
        let shared = pairs.take_while(|(old, new)| old == new).count();
        if shared == 0 || !self.cache.can_truncate(shared) {
            self.cache = self.setup.cache_for(&prompt);
        }
        self.cache.truncate(shared);
        // After a failure, what the device cached is spoilt.
        self.cached.clear();
        let sequence = self.setup.read(prompt, &mut self.cache)?;
        self.cached.extend(sequence.prompt());
        Ok(Generation {
            generator: self,
            sequence,
        })
    }
}

/// Ids that the model can take, and the text that new tokens continue.
struct Prompt<'a> {
    ids: Vec<u32>,
    text: TextStream<'a>,
}

impl<'a> Setup<'a> {
    fn text_prompt(&self, text: &str) -> Result<Prompt<'a>> {
        let ids = self.checked(self.tokenizer.encode(text, true)?)?;
        let text = TextStream::new(self.tokenizer, &ids);
        Ok(Prompt { ids, text })
    }

    fn chat_prompt(&self, messages: &[impl Serialize]) -> Result<Prompt<'a>> {
        let text = self.tokenizer.chat(messages, true)?;
        Ok(Prompt {
            ids: self.checked(self.tokenizer.encode(&text, false)?)?,
            text: TextStream::new(self.tokenizer, &[]),
        })
    }

    fn checked(&self, prompt: Vec<u32>) -> Result<Vec<u32>> {
        let context = self.model.context_length();
        self.sampling.check()?;
        ensure!(
            !self.stops.contains(&String::new()),
            "a stop string is empty"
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
        Ok(prompt)
    }

    fn cache_for(&self, prompt: &Prompt<'_>) -> KvCache {
        KvCache::with_capacity(prompt.ids.len() + self.max_tokens.min(RESERVED_TOKENS))
    }

    /// Feeds what `cache` lacks of the prompt.
    fn read(&self, prompt: Prompt<'a>, cache: &mut KvCache) -> Result<Sequence<'a>> {
        let total = prompt.ids.len();
        (self.progress)(cache.len(), total);
        loop {
            let logits = self.feed(
                &prompt.ids[cache.len()..total.min(cache.len() + PIECE)],
                cache,
            )?;
            let values: Vec<f32> = logits.to_vec()?;
            (self.progress)(cache.len(), total);
            if let Some(id) = values.iter().position(|logit| !logit.is_finite()) {
                let logit = values[id];
                let problem =
                    anyhow!("the logit of token {id} is {logit}; the weights may be damaged");
                return Err(problem.into());
            }
            if cache.len() == total {
                return Ok(Sequence::new(self, prompt, logits, values));
            }
        }
    }

    fn feed(&self, ids: &[u32], cache: &mut KvCache) -> Result<Tensor> {
        let before = cache.len();
        let logits = self
            .model
            .next_logits(&upload_ids(ids, self.model)?, cache)?;
        ensure!(
            cache.len() == before + ids.len(),
            "the model did not add its ids to the cache"
        );
        Ok(logits)
    }
}

/// One new token.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// Its id. The last may be one of the [end tokens](Tokenizer::end_tokens).
    pub id: u32,
    /// What it adds to the text: nothing for a special token. Part of a character, and what could
    /// begin a stop string, comes with a later token.
    pub text: String,
}

/// The tokens of one generation, each computed when it is asked for. Drop it to stop early.
///
/// It ends with an end token or a stop string, at the most tokens, after an error, or with a
/// warning at the end of the model's context.
pub struct Generation<'g, 'a> {
    generator: &'g mut Generator<'a>,
    sequence: Sequence<'a>,
}

impl Generation<'_, '_> {
    /// The ids of the prompt.
    pub fn prompt(&self) -> &[u32] {
        self.sequence.prompt()
    }

    /// The `count` likeliest first tokens, with their logits, from the highest down.
    pub fn top_logits(&self, count: usize) -> Vec<(u32, f32)> {
        self.sequence.top_logits(count)
    }

    fn step(&mut self) -> Result<Token> {
        let Generator {
            setup,
            cache,
            cached,
        } = &mut *self.generator;
        if let Some(last) = self.sequence.last() {
            self.sequence.logits = setup.feed(&[last], cache)?;
            cached.push(last);
        }
        let id = self.sequence.pick(setup)?.item()?;
        self.sequence.push(setup, id)
    }
}

impl Iterator for Generation<'_, '_> {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.sequence.is_done).then(|| {
            self.step().inspect_err(|_| {
                self.sequence.is_done = true;
                self.generator.cached.clear();
            })
        })
    }
}
