//! Connectionist temporal classification.

use tensorjack::{CoreError, LossReduction, Result, Tensor};

/// Stands for the logarithm of 0, which would make the gradients NaN.
const IMPOSSIBLE: f64 = -1e30;

/// The negative log-likelihood of each row's `targets`, over every alignment with its first `lengths` steps.
///
/// `log_probabilities` is `[batch, steps, classes]`. As in PyTorch, a mean is of each loss over its
/// target's length. A target that is too long for its steps is an error, where PyTorch gives infinity.
pub fn ctc_loss(
    log_probabilities: &Tensor,
    targets: &[impl AsRef<[u32]>],
    lengths: &[usize],
    blank: u32,
    reduction: LossReduction,
) -> Result<Tensor> {
    let targets: Vec<_> = targets.iter().map(AsRef::as_ref).collect();
    let ([batch, steps, classes], device) =
        (log_probabilities.sizes()?, log_probabilities.device());
    check([batch, steps, classes], &targets, lengths, blank)
        .map_err(|problem| CoreError::invalid_argument("ctc_loss", problem))?;
    // A row's states are its labels, with a blank before each and after the last.
    let states = 2 * targets.iter().map(|it| it.len()).max().unwrap_or(0) + 1;
    let label = |row: usize, state: usize| {
        *targets[row]
            .get(state / 2)
            .filter(|_| state % 2 == 1)
            .unwrap_or(&blank)
    };
    let cells = || (0..batch).flat_map(|row| (0..states).map(move |state| (row, state)));
    let flags = |flag: &dyn Fn(usize, usize) -> bool| {
        Tensor::from_vec(
            cells().map(|(row, state)| flag(row, state)).collect(),
            [batch, states],
            device,
        )
    };
    let cannot_skip = flags(&|row, state| state < 2 || label(row, state) == label(row, state - 2))?;
    let is_not_last = flags(&|row, state| !(state..state + 2).contains(&(2 * targets[row].len())))?;
    let labels = Tensor::from_vec(
        cells().map(|(row, state)| label(row, state)).collect(),
        [batch, 1, states],
        device,
    )?;
    let dtype = log_probabilities.dtype().accumulator();
    let emitted = log_probabilities
        .cast(dtype)?
        .gather(2, &labels.expand([batch, steps, states])?)?;
    let ends = Tensor::from_vec(
        lengths.iter().map(|&it| it as u32).collect(),
        [batch, 1],
        device,
    )?;

    let mut paths =
        Tensor::zeros([batch, 1], dtype, device)?.pad([[0, 0], [0, states - 1]], IMPOSSIBLE)?;
    let emitted = emitted.clamp_min(IMPOSSIBLE)?;
    for step in 0..emitted.size(1)? {
        let emitted = &emitted.select(1, step)?;
        let shifted = |by: usize| {
            paths
                .pad([[0, 0], [by, 0]], IMPOSSIBLE)?
                .narrow(1, 0, states)
        };
        let ways = [
            shifted(0)?,
            shifted(1)?,
            shifted(2)?.masked_fill(&cannot_skip, IMPOSSIBLE)?,
        ];
        let longer = Tensor::stack(&ways, 0)?
            .logsumexp([0], false)?
            .add(emitted)?;
        paths = ends.gt(step)?.where_cond(&longer, &paths)?;
    }
    let losses = paths
        .masked_fill(&is_not_last, IMPOSSIBLE)?
        .logsumexp([1], false)?
        .neg()?;
    if reduction != LossReduction::Mean {
        return reduction.apply(&losses);
    }
    let counts = targets.iter().map(|it| it.len().max(1) as u32).collect();
    losses
        .div(&Tensor::from_vec(counts, [batch], device)?.cast(dtype)?)?
        .mean_all()
}

fn check(
    [batch, steps, classes]: [usize; 3],
    targets: &[&[u32]],
    lengths: &[usize],
    blank: u32,
) -> Result<(), String> {
    if [targets.len(), lengths.len()] != [batch; 2] || steps == 0 {
        let (targets, lengths) = (targets.len(), lengths.len());
        return Err(format!(
            "expected some steps, and a target and a length for each of {batch} rows, got {steps}, {targets} and {lengths}"
        ));
    }
    for (row, (target, &length)) in targets.iter().zip(lengths).enumerate() {
        if target.contains(&blank)
            || target
                .iter()
                .chain([&blank])
                .any(|&it| it as usize >= classes)
        {
            return Err(format!(
                "row {row} must have labels below {classes} that are not the blank, {blank}"
            ));
        }
        // Equal neighbours need a blank between them.
        let needed = target.len() + target.windows(2).filter(|pair| pair[0] == pair[1]).count();
        if !(needed..=steps).contains(&length) {
            return Err(format!(
                "row {row} has a length of {length}, and needs from {needed} to {steps}"
            ));
        }
    }
    Ok(())
}
