//! Fills, ranges and random bits.

use bytemuck::{cast_slice, cast_slice_mut};
use tensorjack::backend::Buffer;
use tensorjack::{Result, Scalar, Spec};

use super::TASK;
use crate::convert::{Wide, with_bits};
use crate::cpu::Cpu;
use crate::parallel;
use crate::simd::dispatch;

pub(crate) fn fill(cpu: &Cpu, value: Scalar, output: &Spec) -> Result<Buffer> {
    let dtype = output.dtype();
    let mut word = [0_u64];
    let element = &mut cast_slice_mut(&mut word)[..dtype.size()];
    match value {
        Scalar::Float(value) => f64::store(cpu.level, dtype, &[value], element),
        _ => i64::store(cpu.level, dtype, &[value.to_i64()], element),
    }
    cpu.filled(output.byte_len(), |out| {
        with_bits!(dtype, Bits => {
            let bits: Bits = cast_slice(element)[0];
            parallel::chunks(cast_slice_mut(out), 4 * TASK, |(), _, chunk| {
                chunk.fill(bits);
                Ok(())
            })
        })
    })
}

/// A buffer of `len` words, each chunk of which `fill` writes, given its start.
fn words(cpu: &Cpu, len: usize, fill: impl Fn(usize, &mut [u32]) + Sync) -> Result<Buffer> {
    cpu.filled(len * size_of::<u32>(), |out| {
        parallel::chunks(cast_slice_mut(out), TASK, |(), start, chunk| {
            fill(start, chunk);
            Ok(())
        })
    })
}

pub(crate) fn iota(cpu: &Cpu, len: usize) -> Result<Buffer> {
    words(cpu, len, |start, chunk| {
        chunk
            .iter_mut()
            .zip(start..)
            .for_each(|(out, index)| *out = index as u32)
    })
}

pub(crate) fn random_bits(cpu: &Cpu, len: usize, seed: u64) -> Result<Buffer> {
    words(cpu, len, |start, chunk| {
        let (groups, rest) = chunk.as_chunks_mut();
        let first = start as u64 / 4;
        dispatch!(cpu.level, _ => groups.iter_mut().enumerate().for_each(|(group, out)| *out = philox(first + group as u64, seed)));
        rest.copy_from_slice(&philox(first + groups.len() as u64, seed)[..rest.len()]);
    })
}

/// Philox4x32-10, of Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
#[inline(always)]
fn philox(counter: u64, seed: u64) -> [u32; 4] {
    let mut state = [counter as u32, (counter >> 32) as u32, 0, 0];
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..10 {
        let (a, b) = (
            u64::from(state[0]) * 0xD251_1F53,
            u64::from(state[2]) * 0xCD9E_8D57,
        );
        state = [
            (b >> 32) as u32 ^ state[1] ^ key[0],
            b as u32,
            (a >> 32) as u32 ^ state[3] ^ key[1],
            a as u32,
        ];
        key = [
            key[0].wrapping_add(0x9E37_79B9),
            key[1].wrapping_add(0xBB67_AE85),
        ];
    }
    state
}
