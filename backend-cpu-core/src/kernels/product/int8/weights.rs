//! Packed rows, and the step that adds one run of them to a sum.

use std::borrow::Cow;

use super::super::formats::Kind;
use super::super::formats::Run;
use super::round::Rounded;
use crate::simd::Isa;
use crate::simd::SIGNED;
use crate::simd::Vector;
use crate::simd::array;

/// Packed rows.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) row_bytes: usize,
}

impl<'a> Weights<'a> {
    /// `count` rows from `first`, of which any past the last are zeros.
    pub(super) fn rows(self, first: usize, count: usize) -> Cow<'a, [u8]> {
        let (rest, len) = (
            self.bytes.get(first * self.row_bytes..).unwrap_or_default(),
            count * self.row_bytes,
        );
        rest.get(..len).map_or_else(
            || {
                let mut padded = rest.to_vec();
                padded.resize(len, 0);
                padded.into()
            },
            Cow::Borrowed,
        )
    }
}

/// One of the words of a run that are in use: its codes, its scales, then its offsets.
/// `flip` makes signed codes unsigned, with a bias of 128.
#[inline(always)]
pub(super) fn word<K: Kind, V: Vector>(run: &Run<V>, index: usize, flip: bool) -> V {
    match index.checked_sub(8) {
        None if K::MOST == SIGNED => run.codes[index].xor(if flip { 0x8080_8080 } else { 0 }),
        None => run.codes[index],
        Some(group) if group < K::GROUPS => run.scales[group],
        Some(group) => run.offsets[group - K::GROUPS],
    }
}

/// Adds the products of one run of each row with one run of each lane of `N` vectors, whose
/// [`word`]s are `words(index, vector)`.
#[inline(always)]
#[expect(
    clippy::redundant_closure,
    reason = "a call through a reference may not be inlined"
)]
pub(super) fn add_run<I: Isa, K: Kind, const ROWS: usize, const N: usize>(
    isa: I,
    x: [&Rounded; ROWS],
    words: impl Fn(usize, usize) -> I::Vector,
    sums: &mut [[I::Vector; N]; ROWS],
) {
    let steps = 8 / K::GROUPS;
    let biased = !K::OFFSETS && (K::MOST != SIGNED || I::UNSIGNED_ONLY);
    for group in 0..K::GROUPS {
        let products: [[_; N]; ROWS] = isa.products(
            K::MOST,
            group * steps..(group + 1) * steps,
            array(
                #[inline(always)]
                |row| isa.splat(if biased { x[row].totals[group] } else { 0 }),
            ),
            array(
                #[inline(always)]
                |row| &x[row].codes,
            ),
            #[inline(always)]
            |step, vector| words(step, vector),
        );
        for row in 0..ROWS {
            for (vector, sum) in sums[row].iter_mut().enumerate() {
                let scale = words(8 + group, vector).mul(isa.splat_float(x[row].scale));
                *sum = products[row][vector].to_float().mul_add(scale, *sum);
                if K::OFFSETS {
                    *sum = words(8 + K::GROUPS + group, vector)
                        .mul_add(isa.splat(x[row].totals[group]), *sum);
                }
            }
        }
    }
}
