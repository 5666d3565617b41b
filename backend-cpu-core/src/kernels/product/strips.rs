//! What a convolution packs: strips, each with what one tap meets along a run of windows.
//!
//! Taps that lie one above another meet the same values a row of windows apart, so they share a longer strip.

use super::blocked::even_parts;
use crate::kernels::phases::Phases;

pub(super) struct Strips {
    /// Where each strip starts in the planes of a group, for the first window.
    pub(super) sources: Vec<usize>,
    /// The same for each step of the depth.
    pub(super) offsets: Vec<usize>,
    /// The windows that a strip has beyond those of its task.
    pub(super) halo: usize,
    /// For each step of a block of the depth, its strip and how many windows into that it starts.
    pub(super) steps: Vec<[usize; 2]>,
    /// The strips in such a block.
    pub(super) in_block: usize,
}

impl Strips {
    /// A block has up to `most` steps, and a task about `width` windows.
    pub(super) fn new(
        phases: &Phases,
        counts: [usize; 2],
        channels: usize,
        most: usize,
        width: usize,
    ) -> Self {
        let (taps, [height, pitch]) = (&phases.taps, phases.size);
        let (halo, row) = ((height - counts[0]) * counts[1], |tap: usize| {
            tap / pitch % height
        });
        let every_channel = |offsets: &[usize]| -> Vec<_> {
            let planes = (0..channels).map(|channel| channel * phases.len());
            planes
                .flat_map(|plane| offsets.iter().map(move |offset| plane + offset))
                .collect()
        };
        let offsets = every_channel(taps);
        let mut tops = Vec::from_iter(taps.iter().map(|&tap| tap - row(tap) * pitch));
        tops.sort_unstable();
        tops.dedup();
        if taps.len() > most || 4 * tops.len() * (width + halo) > 3 * taps.len() * width {
            let in_block = even_parts(channels * taps.len(), most, 1, 1);
            let steps = (0..in_block).map(|step| [step, 0]).collect();
            return Self {
                sources: offsets.clone(),
                offsets,
                halo: 0,
                steps,
                in_block,
            };
        }
        let own = Vec::from_iter(taps.iter().map(|&tap| {
            let strip = tops.partition_point(|&top| top < tap - row(tap) * pitch);
            [strip, row(tap) * counts[1]]
        }));
        let in_block = even_parts(channels, most / taps.len(), 1, 1) * tops.len();
        let firsts = (0..in_block).step_by(tops.len());
        let steps = firsts.flat_map(|first| {
            own.iter()
                .map(move |[strip, shift]| [first + strip, *shift])
        });
        Self {
            sources: every_channel(&tops),
            offsets,
            halo,
            steps: steps.collect(),
            in_block,
        }
    }
}
