//! Random numbers on the host. Resumed runs depend on them, so they must never change.

/// The random number at `index` of the stream `seed`, fit to be a seed itself.
pub(crate) fn derive(seed: u64, index: u64) -> u64 {
    scramble(scramble(seed) ^ index)
}

/// One round of SplitMix64.
fn scramble(state: u64) -> u64 {
    let mut bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
