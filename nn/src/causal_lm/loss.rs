//! A language model's loss.

use tensorjack::backend::{DeviceInfo, DeviceKind};
use tensorjack::{CoreError, DType, Device, Result, Tensor};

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
    let mut loss = Tensor::zeros([], DType::F32, device)?;
    for (index, classes) in classes.chunks(chunk).enumerate() {
        let logits = logits(&hidden.narrow(0, index * chunk, classes.len())?)?;
        let mean = logits.cross_entropy(
            &Tensor::from_vec(classes.to_vec(), [classes.len()], device)?,
            None,
        )?;
        loss.add_assign(&mean.mul(classes.len() as f64 / count as f64)?)?;
    }
    Ok(loss)
}
