//! Cross-entropy, with no matrix of log-probabilities.

use tensorjack::{CoreError, Result};

use super::bug::Bug;
use super::element::Element;
use super::index::index_value;
use super::kernel::{Context, Input};

/// The rows that one workgroup sums.
const PART: usize = 1024;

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
