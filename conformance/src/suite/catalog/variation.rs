//! New forms from those of the catalog. The interface says which of them are valid.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use tensorjack::DType;
use tensorjack::op::Op;

use super::Form;
use crate::array::count;
use crate::oracle;
use crate::suite::Layout;
use crate::suite::values::{Fill, Rng};

/// Points whose pixel coordinates `f32` holds exactly. Of any others, some round across the middle
/// between two pixels, and then either is rightly the nearest.
const EXACT_POINTS: &[f64] = &[
    0.0, -1.0, 0.3125, 1.0, -0.5, 1.1875, -0.8125, 0.75, -1.5625, 0.0625, 0.9375,
];

/// Calls, each with words on how it differs from another.
pub type Variants = Vec<(String, Form)>;

/// Calls of the same shapes as `first` that differ from it in one attribute, or in two that
/// together leave the result's shape as it is. `forms` lend their attributes.
pub fn of_attributes(op: &str, dtype: DType, first: &Form, forms: &[Form]) -> Variants {
    const OF_EACH_KIND: usize = 4;
    let shapes = |form: &Form| form.dry_run(op, dtype).ok().map(|run| run.outputs);
    let (singles, same) = (first.neighbours(forms), shapes(first));
    let mut reshaping = singles.clone();
    reshaping
        .retain(|it| first.applied.is_none() && shapes(&it.2).is_some_and(|it| Some(it) != same));
    let pairs = reshaping.iter().flat_map(|(key, value, form)| {
        let later = reshaping.iter().filter(move |other| other.0 > *key);
        later.map(move |(other, other_value, _)| {
            let words = format!("{key}={value} and {other}={other_value}");
            (
                format!("{key} {other}"),
                words,
                form.clone().set(other, other_value.clone()),
            )
        })
    });
    let pairs = pairs.filter(|pair| shapes(&pair.2) == same);
    let singles = singles
        .into_iter()
        .map(|(key, value, form)| (key.clone(), format!("{key}={value}"), form));
    let mut taken = BTreeMap::new();
    let variants = singles.chain(pairs).filter(|(kind, _, form)| {
        let taken = taken.entry(kind.clone()).or_insert(0);
        let is_taken = *taken < OF_EACH_KIND && form.is_valid(op, dtype);
        *taken += usize::from(is_taken);
        is_taken
    });
    variants.map(|(_, words, form)| (words, form)).collect()
}

/// Calls that share much with `first`: all sizes but one, the sizes in another order, or all
/// operands but the last.
pub fn of_shapes(op: &str, dtype: DType, first: &Form) -> Variants {
    let shapes = first.operands.iter().map(|operand| &operand.shape);
    let sizes: BTreeSet<_> = shapes.flatten().copied().collect();
    let mut variants = Variants::new();
    for &size in &sizes {
        let doubled = first.resized(|it| if it == size { 2 * it } else { it });
        variants.push((format!("{} in place of {size}", 2 * size), doubled));
        if let Some(&next) = sizes.range(size + 1..).next() {
            let swapped = first.resized(|it| {
                if it == size || it == next {
                    size + next - it
                } else {
                    it
                }
            });
            variants.push((format!("the sizes {size} and {next} swapped"), swapped));
        }
    }
    if first.operands.len() > 1 {
        let mut fewer = first.clone();
        fewer.operands.pop();
        variants.push(("one operand fewer".into(), fewer));
    }
    variants.retain(|(_, form)| form.is_valid(op, dtype));
    variants
}

/// Values that differ from `value` in one place, by a little and by more.
fn near(value: &Value) -> Vec<Value> {
    match value {
        Value::Bool(flag) => vec![json!(!flag)],
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(whole), _) => [1, -1].map(|step| json!(whole.saturating_add(step))).into(),
            (None, Some(real)) if number.is_f64() => vec![json!(real * 1.01), json!(real + 0.25)],
            _ => Vec::new(),
        },
        Value::Array(items) => {
            let changed = |i: usize| {
                near(&items[i]).into_iter().take(1).map(move |item| {
                    let mut items = items.clone();
                    items[i] = item;
                    Value::Array(items)
                })
            };
            let reversed = Value::from_iter(items.iter().rev().cloned());
            (0..items.len())
                .flat_map(changed)
                .chain([reversed])
                .collect()
        }
        _ => Vec::new(),
    }
}

/// The pointer to each attribute in a serialized op.
fn leaves(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            for (key, field) in fields {
                leaves(field, format!("{pointer}/{key}"), found);
            }
        }
        _ => found.push(pointer),
    }
}

impl Form {
    /// The call with `step` more keys, if it is attention, or else more along its first operand's rows.
    pub fn lengthened(&self, op: &str, step: usize) -> Self {
        let length = match (op, &self.operands[0].shape[..]) {
            ("attention", _) => self.operands[1].shape[2],
            (_, shape) => shape[shape.len() - 1],
        };
        let batch = self.operands[0].shape[0];
        self.resized(|size| match size {
            _ if size == length => size + step,
            _ if size == batch => 1,
            _ => size,
        })
    }

    pub fn is_applied(&self) -> bool {
        self.applied.is_some()
    }

    /// This call with one attribute changed, to a value near its own or to that of one of `others`.
    fn neighbours(&self, others: &[Self]) -> Vec<(String, Value, Self)> {
        let mut found: Vec<(String, Value, Self)> = Vec::new();
        let mut add = |key: &str, value: Value, form| {
            if !found.iter().any(|known| known.0 == key && known.1 == value) {
                found.push((key.into(), value, form));
            }
        };
        if let Some(applied) = &self.applied {
            let (whole, mut pointers) = (json!(applied), Vec::new());
            leaves(&whole, String::new(), &mut pointers);
            for pointer in pointers {
                for value in whole.pointer(&pointer).map(near).unwrap_or_default() {
                    let mut changed = whole.clone();
                    changed
                        .pointer_mut(&pointer)
                        .into_iter()
                        .for_each(|leaf| *leaf = value.clone());
                    if let Ok(op) = serde_json::from_value::<Op>(changed) {
                        let key = pointer.rsplit('/').next().unwrap_or_default();
                        add(key, value, self.clone().applying(op));
                    }
                }
            }
            // A format's bytes mean nothing in another.
            let applied_too = others.iter().filter_map(|other| other.applied.as_ref());
            for op in applied_too.filter(|op| *op != applied && !matches!(op, Op::Quantized(_))) {
                add("op", json!(op), self.clone().applying(op.clone()));
            }
            return found;
        }
        let own = self.attributes.iter();
        let nearby = own.flat_map(|(key, value)| near(value).into_iter().map(move |it| (key, it)));
        let borrowed = others.iter().flat_map(|other| &other.attributes);
        for (key, value) in nearby.chain(borrowed.map(|(key, value)| (key, value.clone()))) {
            if self.attributes.get(key) != Some(&value) {
                add(key, value.clone(), self.clone().set(key, value));
            }
        }
        found
    }

    /// Whether the interface takes the call, it is of a modest size, and its indices are in range.
    pub fn is_valid(&self, op: &str, dtype: DType) -> bool {
        const MOST_ELEMENTS: usize = 1 << 18;
        const MOST_WORK: usize = 1 << 23;
        let is_modest = self.largest_operand() <= MOST_ELEMENTS
            && self.dry_run(op, dtype).is_ok_and(|run| {
                run.work <= MOST_WORK && run.outputs.iter().all(|it| count(it) <= MOST_ELEMENTS)
            });
        let has_index = self.operands.iter().any(|operand| operand.is_index());
        let is_undefined = op == "arange" && !dtype.is_float() && self.has_fraction();
        is_modest
            && !is_undefined
            && (!has_index
                || oracle::evaluate(&self.case("", op, dtype, Layout::Contiguous)).is_ok())
    }

    /// The call with every index at its largest. A few that are drawn may all be in range by chance.
    pub fn with_largest_indices(&self) -> Self {
        let mut form = self.clone();
        for operand in form.operands.iter_mut().filter(|it| it.is_index()) {
            if let Fill::Between(low, high) = &mut operand.fill {
                *low = low.max(*high - 1.0);
            }
        }
        form
    }

    /// Whether the interface takes the call.
    pub fn is_accepted(&self, op: &str, dtype: DType) -> bool {
        self.dry_run(op, dtype).is_ok()
    }

    pub fn has_fraction(&self) -> bool {
        let mut numbers = self.attributes.values().filter_map(Value::as_f64);
        numbers.any(|number| number.fract() != 0.0)
    }

    /// Whether the call's result is well defined at any size, and with any attributes.
    pub fn can_vary(&self, op: &str, is_elementwise: bool) -> bool {
        let is_tame = |fill| match fill {
            Fill::Between(..) | Fill::Blocks(_) | Fill::Ordinary | Fill::Ties => true,
            _ => is_elementwise,
        };
        let are_tame = self.operands.iter().all(|operand| is_tame(operand.fill));
        are_tame && !self.refused && !self.may_overflow(op)
    }

    /// Whether it is a product that a larger size may overflow, in one order of its factors only.
    pub fn may_overflow(&self, op: &str) -> bool {
        let multiplies = op.ends_with("prod") || self.is_set("reduce", "prod");
        let mut factors = self.operands.iter().filter(|operand| !operand.is_index());
        multiplies && factors.any(|operand| matches!(operand.fill, Fill::Ordinary | Fill::Ties))
    }

    pub fn is_set(&self, attribute: &str, value: &str) -> bool {
        self.attributes.get(attribute).is_some_and(|it| it == value)
    }

    /// This call at other sizes, and at times with other attributes. It may not be valid.
    pub fn varied(&self, op: &str, others: &[Self], rng: &mut Rng) -> Self {
        let mut form = self.clone();
        for _ in 0..rng.below(3) {
            let neighbours = form.neighbours(others);
            if !neighbours.is_empty() {
                form = neighbours[rng.below(neighbours.len())].2.clone();
            }
        }
        if op == "grid_sample" && form.is_set("mode", "nearest") {
            form = form.fill(1, Fill::Cycle(EXACT_POINTS));
        }
        // One factor for all keeps the ratios that heads, groups and blocks need.
        let factor = (rng.below(3) == 0).then(|| 2 + rng.size(64));
        let mut sizes = BTreeMap::new();
        form.resized(|size| {
            *sizes.entry(size).or_insert_with(|| match factor {
                _ if size == 0 || rng.below(3) == 0 => size,
                Some(factor) => size * factor,
                None => rng.size(1 << 16),
            })
        })
    }
}
