//! Cross-entropy and its gradient, with no intermediate as large as the logits.

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{CoreError, Result, Spec};

use super::copy::untransposed;
use super::rows::{each_row, exponentiate};
use super::{STRIP, rows_a_task, vector};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::parallel;
use crate::simd::dispatch;

/// Each row's class, unless it is ignored, and how many are not.
fn targets(
    cpu: &Cpu,
    op: &str,
    inputs: &[Operand],
    ignore_index: Option<i64>,
) -> Result<(Vec<Option<usize>>, f64)> {
    let (shape, target) = (inputs[0].shape(), Input::new(&inputs[1])?);
    let class = |&index: &i64| match usize::try_from(index) {
        _ if Some(index) == ignore_index => Ok(None),
        Ok(class) if class < shape[1] => Ok(Some(class)),
        _ => Err(CoreError::index_out_of_range(op, Some(index), shape[1])),
    };
    let scratch = &mut Scratch::default();
    let classes = target.read(cpu.level, 0, shape[0], scratch).iter();
    let classes = classes.map(class).collect::<Result<Vec<_>>>()?;
    let count = classes.iter().flatten().count();
    Ok((classes, count as f64))
}

pub(crate) fn cross_entropy(
    cpu: &Cpu,
    inputs: &[Operand],
    ignore_index: Option<i64>,
    output: &Spec,
) -> Result<Buffer> {
    let (classes, count) = targets(cpu, "cross_entropy", inputs, ignore_index)?;
    let logits = untransposed(cpu, &inputs[0])?;
    let (logits, len) = (Input::new(&logits)?, inputs[0].shape()[1]);
    let mut losses = vec![0.0; classes.len()];
    let rows = |[read, room]: &mut [Scratch; 2], first: usize, losses: &mut [f32]| {
        for (row, loss) in (first..).zip(losses) {
            let Some(class) = classes[row] else { continue };
            let x = logits.read(cpu.level, row * len, len, read);
            *loss = dispatch!(cpu.level, simd => {
                let (peak, mut total) = (vector::peak(simd, x), 0.0);
                for strip in x.chunks(STRIP) {
                    let weights = room.values(strip.len());
                    weights.copy_from_slice(strip);
                    total += f64::from(exponentiate(simd, weights, peak));
                }
                total.ln() as f32 - (x[class] - peak)
            });
        }
        Ok(())
    };
    parallel::chunks(&mut losses, rows_a_task(len), rows)?;
    cpu.filled_as_f32(output, |out| {
        out[0] = (losses.iter().copied().map(f64::from).sum::<f64>() / count) as f32;
        Ok(())
    })
}

pub(crate) fn cross_entropy_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    ignore_index: Option<i64>,
    output: &Spec,
) -> Result<Buffer> {
    let (classes, count) = targets(cpu, "cross_entropy_backward", inputs, ignore_index)?;
    let grad = Input::new(&inputs[2])?.read::<f32>(cpu.level, 0, 1, &mut Scratch::default())[0];
    let share = (f64::from(grad) / count) as f32;
    let len = output.shape()[1];
    each_row(cpu, &inputs[0], len, output, |row, x, out, _| {
        out.copy_from_slice(x);
        dispatch!(cpu.level, simd => {
            let total = exponentiate(simd, out, vector::peak(simd, x));
            let scale = classes[row].map_or(0.0, |_| share) / total;
            out.iter_mut().for_each(|out| *out *= scale);
        });
        if let Some(class) = classes[row] {
            out[class] -= share;
        }
    })
}
