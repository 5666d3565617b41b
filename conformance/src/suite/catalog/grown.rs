//! The catalog's calls again, at sizes where a backend has other kernels.
//!
//! A tiled or split kernel is written apart from the plain one, and forgets other things: a NaN, an
//! attribute, a stride. So each unusual call is grown, and each op's first in every layout.

use serde_json::{Value, json};
use tensorjack::DType;

use super::Scope::{Only, Views};
use super::entry::{Entry, entry};
use super::{Form, Operand, families};
use crate::suite::values::{Fill, SPECIALS};

/// Past what fits a workgroup's registers, its shared memory, and one workgroup. None is whole tiles.
const LANES: [usize; 3] = [1100, 4201, 17_003];

const MOST_WORK: usize = 1 << 24;

pub fn entries() -> Vec<Entry> {
    let mut entries = Vec::new();
    for (family, of_family) in families() {
        for Entry { op, dtypes, forms } in of_family {
            let unusual = forms
                .iter()
                .skip(1)
                .filter(|form| form.is_unlike(&forms[0], dtypes));
            let in_layouts = grown_first(family, op, dtypes[0], &forms).into_iter();
            let others = unusual.flat_map(|form| {
                let mut sizes = grown(family, op, dtypes[0], form);
                sizes.extend(in_other_dtypes(form, &sizes, dtypes));
                sizes.into_iter().flat_map(Form::with_one_bad_index)
            });
            let others: Vec<_> = in_other_dtypes(&forms[0], in_layouts.as_slice(), dtypes)
                .into_iter()
                .chain(others)
                .collect();
            let forms = in_layouts
                .map(|form| Form {
                    scope: Views,
                    ..form
                })
                .chain(others);
            entries.push(entry(op, dtypes, forms));
        }
    }
    entries
}

/// One of the `grown` sizes of `form` in a half type and in integers, which have kernels of their own.
fn in_other_dtypes(form: &Form, grown: &[Form], dtypes: &[DType]) -> Vec<Form> {
    let has = |dtype: &DType| *dtype != dtypes[0] && !form.layouts(*dtype, dtypes).is_empty();
    let others = [DType::F16, DType::I32, DType::U32].into_iter().filter(has);
    let middle = grown.get(grown.len() / 2);
    others
        .filter_map(|dtype| Some(middle?.variant(Only(dtype), &middle?.label)))
        .collect()
}

/// An op's first form with both of its last dims past a tile, and in its own grown sizes.
pub fn grown_first(family: &str, op: &str, dtype: DType, forms: &[Form]) -> Vec<Form> {
    let first = &forms[0];
    let is_plain = matches!(
        family,
        "movement" | "elementwise" | "reduction" | "indexing"
    );
    if !is_plain {
        return grown(family, op, dtype, first)
            .into_iter()
            .take(2)
            .collect();
    }
    if family == "elementwise" && !super::limits::is_typical(op) || !first.has_operands() {
        return Vec::new();
    }
    // Whole tiles, and ragged ones.
    let tiles = [[128, 64], [131, 70]].map(|[rows, columns]| {
        let shape = &first.operands[0].shape;
        let (height, width) = (shape[shape.len().saturating_sub(2)], shape[shape.len() - 1]);
        let form = first.resized(|size| match size {
            1 => 1,
            _ if size == width => columns,
            _ if size == height => rows,
            _ => size,
        });
        form.variant(Only(dtype), format!("grown-{rows}x{columns}"))
    });
    tiles
        .into_iter()
        .filter(|form| form.dry_run(op, dtype).is_ok())
        .collect()
}

fn grown(family: &str, op: &str, dtype: DType, form: &Form) -> Vec<Form> {
    let mut forms = Vec::new();
    let mut add = |label: &dyn std::fmt::Display, change: &dyn Fn(&mut Form)| {
        let mut grown = form.variant(Only(dtype), format!("grown-{label}-{}", form.label));
        change(&mut grown);
        grown.thin_out();
        let is_quick = grown
            .dry_run(op, dtype)
            .is_ok_and(|run| run.work <= MOST_WORK);
        forms.extend(is_quick.then_some(grown));
    };
    let shape = |operand: usize| &form.operands[operand].shape[..];
    match (family, op) {
        ("movement" | "extended", _) => {}
        ("elementwise", _) if form.label.ends_with("wide") => add(&"long", &|form| {
            form.operands
                .iter_mut()
                .for_each(|operand| operand.shape = vec![super::constants::MANY]);
        }),
        ("elementwise", _)
            if form.label.ends_with("special")
                && !form.label.contains("number")
                && op != "cast" =>
        {
            add(&"long", &|form| {
                // Each operand cycles through the special values, and the last is the fastest.
                let long = SPECIALS * if form.operands.len() == 1 { 3685 } else { 217 };
                form.operands
                    .iter_mut()
                    .last()
                    .into_iter()
                    .flat_map(|it| it.shape.last_mut())
                    .for_each(|size| *size = long);
            })
        }
        ("elementwise", _) => {}
        ("indexing", _) => add(&"long", &|form| {
            let count = form.operands[1]
                .shape
                .iter()
                .rev()
                .nth(usize::from(shape(1).len() > 1));
            let count = count.copied().unwrap_or(1);
            for operand in &mut form.operands[1..] {
                let dim = operand.shape.iter().rposition(|&size| size == count);
                dim.into_iter().for_each(|dim| operand.shape[dim] = 4201);
            }
        }),
        (_, "rope") => {
            for (positions, width) in [(131, 128), (70, 80)] {
                add(&width, &|form| {
                    for (place, operand) in form.operands.iter_mut().enumerate() {
                        if let [.., rows, columns] = &mut operand.shape[..] {
                            (*rows, *columns) =
                                (positions, if place == 0 { width } else { width / 2 });
                        }
                    }
                });
            }
        }
        (_, "attention" | "attention_backward") => {
            let (queries, keys) = (shape(0)[2], shape(1)[2]);
            let sizes = [[70, 200], [1, 1100], [150, 67]];
            for [new_queries, new_keys] in &sizes[..if op == "attention" { 3 } else { 1 }] {
                add(&format_args!("{new_queries}x{new_keys}"), &|form| {
                    let masks = if op == "attention" { 3 } else { 4 };
                    for (place, operand) in form.operands.iter_mut().enumerate() {
                        match (place, &mut operand.shape[..]) {
                            (1 | 2, [.., length, _]) => *length = *new_keys,
                            (_, [.., length, _]) if place < masks => *length = *new_queries,
                            (_, [.., rows, columns]) => {
                                *rows = if *rows == queries { *new_queries } else { 1 };
                                *columns = if *columns == keys { *new_keys } else { 1 };
                            }
                            _ => {}
                        }
                    }
                });
            }
        }
        ("product", _) if shape(0).len() > 1 && shape(1).len() > 1 => {
            for [m, k, n] in [[128, 64, 128], [70, 130, 67], [1, 1100, 131], [3, 9001, 19]] {
                add(&super::sized(&[m, k, n]), &|form| {
                    let right = if op == "linear" { [n, k] } else { [k, n] };
                    for (operand, sizes) in
                        form.operands.iter_mut().zip([&[m, k][..], &right, &[n]])
                    {
                        let start = operand.shape.len() - sizes.len();
                        operand.shape[start..].copy_from_slice(sizes);
                    }
                });
            }
        }
        ("product" | "quantized", _) => {}
        (_, "conv1d" | "conv2d" | "conv_transpose2d") => {
            let is_depthwise = shape(1)[1] == 1;
            add(&"channels", &|form| {
                let factor = if is_depthwise { 8 } else { 16 };
                form.operands[0].shape[1] *= factor;
                form.operands[1].shape[0] *= factor;
                form.operands
                    .iter_mut()
                    .skip(2)
                    .for_each(|bias| bias.shape[0] *= factor);
                match form.attributes.get_mut("groups").filter(|_| is_depthwise) {
                    Some(groups) => *groups = json!(groups.as_u64().unwrap_or(1) * factor as u64),
                    None => form.operands[1].shape[1] *= factor,
                }
            });
            add(&"image", &|form| {
                form.operands[0].shape[2..]
                    .iter_mut()
                    .for_each(|side| *side = *side * 8 + 1)
            });
        }
        (_, "max_pool2d" | "avg_pool2d" | "batch_norm") => {
            add(&"image", &|form| {
                form.operands[0].shape[2..]
                    .iter_mut()
                    .for_each(|side| *side = *side * 8 + 1)
            });
        }
        ("vision", _) => {}
        (_, "cross_entropy" | "cross_entropy_backward")
            if matches!(form.operands[1].fill, Fill::Cycle(_)) =>
        {
            add(&"rows", &|form| {
                form.operands[..2]
                    .iter_mut()
                    .for_each(|it| it.shape[0] = 4201)
            });
            // A target that is refused for being past the end would no longer be.
            if !form.refused {
                add(&"classes", &|form| form.operands[0].shape[1] *= 601);
            }
        }
        // The rest work along lanes.
        _ => {
            let along = form
                .attributes
                .get("dim")
                .or_else(|| form.attributes.get("dims")?.get(0));
            let rank = shape(0).len();
            let dim = along
                .and_then(Value::as_i64)
                .unwrap_or(-1)
                .rem_euclid(rank as i64) as usize;
            let lengths = if op.ends_with("_backward") {
                &LANES[1..2]
            } else {
                &LANES
            };
            for &length in lengths.iter().filter(|_| rank <= 3 && op != "prod") {
                add(&length, &|form| {
                    let (lane, lanes) = (
                        shape(0)[dim],
                        shape(0).iter().product::<usize>() / shape(0)[dim],
                    );
                    for operand in &mut form.operands {
                        let is_lanes = operand.shape.len() == rank;
                        for (at, size) in operand.shape.iter_mut().enumerate() {
                            match (is_lanes && at == dim) || (!is_lanes && *size == lane) {
                                true => *size = length,
                                false if lanes > 9 => *size = (*size).min(3),
                                false => {}
                            }
                        }
                    }
                });
            }
        }
    }
    forms
}

impl Form {
    /// Whether this small call has values, attributes or operands that `first` does not.
    fn is_unlike(&self, first: &Self, dtypes: &[DType]) -> bool {
        let manner = |form: &Self| {
            let operands = form
                .operands
                .iter()
                .map(|it| (it.fill, it.dtype, it.shape.len()));
            format!(
                "{:?}",
                (Vec::from_iter(operands), &form.attributes, &form.applied)
            )
        };
        let sizes = self.operands.iter().flat_map(|operand| &operand.shape);
        self.has_operands()
            && (2..=6000).contains(&self.largest_operand())
            && sizes.copied().all(|size| size > 0)
            && !self.layouts(dtypes[0], dtypes).is_empty()
            // Such a form is there for its size.
            && !self.label.starts_with(|first: char| first.is_ascii_digit())
            && manner(self) != manner(first)
    }

    /// A refused call with its one bad index first, in between and last, since each workgroup
    /// checks only its own. Any other call is as it was.
    fn with_one_bad_index(self) -> Vec<Self> {
        let (
            true,
            Some(Operand {
                shape,
                fill: Fill::Cycle(values),
                ..
            }),
        ) = (self.refused, self.operands.get(1))
        else {
            return vec![self];
        };
        let (count, bad) = (shape.iter().product::<usize>(), values[values.len() - 1]);
        let placed = |(place, at)| {
            let form = self.variant(self.scope, format!("{}-{place}", self.label));
            form.fill(1, Fill::Once(bad, at))
        };
        [("first", 0), ("between", count / 2), ("last", count - 1)]
            .map(placed)
            .into()
    }

    /// Leaves a few sprinkled values in each operand, so that some lanes and tiles lack them.
    fn thin_out(&mut self) {
        for operand in &mut self.operands {
            if let Fill::Sprinkled(_, period @ 3..) = &mut operand.fill {
                *period = (*period).max(operand.shape.iter().product::<usize>() / 5);
            }
        }
    }
}
