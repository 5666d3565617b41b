//! Token ids on their way to a model.

use tensorjack::Tensor;
use tensorjack_nn::CausalLm;

use crate::error::{Result, ensure};

pub(crate) fn check_ids(ids: &[u32], model: &dyn CausalLm) -> Result<()> {
    let (vocabulary, largest) = (model.vocab_size(), ids.iter().copied().max().unwrap_or(0));
    ensure!(
        (largest as usize) < vocabulary,
        "the tokenizer gave the id {largest}, and the model's vocab_size is {vocabulary}"
    );
    Ok(())
}

/// A batch of one, on the model's device.
pub(crate) fn upload_ids(ids: &[u32], model: &dyn CausalLm) -> Result<Tensor> {
    check_ids(ids, model)?;
    Ok(Tensor::from_vec(
        ids.to_vec(),
        [1, ids.len()],
        model.device(),
    )?)
}

/// The tokens in a window: `asked`, or else `default` if the model takes that many.
pub(crate) fn window_len(
    asked: Option<usize>,
    default: usize,
    model: &dyn CausalLm,
) -> Result<usize> {
    let longest = model.context_length();
    let context = asked.unwrap_or(default.min(longest));
    ensure!(
        context <= longest,
        "a context of {context} is more than the model's context of {longest}"
    );
    Ok(context)
}
