//! The ops that a backend seldom takes itself. The large families are not derived from these, since
//! they would try the same primitives again.

mod algebra;
mod images;
mod lanes;
mod math;
mod recurrent;

use super::Entry;

pub fn entries() -> Vec<Entry> {
    let parts = [
        math::entries(),
        lanes::entries(),
        images::entries(),
        algebra::entries(),
        recurrent::entries(),
    ];
    parts.into_iter().flatten().collect()
}
