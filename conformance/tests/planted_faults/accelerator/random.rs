//! The Philox4x32-10 generator.

use super::bug::Bug;
use super::kernel::Context;

/// The threads of one dispatch, each of which makes four words.
const DISPATCH: u64 = 1 << 20;
const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

pub fn philox(context: &Context, seed: u64, out: &mut [u32]) {
    let restarts = context.has(Bug::PhiloxRestarts);
    for (words, thread) in out.chunks_mut(4).zip(0_u64..) {
        let counter = if restarts { thread % DISPATCH } else { thread };
        let mut state = [counter as u32, (counter >> 32) as u32, 0, 0];
        let mut key = [seed as u32, (seed >> 32) as u32];
        for _ in 0..10 {
            let a = MULTIPLIERS[0] * u64::from(state[0]);
            let b = MULTIPLIERS[1] * u64::from(state[2]);
            state = [
                (b >> 32) as u32 ^ state[1] ^ key[0],
                b as u32,
                (a >> 32) as u32 ^ state[3] ^ key[1],
                a as u32,
            ];
            key = [
                key[0].wrapping_add(KEY_STEPS[0]),
                key[1].wrapping_add(KEY_STEPS[1]),
            ];
        }
        words.copy_from_slice(&state[..words.len()]);
    }
}
