//! Tokens cut into examples, and examples put into batches.

use tensorjack::{Device, Result, Tensor};
use tensorjack_nn::CausalLm;
use tensorjack_train::Score;

/// A run of tokens that the model reads at once.
#[derive(Clone)]
pub struct Example {
    pub ids: Vec<u32>,
    /// The token that follows each id, where it is to be learned.
    pub targets: Vec<Option<u32>>,
}

/// A text of any length, and which of its tokens are to be learned.
pub struct Tokens {
    pub ids: Vec<u32>,
    pub learned: Vec<bool>,
}

impl Tokens {
    pub fn learned_from(ids: Vec<u32>, start: usize) -> Self {
        Self {
            learned: (0..ids.len()).map(|position| position >= start).collect(),
            ids,
        }
    }

    /// The windows that have something to learn.
    pub fn windows(&self, context: usize) -> Vec<Example> {
        let targets: Vec<_> = self
            .ids
            .iter()
            .zip(&self.learned)
            .skip(1)
            .map(|(&id, learned)| learned.then_some(id))
            .collect();
        let windows = self.ids.chunks(context).zip(targets.chunks(context));
        let useful = windows.filter(|(_, targets)| targets.iter().any(Option::is_some));
        useful
            .map(|(ids, targets)| Example {
                ids: ids[..targets.len()].into(),
                targets: targets.into(),
            })
            .collect()
    }
}

/// Examples side by side, padded on the right, where causal attention keeps padding from mattering.
pub struct Batch {
    ids: Tensor,
    targets: Vec<Option<u32>>,
}

impl Batch {
    pub fn new(examples: &[Example], device: &Device) -> Result<Self> {
        let width = examples
            .iter()
            .map(|example| example.ids.len())
            .max()
            .unwrap_or(0);
        let (mut ids, mut targets) = (Vec::<u32>::new(), Vec::new());
        for (rows, example) in (1..).zip(examples) {
            ids.extend(&example.ids);
            ids.resize(rows * width, 0);
            targets.extend(&example.targets);
            targets.resize(rows * width, None);
        }
        Ok(Self {
            ids: Tensor::from_vec(ids, [examples.len(), width], device)?,
            targets,
        })
    }

    pub fn score(&self, model: &dyn CausalLm) -> Result<Score> {
        let learned = self.targets.iter().flatten().count();
        Ok(Score::new(model.loss(&self.ids, &self.targets)?, learned))
    }
}

/// Where a text's tokens leave those of its beginning. A token may span the boundary.
pub fn shared_len(whole: &[u32], beginning: &[u32]) -> usize {
    whole
        .iter()
        .zip(beginning)
        .take_while(|(a, b)| a == b)
        .count()
}
