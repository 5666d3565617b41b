//! Cross-entropy and its gradient, with no intermediate as large as the logits.

use std::slice;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

use super::copy::untransposed;
use super::rows::{each_row, exponentiate, scaled_softmax};
use super::{STRIP, index, rows_a_task, vector};
use crate::cpu::Cpu;
use crate::input::{Input, Scratch};
use crate::memory::Block;
use crate::parallel;
use crate::simd::dispatch;

/// Calls `work` with each row's class, unless it is ignored, and how many are not.
fn with_targets(
    cpu: &Cpu,
    op: &str,
    inputs: &[Operand],
    ignore_index: Option<i64>,
    work: impl FnOnce(&(dyn Fn(usize) -> Option<usize> + Sync), f64) -> Result<Buffer>,
) -> Result<Buffer> {
    let (shape, target) = (inputs[0].shape(), Input::new(&inputs[1])?);
    let (scratch, mut count) = (&mut Scratch::default(), 0.0);
    let classes: &[i64] = target.read(cpu.level, 0, shape[0], scratch);
    let is_kept = |class: &i64| Some(*class) != ignore_index;
    for class in classes.iter().filter(|class| is_kept(class)) {
        index::check(op, slice::from_ref(class), shape[1])?;
        count += 1.0;
    }
    let class = |row: usize| is_kept(&classes[row]).then_some(classes[row] as usize);
    work(&class, count)
}

pub(crate) fn cross_entropy(
    cpu: &Cpu,
    inputs: &[Operand],
    ignore_index: Option<i64>,
    output: &Spec,
) -> Result<Buffer> {
    let logits = untransposed(cpu, &inputs[0])?;
    let (logits, [count, len]) = (
        Input::new(&logits)?,
        [0, 1].map(|dim| inputs[0].shape()[dim]),
    );
    let mut losses = Block::of::<f32>(count)?;
    let loss = |x: &[f32], class: usize, room: &mut Scratch| {
        dispatch!(cpu.level, simd => {
            let (peak, mut total) = (vector::peak(simd, x), 0.0);
            for strip in x.chunks(STRIP) {
                let weights = room.values(strip.len());
                weights.copy_from_slice(strip);
                total += f64::from(exponentiate(simd, weights, peak));
            }
            total.ln() as f32 - (x[class] - peak)
        })
    };
    with_targets(cpu, "cross_entropy", inputs, ignore_index, |class, kept| {
        let rows = |[read, room]: &mut [Scratch; 2], first: usize, losses: &mut [f32]| {
            for (row, out) in (first..).zip(losses) {
                *out = class(row).map_or(0.0, |class| {
                    loss(logits.read(cpu.level, row * len, len, read), class, room)
                });
            }
            Ok(())
        };
        parallel::chunks(losses.get_mut(), rows_a_task(len), rows)?;
        cpu.filled_as_f32(output, |out| {
            let total: f64 = losses.get::<f32>().iter().copied().map(f64::from).sum();
            out[0] = (total / kept) as f32;
            Ok(())
        })
    })
}

pub(crate) fn cross_entropy_backward(
    cpu: &Cpu,
    inputs: &[Operand],
    ignore_index: Option<i64>,
    output: &Spec,
) -> Result<Buffer> {
    let grad = Input::new(&inputs[2])?.read::<f32>(cpu.level, 0, 1, &mut Scratch::default())[0];
    let (op, len) = ("cross_entropy_backward", output.shape()[1]);
    with_targets(cpu, op, inputs, ignore_index, |class, kept| {
        let share = (f64::from(grad) / kept) as f32;
        each_row(cpu, &inputs[0], len, output, |row, x, out, _| {
            let factor = class(row).map_or(0.0, |_| share);
            dispatch!(cpu.level, simd => scaled_softmax(simd, x, factor, out));
            if let Some(class) = class(row) {
                out[class] -= share;
            }
        })
    })
}
