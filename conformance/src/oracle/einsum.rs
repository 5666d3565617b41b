//! Einstein's notation, as one loop over every letter.

use std::collections::BTreeMap;

use super::bound::Estimate;
use super::product::Totals;
use crate::array::{Array, for_each_index};
use crate::number::Number;

/// The dims under `...` are the digits that end at 9, so that they line up from the right.
fn labels(term: &str, dots: usize) -> Vec<char> {
    term.replace("...", &"0123456789"[10 - dots..])
        .chars()
        .collect()
}

pub fn einsum(equation: &str, operands: &[&Array]) -> Estimate {
    let equation = equation.replace(' ', "");
    let mut sides = equation.split("->");
    let terms = sides.next().unwrap_or_default().split(',').zip(operands);
    let inputs: Vec<_> = terms
        .map(|(term, x)| labels(term, (x.rank() + 3).saturating_sub(term.len())))
        .collect();
    let mut sizes = BTreeMap::new();
    for (&label, &size) in inputs
        .iter()
        .zip(operands)
        .flat_map(|(labels, x)| labels.iter().zip(&x.shape))
    {
        let known = sizes.entry(label).or_insert(1);
        *known = if size == 1 { *known } else { size };
    }
    let is_kept = |label: &char| label.is_ascii_digit() || equation.matches(*label).count() == 1;
    let output = match sides.next() {
        Some(term) => labels(term, sizes.keys().filter(|it| it.is_ascii_digit()).count()),
        None => sizes.keys().copied().filter(is_kept).collect(),
    };
    let shape: Vec<_> = output.iter().map(|label| sizes[label]).collect();
    let mut totals = Totals::new(operands[0].dtype, &shape);
    for_each_index(&Vec::from_iter(sizes.values().copied()), |at| {
        let index = |labels: &[char]| {
            Vec::from_iter(labels.iter().map(|label| at[sizes.range(..label).count()]))
        };
        let factors = operands
            .iter()
            .zip(&inputs)
            .map(|(x, labels)| x.at(&index(labels)));
        let term = match operands[0].is_float() {
            true => Number::Float(factors.map(Number::float).product()),
            false => Number::Int(factors.map(Number::int).fold(1, i64::wrapping_mul)),
        };
        let position = index(&output)
            .iter()
            .zip(&shape)
            .fold(0, |position, (i, size)| position * size + i);
        totals.add(position, term);
    });
    totals.finish()
}
