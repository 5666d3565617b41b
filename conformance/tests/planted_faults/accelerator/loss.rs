//! Cross-entropy, with no matrix of log-probabilities.

use tensorjack::{CoreError, Result};

use super::bug::Bug;
use super::element::Element;
use super::elementwise::map;
use super::index::index_value;
use super::kernel::{Context, Input};

/// The rows that one workgroup sums.
const PART: usize = 1024;
/// Up to here, the intermediates of the decomposed gradient are too small to matter.
const MAX_DECOMPOSED_CLASSES: usize = 1024;

fn row_loss(row: &[f32], class: usize) -> f64 {
    let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::larger);
    let total: f64 = row.iter().map(|x| f64::from((x - peak).exp())).sum();
    f64::from(peak) - f64::from(row[class]) + total.ln()
}

pub fn cross_entropy(context: &Context, inputs: &[Input], ignored: Option<i64>) -> Result<f32> {
    let (logits, target, classes) = (inputs[0].data::<f32>(), &inputs[1], inputs[0].width());
    let (mut total, mut weight) = (0.0, 0.0);
    for (rows, words) in logits
        .chunks(PART * classes)
        .zip(target.data::<u32>().chunks(PART))
    {
        let (mut sum, mut count) = (0.0, 0.0);
        for (row, &word) in rows.chunks_exact(classes).zip(words) {
            let class = index_value(target, word);
            if Some(class) == ignored {
                continue;
            }
            if word as usize >= classes {
                return Err(CoreError::index_out_of_range(
                    "cross_entropy",
                    Some(class),
                    classes,
                ));
            }
            sum += row_loss(row, word as usize);
            count += 1.0;
        }
        if count > 0.0 && context.has(Bug::LossMeanOfMeans) {
            (sum, count) = (sum / count, 1.0);
        }
        total += sum;
        weight += count;
    }
    Ok((total / weight) as f32)
}

pub fn suits_backward(classes: usize) -> bool {
    classes > MAX_DECOMPOSED_CLASSES
}

/// The gradient of the logits.
pub fn backward(
    context: &Context,
    inputs: &[Input],
    ignored: Option<i64>,
    out: &mut [f32],
) -> Result<()> {
    let (logits, target, classes) = (inputs[0].data::<f32>(), &inputs[1], inputs[0].width());
    let counted = |&word: &u32| Some(index_value(target, word)).filter(|&it| Some(it) != ignored);
    let targets: Vec<_> = target.data().iter().map(counted).collect();
    let share = f64::from(inputs[2].data::<f32>()[0]) / targets.iter().flatten().count() as f64;
    let rows = logits
        .chunks_exact(classes)
        .zip(out.chunks_exact_mut(classes));
    for ((row, out), class) in rows.zip(targets) {
        if class.is_some_and(|it| !(0..classes as i64).contains(&it)) {
            return Err(CoreError::index_out_of_range(
                "cross_entropy_backward",
                class,
                classes,
            ));
        }
        if class.is_none() && context.has(Bug::IgnoredRowsUnwritten) {
            continue;
        }
        let peak = row.iter().copied().fold(f32::NEG_INFINITY, f32::larger);
        map(row, out, |x| (x - peak).exp());
        let total: f64 = out.iter().copied().map(f64::from).sum();
        let share = class.map_or(0.0, |_| share);
        for (y, column) in out.iter_mut().zip(0..) {
            *y = ((f64::from(*y) / total - f64::from(class == Some(column))) * share) as f32;
        }
    }
    Ok(())
}
