//! Expanding operands, so that no backend needs the rules.

use alloc::vec::Vec;
use core::ops::Range;

use crate::Layout;
use crate::backend::Operand;
use crate::shape::same_shape;

/// A valid call, whose family says which operands broadcast, and to what.
pub(super) struct Broadcast<'a> {
    pub(super) operands: &'a mut [Operand],
    /// The shape of the first result.
    pub(super) result: &'a [usize],
    /// The position and the former layout of each operand that has changed.
    pub(super) former: Vec<(usize, Layout)>,
}

impl Broadcast<'_> {
    /// Every operand, to the shape of the result.
    #[inline]
    pub(super) fn all(&mut self) {
        self.rest(0, self.result);
    }

    /// The operands from `first` on.
    #[inline]
    pub(super) fn rest(&mut self, first: usize, shape: &[usize]) {
        self.some(first..self.operands.len(), shape);
    }

    #[inline]
    pub(super) fn some(&mut self, positions: Range<usize>, shape: &[usize]) {
        for position in positions {
            let layout = &mut self.operands[position].layout;
            if !same_shape(layout.shape(), shape) {
                let expanded = layout.expanded(shape);
                self.former
                    .push((position, core::mem::replace(layout, expanded)));
            }
        }
    }
}
