//! A language model's loss.

use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_autodiff::{backward, custom_backward, is_tracked, variable};

/// The most bytes of logits in one tensor. Each chunk reads the whole output matrix twice, so a GPU
/// needs a thousand rows or so to spend its time multiplying.
fn logit_bytes(device: &DeviceInfo) -> usize {
    let wanted = if device.kind() == DeviceKind::Gpu {
        256 << 20
    } else {
        32 << 20
    };
    device.max_buffer_bytes().min(wanted) as usize
}

/// [`CausalLm::loss`](crate::CausalLm::loss), from the two halves of a model.
pub(super) fn chunked(
    ids: &Tensor,
    targets: &[Option<u32>],
    vocabulary: usize,
    device: &Device,
    hidden_states: impl FnOnce() -> Result<Tensor>,
    logits: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (rows, classes): (Vec<u32>, Vec<u32>) = (0..)
        .zip(targets)
        .filter_map(|(row, &target)| Some((row, target?)))
        .unzip();
    let count = rows.len();
    if targets.len() != ids.numel() || count == 0 {
        let (ids, given) = (ids.numel(), targets.len());
        let message = format!(
            "expected a target for each of {ids} ids and one at least set, got {given} with {count} set"
        );
        return Err(CoreError::invalid_argument("loss", message));
    }
    let mut hidden = hidden_states()?.flatten(0, 1)?;
    if count < targets.len() {
        hidden = hidden.index_select(0, &Tensor::from_vec(rows, [count], device)?)?;
    }
    let fitting = (logit_bytes(device.info()) / (vocabulary.max(1) * DType::F32.size())).max(1);
    let chunk = count.div_ceil(count.div_ceil(fitting));
    let share = |hidden: &Tensor, classes: &[u32]| {
        let targets = Tensor::from_vec(classes.to_vec(), [classes.len()], device)?;
        let mean = logits(hidden)?.cross_entropy(&targets, None)?;
        mean.mul(classes.len() as f64 / count as f64)
    };
    let is_head_frozen =
        || Ok::<_, CoreError>(!is_tracked(&logits(&hidden.narrow(0, 0, 1)?.detach()?)?));
    let frees_chunks = chunk < count && is_tracked(&hidden) && is_head_frozen()?;
    let mut loss = Tensor::zeros([], DType::F32, device)?;
    for (index, classes) in classes.chunks(chunk).enumerate() {
        let hidden = hidden.narrow(0, index * chunk, classes.len())?;
        loss.add_assign(&if frees_chunks {
            with_gradient_now(&hidden, |hidden| share(hidden, classes))?
        } else {
            share(&hidden, classes)?
        })?;
    }
    Ok(loss)
}

/// Keeps the gradient of `loss` in place of all that it computes, which is far larger.
fn with_gradient_now(
    hidden: &Tensor,
    loss: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let mut results = custom_backward("loss", &[hidden], |inputs| {
        let hidden = variable(&inputs[0])?;
        let loss = loss(&hidden)?;
        let gradient = backward(&loss, &[&hidden])?.remove(0);
        let scaled = move |arriving: &[Tensor]| {
            let product = gradient.cast(DType::F32)?.mul(&arriving[0])?;
            Ok(vec![Some(product.cast(gradient.dtype())?)])
        };
        Ok((vec![loss.detach()?], scaled))
    })?;
    Ok(results.remove(0))
}
