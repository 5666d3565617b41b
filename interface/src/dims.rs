//! A list of sizes or strides.

use alloc::vec::Vec;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::ops::{Deref, DerefMut};

const INLINE: usize = 4;

/// Inline at the usual ranks. Unlike a `SmallVec`, it then clones as one fixed-size copy, which
/// every op does several times.
#[derive(Clone)]
pub(crate) enum Dims {
    Inline(usize, [usize; INLINE]),
    Heap(Vec<usize>),
}

impl Dims {
    #[inline]
    pub(crate) fn from_slice(values: &[usize]) -> Self {
        let at = |position: usize| values.get(position).copied().unwrap_or(0);
        match values.len() {
            len @ 0..=INLINE => Self::Inline(len, [at(0), at(1), at(2), at(3)]),
            _ => Self::Heap(values.into()),
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, value: usize) {
        match self {
            Self::Inline(len, values) if *len < INLINE => {
                values[*len] = value;
                *len += 1;
            }
            Self::Inline(_, values) => *self = Self::Heap([&values[..], &[value]].concat()),
            Self::Heap(values) => values.push(value),
        }
    }
}

impl Default for Dims {
    #[inline]
    fn default() -> Self {
        Self::from_slice(&[])
    }
}

impl Deref for Dims {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        match self {
            Self::Inline(len, values) => &values[..(*len).min(INLINE)],
            Self::Heap(values) => values,
        }
    }
}

impl DerefMut for Dims {
    #[inline]
    fn deref_mut(&mut self) -> &mut [usize] {
        match self {
            Self::Inline(len, values) => &mut values[..(*len).min(INLINE)],
            Self::Heap(values) => values,
        }
    }
}

impl AsRef<[usize]> for Dims {
    #[inline]
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl Extend<usize> for Dims {
    #[inline]
    fn extend<I: IntoIterator<Item = usize>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.push(value));
    }
}

impl FromIterator<usize> for Dims {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        let mut dims = Self::default();
        dims.extend(values);
        dims
    }
}

impl PartialEq for Dims {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Dims {}

impl Hash for Dims {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
