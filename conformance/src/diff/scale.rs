//! The size of ordinary values in a tensor, from which rounding noise is estimated.
//!
//! A value that is near zero by cancellation has the noise of its neighbours, so its own size is
//! too strict a yardstick. A mean or a maximum is too lax: a few activations are thousands of times
//! the rest, and would hide every error beside them. Quantiles suffer from neither.

/// The scale of a tensor of zeros, which has none of its own.
const SCALE_OF_ZEROS: f64 = 1e-4;

/// For each element: the median magnitude in its row along the last dim, or if that is more, the
/// lower quartile of the whole tensor. Zeros, NaN and infinity are left out of both.
pub(crate) fn typical_magnitudes<T: Copy + Into<f64>>(
    values: &[T],
    shape: &[usize],
) -> impl Iterator<Item = f64> {
    let floor = quantile(values, 4, &mut Vec::new()).unwrap_or(SCALE_OF_ZEROS);
    let row_len = shape.last().map_or(1, |&len| len.max(1));
    let mut scratch = Vec::new();
    values.chunks(row_len).flat_map(move |row| {
        let median = quantile(row, 2, &mut scratch).unwrap_or(0.0);
        std::iter::repeat_n(median.max(floor), row_len)
    })
}

/// The magnitude that one in `parts` of the others lie below.
fn quantile<T: Copy + Into<f64>>(
    values: &[T],
    parts: usize,
    scratch: &mut Vec<u32>,
) -> Option<f64> {
    let magnitudes = values.iter().map(|&value| (value.into() as f32).abs());
    scratch.clear();
    scratch.reserve_exact(values.len());
    // Positive floats sort as their bits do.
    scratch.extend(
        magnitudes
            .filter(|&size| size > 0.0 && size.is_finite())
            .map(f32::to_bits),
    );
    let rank = scratch.len().checked_sub(1)? / parts;
    Some(f32::from_bits(*scratch.select_nth_unstable(rank).1).into())
}
