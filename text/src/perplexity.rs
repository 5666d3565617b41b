//! How well a model predicts a text.

use tensorjack_nn::CausalLm;

use crate::error::{Result, ensure};
use crate::ids::{upload_ids, window_len};
use crate::tokenizer::Tokenizer;

const DEFAULT_CONTEXT: usize = 512;

/// A model's score on a text.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Perplexity {
    /// The exponential of the mean loss of a token.
    pub perplexity: f64,
    /// How many were scored: all but the first of each window.
    pub tokens: usize,
    /// How many windows the text has.
    pub windows: usize,
    /// The most tokens in a window.
    pub context: usize,
}

impl Perplexity {
    /// Scores `text` in windows of `context` tokens that do not overlap. The default is 512, or the
    /// model's context if that is less. `progress` gets the score so far after each window.
    pub fn measure(
        model: &dyn CausalLm,
        tokenizer: &Tokenizer,
        text: &str,
        context: Option<usize>,
        mut progress: impl FnMut(&Self),
    ) -> Result<Self> {
        let context = window_len(context, DEFAULT_CONTEXT, model)?;
        ensure!(
            context >= 2,
            "a context of {context} is too short: scoring needs two tokens"
        );
        let windows = windows(text, tokenizer, context)?;
        ensure!(
            !windows.is_empty(),
            "the text is empty or too short: scoring needs two tokens"
        );
        let mut score = Self {
            perplexity: f64::NAN,
            tokens: 0,
            windows: windows.len(),
            context,
        };
        let mut loss = 0.0;
        for (number, window) in (1..).zip(&windows) {
            loss += summed_loss(model, window)?;
            ensure!(
                loss.is_finite(),
                "the loss is {loss} in window {number}; the weights may be damaged"
            );
            score.tokens += window.len() - 1;
            score.perplexity = (loss / score.tokens as f64).exp();
            progress(&score);
        }
        Ok(score)
    }
}

/// A model that expects a token at the start of a text gets it at the start of every window.
fn windows(text: &str, tokenizer: &Tokenizer, context: usize) -> Result<Vec<Vec<u32>>> {
    let begin = tokenizer.added_begin_token()?;
    let ids = tokenizer.encode(text, false)?;
    let windows = ids
        .chunks(context - begin.iter().len())
        .map(|ids| [begin.as_slice(), ids].concat());
    Ok(windows.filter(|window| window.len() > 1).collect())
}

/// The negative log-likelihood of every token but the first, given those before it.
fn summed_loss(model: &dyn CausalLm, window: &[u32]) -> Result<f64> {
    let (ids, scored) = (upload_ids(window, model)?, window.len() - 1);
    let targets: Vec<_> = window[1..].iter().copied().map(Some).collect();
    let mean: f32 = model.loss(&ids.narrow(1, 0, scored)?, &targets)?.item()?;
    Ok(f64::from(mean) * scored as f64)
}
