//! The results of an op, of which there is nearly always one.

use alloc::vec::Vec;
use core::ops::Deref;

/// A list that is never empty. One item takes no allocation, and moves out for free.
pub(crate) enum OneOrMore<T> {
    One(T),
    More(Vec<T>),
}

impl<T> OneOrMore<T> {
    #[inline]
    pub(crate) fn into_first(self) -> T {
        match self {
            Self::One(item) => item,
            Self::More(mut items) => items.swap_remove(0),
        }
    }

    pub(crate) fn into_vec(self) -> Vec<T> {
        match self {
            Self::One(item) => alloc::vec![item],
            Self::More(items) => items,
        }
    }
}

impl<T> Deref for OneOrMore<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::One(item) => core::slice::from_ref(item),
            Self::More(items) => items,
        }
    }
}
