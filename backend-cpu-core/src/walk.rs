//! Going through the elements of a layout.

use smallvec::SmallVec;

/// A layout with its size-1 dims dropped and its evenly spaced neighbours merged.
pub(crate) struct Walk {
    /// `(size, stride)`, innermost first, and never empty.
    dims: SmallVec<[(usize, usize); 3]>,
    offset: usize,
}

impl Walk {
    #[inline]
    pub(crate) fn new(
        dims: impl DoubleEndedIterator<Item = (usize, usize)>,
        offset: usize,
    ) -> Self {
        let mut merged = SmallVec::<[(usize, usize); 3]>::new();
        for (size, stride) in dims.rev().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                Some((inner, step)) if *inner * *step == stride => *inner *= size,
                _ => merged.push((size, stride)),
            }
        }
        if merged.is_empty() {
            merged.push((1, 1));
        }
        Self {
            dims: merged,
            offset,
        }
    }

    /// `(size, stride)` of each merged dim, innermost first.
    pub(crate) fn dims(&self) -> &[(usize, usize)] {
        &self.dims
    }

    /// Where the element at a row-major position lies.
    #[inline]
    pub(crate) fn locate(&self, mut position: usize) -> usize {
        let last = self.dims.len() - 1;
        let mut at = self.offset;
        for &(size, stride) in &self.dims[..last] {
            at += position % size * stride;
            position /= size;
        }
        at + position * self.dims[last].1
    }

    /// Calls `visit(done, at, count)` for each innermost run among `len` elements from `start`.
    #[inline(always)]
    pub(crate) fn runs(
        &self,
        start: usize,
        len: usize,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        let (size, stride) = self.dims[0];
        let (rows, row_stride) = self.dims.get(1).copied().unwrap_or((1, 0));
        let mut done = 0;
        while done < len {
            // Only the two innermost dims are stepped; dividing again for the rest is rare.
            let position = start + done;
            let mut column = position % size;
            let mut row_start = self.locate(position - column);
            for _ in position / size % rows..rows {
                let count = (size - column).min(len - done);
                visit(done, row_start + column * stride, count);
                (done, column, row_start) = (done + count, 0, row_start + row_stride);
                if done == len {
                    return;
                }
            }
        }
    }

    /// Copies the elements from row-major position `start` until `out` is full.
    pub(crate) fn gather<T: Copy>(&self, from: &[T], start: usize, out: &mut [T]) {
        let stride = self.dims[0].1;
        self.runs(start, out.len(), |done, at, count| {
            copy_run(&from[at..], stride, &mut out[done..done + count])
        });
    }
}

/// Fills `out` with elements of `from` that are `stride` apart.
#[inline(always)]
pub(crate) fn copy_run<T: Copy>(from: &[T], stride: usize, out: &mut [T]) {
    match stride {
        0 => out.fill(from[0]),
        1 => out.copy_from_slice(&from[..out.len()]),
        // Images are so often halved that this has a loop of its own, which vectorizes.
        2 if !out.is_empty() => {
            let last = out.len() - 1;
            let pairs = from[..2 * last].as_chunks::<2>().0;
            out.iter_mut()
                .zip(pairs)
                .for_each(|(out, pair)| *out = pair[0]);
            out[last] = from[2 * last];
        }
        _ => out
            .iter_mut()
            .zip(from.chunks(stride))
            .for_each(|(out, from)| *out = from[0]),
    }
}
