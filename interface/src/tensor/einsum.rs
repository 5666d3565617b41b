//! Einstein's notation, as diagonals, sums and matrix products.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::vec::Vec;
use core::borrow::Borrow;

use super::Tensor;
use crate::error::require;
use crate::{CoreError, MAX_RANK, Result};

const OP: &str = "einsum";

/// A letter's code, or a smaller number for a dim under `...`. Those line up from the right.
type Label = u8;

/// An operand with a label for each dim, none of them twice.
struct Term {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Sums products as `equation` says, as in `"bij,bjk->bik"`.
    ///
    /// `...` stands for any dims, and sizes of 1 broadcast. With no `->`, the result has the letters
    /// that occur once, sorted. Operands are multiplied from the left.
    pub fn einsum(equation: &str, operands: &[impl Borrow<Self>]) -> Result<Self> {
        let operands: Vec<&Self> = operands.iter().map(Borrow::borrow).collect();
        let (labels, output) = parse(equation, &operands)?;
        let dtype = operands[0].dtype();
        for other in operands.iter().map(|it| it.dtype()) {
            require!(
                other == dtype,
                OP,
                "dtypes {dtype} and {other} differ; cast one of them"
            );
        }
        Self::composed(OP, || {
            let term =
                |(x, labels): (&&Self, Vec<_>)| Term::new(x.cast(dtype.accumulator())?, labels);
            let terms = operands.iter().zip(labels).map(term);
            contract(terms.collect::<Result<_>>()?, &output)?.cast(dtype)
        })
    }
}

/// The labels of each operand, and of the result.
fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let equation = equation.replace(' ', "");
    let (left, right) = match equation.split_once("->") {
        Some((left, right)) => (left, Some(right)),
        None => (&*equation, None),
    };
    let (terms, given) = (left.split(',').count(), operands.len());
    require!(
        terms == given,
        OP,
        "`{equation}` takes {terms} operands, got {given}"
    );
    let mut most_dots = 0;
    let mut inputs = Vec::new();
    for (term, operand) in left.split(',').zip(operands) {
        let dots = (operand.rank() + 3).saturating_sub(term.len());
        let labels = spell(term, dots)?;
        let shape = operand.shape();
        require!(
            labels.len() == shape.len(),
            OP,
            "`{term}` does not fit shape {shape:?}"
        );
        most_dots = most_dots.max(if term.contains('.') { dots } else { 0 });
        inputs.push(labels);
    }
    let mut uses = BTreeMap::new();
    for &label in inputs.iter().flatten() {
        *uses.entry(label).or_insert(0) += 1;
    }
    let Some(right) = right else {
        uses.retain(|label, count| *count == 1 || !label.is_ascii_alphabetic());
        return Ok((inputs, uses.into_keys().collect()));
    };
    let output = spell(right, most_dots)?;
    for label in &output {
        let letter = char::from(*label);
        require!(
            uses.remove(label).is_some(),
            OP,
            "the result of `{equation}` has `{letter}` twice, or no operand has it"
        );
    }
    Ok((inputs, output))
}

fn spell(term: &str, dots: usize) -> Result<Vec<Label>> {
    let (before, dots, after) = match term.split_once("...") {
        Some((before, after)) => (before, dots, after),
        None => (term, 0, ""),
    };
    let is_valid = before
        .bytes()
        .chain(after.bytes())
        .all(|it| it.is_ascii_alphabetic());
    require!(
        is_valid,
        OP,
        "`{term}` must be letters, with at most one `...`"
    );
    let under_dots = (MAX_RANK - dots..MAX_RANK).map(|place| place as Label);
    Ok(before
        .bytes()
        .chain(under_dots)
        .chain(after.bytes())
        .collect())
}

fn contract(mut terms: Vec<Term>, output: &[Label]) -> Result<Tensor> {
    let mut sizes = BTreeMap::new();
    for (&label, &size) in terms
        .iter()
        .flat_map(|it| it.labels.iter().zip(it.tensor.shape()))
    {
        let known = sizes.entry(label).or_insert(size);
        if *known == 1 {
            *known = size;
        } else if size != 1 && size != *known {
            return Err(disagreement(label, [*known, size]));
        }
    }
    for term in &mut terms {
        term.tensor = term
            .tensor
            .expand(Vec::from_iter(term.labels.iter().map(|it| sizes[it])))?;
    }
    let mut product = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let later: Vec<_> = terms
            .iter()
            .flat_map(|it| &it.labels)
            .chain(output)
            .copied()
            .collect();
        let left = product.sum_except(&[&later[..], &next.labels].concat())?;
        let right = next.sum_except(&[&later[..], &left.labels].concat())?;
        let pick = |term: &Term, wanted: &dyn Fn(&Label) -> bool| -> Vec<_> {
            term.labels.iter().copied().filter(wanted).collect()
        };
        let batch = pick(&left, &|it| right.labels.contains(it) && later.contains(it));
        let inner = pick(&left, &|it| !later.contains(it));
        let rows = pick(&left, &|it| !right.labels.contains(it));
        let columns = pick(&right, &|it| !left.labels.contains(it));
        let matrices = |term: &Term, groups: [&[Label]; 3]| {
            let shape = groups.map(|group| group.iter().map(|it| sizes[it]).product::<usize>());
            term.arranged(&groups.concat())?.reshape(shape)
        };
        let (a, b) = (
            matrices(&left, [&batch, &rows, &inner])?,
            matrices(&right, [&batch, &inner, &columns])?,
        );
        let tensor = if inner.is_empty() {
            a.mul(&b)
        } else {
            a.matmul(&b)
        }?;
        let labels = [batch, rows, columns].concat();
        let tensor = tensor.reshape(Vec::from_iter(labels.iter().map(|it| sizes[it])))?;
        product = Term { tensor, labels };
    }
    product.sum_except(output)?.arranged(output)
}

fn disagreement(label: Label, [first, second]: [usize; 2]) -> CoreError {
    let name = match char::from(label) {
        letter if letter.is_ascii_alphabetic() => format!("`{letter}`"),
        _ => "a dim under `...`".into(),
    };
    CoreError::invalid_argument(OP, format!("{name} has the sizes {first} and {second}"))
}

impl Term {
    /// Takes the diagonal wherever a label repeats.
    fn new(mut tensor: Tensor, mut labels: Vec<Label>) -> Result<Self> {
        let repeat = |labels: &[Label]| {
            let earlier =
                |at: usize| Some((labels[..at].iter().position(|&it| it == labels[at])?, at));
            (0..labels.len()).find_map(earlier)
        };
        while let Some((first, second)) = repeat(&labels) {
            let (label, sizes) = (
                labels.remove(second),
                [first, second].map(|dim| tensor.shape()[dim]),
            );
            if sizes[0] != sizes[1] {
                return Err(disagreement(label, sizes));
            }
            tensor = tensor.diagonal(0, first, second)?;
            labels[first..].rotate_left(1);
        }
        Ok(Self { tensor, labels })
    }

    fn sum_except(mut self, kept: &[Label]) -> Result<Self> {
        let dims = (0..self.labels.len()).filter(|&dim| !kept.contains(&self.labels[dim]));
        let dims: Vec<_> = dims.collect();
        if !dims.is_empty() {
            self.tensor = self.tensor.sum(dims, false)?;
            self.labels.retain(|label| kept.contains(label));
        }
        Ok(self)
    }

    fn arranged(&self, order: &[Label]) -> Result<Tensor> {
        let dim = |label| self.labels.iter().position(|own| own == label);
        self.tensor
            .permute(Vec::from_iter(order.iter().filter_map(dim)))
    }
}
