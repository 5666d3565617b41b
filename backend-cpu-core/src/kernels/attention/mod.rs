//! Attention that reads the keys and values where they lie, a block at a time, in any float dtype.
//! It never holds the whole matrix of scores.

mod backward;
mod cached;
mod call;
mod few;
mod many;

use tensorjack::backend::{Buffer, Operand};
use tensorjack::{Result, Spec};

pub(crate) use self::backward::gradients;
use self::call::Attention;
use super::copy::f32_rows;
use super::product::Matrices;
use crate::cpu::Cpu;

/// With no more queries than this, packing the keys costs more than it saves.
const FEW_QUERIES: usize = 3;

pub(crate) fn attention(
    cpu: &Cpu,
    inputs: &[Operand],
    causal: bool,
    scale: f32,
    output: &Spec,
) -> Result<Buffer> {
    let (q, k, v) = (f32_rows(cpu, &inputs[0])?, &inputs[1], &inputs[2]);
    let call = Attention::new(cpu, [&q, k, v], inputs.get(3), causal, scale)?;
    let (k, v) = (Matrices::new(cpu, k)?, Matrices::new(cpu, v)?);
    let in_vectors = [(&k, call.width), (&v, call.value_width)]
        .iter()
        .all(|(rows, width)| rows.has_dense_rows() && width.is_multiple_of(cpu.level.lanes()));
    cpu.filled_as_f32(output, |out| {
        if call.queries <= FEW_QUERIES && in_vectors {
            few::attend(&call, &k, &v, out)
        } else {
            many::attend(&call, &k.transposed(), &v, out)
        }
    })
}
