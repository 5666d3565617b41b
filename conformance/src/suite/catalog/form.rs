//! One call of an op, and the cases that it makes.

use serde_json::{Map, Value};
use tensorjack::DType::{self, BF16, Bool, I32, I64, U8, U32};
use tensorjack::Result;
use tensorjack::op::Op;

use super::constants::{INFINITIES, NAN};
use crate::array::{Array, count};
use crate::case::dry_run::DryRun;
use crate::case::{CaseTensor, Script, Step};
use crate::number::FloatFormat;
use crate::suite::layout::Layout;
use crate::suite::values::{Fill, Rng};

/// The dtypes and layouts that a form is worth running in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Scope {
    /// Every dtype in every layout.
    Grid,
    /// The same, but for the layout that repeats rows, which makes a matrix singular.
    DistinctRows,
    /// One dtype of each width up to four bytes, in every layout.
    Layouts,
    /// Every dtype.
    Dtypes,
    /// Every float dtype.
    Floats,
    /// Every integer dtype.
    Integers,
    /// One dtype of each width up to four bytes: narrow ones are packed or vectorized differently.
    Widths,
    /// The op's first dtype.
    Once,
    /// The op's first dtype, in every layout.
    Views,
    Only(DType),
}

#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub shape: Vec<usize>,
    /// The case's dtype, if none.
    pub dtype: Option<DType>,
    pub fill: Fill,
    /// Its own place in a buffer, whatever the case's layout. If that is larger, `shape` is a tile.
    pub view: Option<tensorjack::Layout>,
}

impl Operand {
    pub fn is_index(&self) -> bool {
        matches!(self.dtype, Some(U32 | I32 | I64))
    }

    fn placed(&self) -> tensorjack::Layout {
        let dense = || tensorjack::Layout::dense(&self.shape);
        self.view.clone().unwrap_or_else(dense)
    }
}

/// One call of an op, not yet given a dtype, a layout or values.
#[derive(Clone, Debug)]
pub(crate) struct Form {
    pub label: String,
    /// Whether only a thorough run has it.
    pub thorough: bool,
    pub(super) scope: Scope,
    pub(super) operands: Vec<Operand>,
    pub(super) attributes: Map<String, Value>,
    pub(super) applied: Option<Op>,
    pub(super) refused: bool,
}

/// A call on operands of these shapes, with ordinary values.
pub(super) fn form(scope: Scope, label: impl ToString, shapes: &[&[usize]]) -> Form {
    let operand = |shape: &&[usize]| Operand {
        shape: shape.to_vec(),
        dtype: None,
        fill: Fill::Ordinary,
        view: None,
    };
    Form {
        label: label.to_string(),
        thorough: false,
        scope,
        operands: shapes.iter().map(operand).collect(),
        attributes: Map::new(),
        applied: None,
        refused: false,
    }
}

/// The call that `build` makes of `sizes`, with values that [repeat](crate::case::tiling) along
/// them. The op must treat the positions along each alike and apart, and no attribute may depend on one.
pub(super) fn tiled<const N: usize>(sizes: [usize; N], build: impl Fn([usize; N]) -> Form) -> Form {
    tiled_by(sizes, std::array::from_fn(|i| [13, 11][i]), build)
}

/// As [`tiled`], with these odd periods.
pub(super) fn tiled_by<const N: usize>(
    sizes: [usize; N],
    periods: [usize; N],
    build: impl Fn([usize; N]) -> Form,
) -> Form {
    let mut tile = build(std::array::from_fn(|i| sizes[i].min(periods[i])));
    for (operand, whole) in tile.operands.iter_mut().zip(build(sizes).operands) {
        if operand.shape != whole.shape || whole.view.is_some() {
            operand.view = Some(whole.placed());
        }
    }
    tile
}

/// A label such as `3x257`.
pub(super) fn sized(shape: &[usize]) -> String {
    match shape {
        [] => "rank-0".into(),
        _ => shape
            .iter()
            .map(usize::to_string)
            .collect::<Vec<_>>()
            .join("x"),
    }
}

impl Form {
    pub(super) fn set(mut self, attribute: &str, value: impl Into<Value>) -> Self {
        self.attributes.insert(attribute.into(), value.into());
        self
    }

    pub(super) fn fill(mut self, operand: usize, fill: Fill) -> Self {
        self.operands[operand].fill = fill;
        self
    }

    pub(super) fn fill_all(mut self, fill: Fill) -> Self {
        self.operands
            .iter_mut()
            .for_each(|operand| operand.fill = fill);
        self
    }

    pub(super) fn typed(mut self, operand: usize, dtype: DType) -> Self {
        self.operands[operand].dtype = Some(dtype);
        self
    }

    /// The call with each size replaced, in its operands, their values and its attributes alike.
    pub(super) fn resized(&self, mut resize: impl FnMut(usize) -> usize) -> Self {
        let mut form = self.clone();
        for operand in &mut form.operands {
            operand
                .shape
                .iter_mut()
                .for_each(|size| *size = resize(*size));
        }
        for operand in &mut form.operands {
            match (operand.is_index(), &mut operand.fill) {
                (true, Fill::Between(_, size)) => *size = resize(*size as usize) as f64,
                (_, Fill::Ascending(size) | Fill::Dominant(size, _)) => *size = resize(*size),
                _ => {}
            }
        }
        for key in ["shape", "n", "groups"] {
            let values = match form.attributes.get_mut(key) {
                Some(Value::Array(items)) => &mut items[..],
                Some(one) => std::slice::from_mut(one),
                None => continue,
            };
            for value in values {
                if let Some(size) = value.as_u64() {
                    *value = resize(size as usize).into();
                }
            }
        }
        form
    }

    pub(super) fn strided(mut self, operand: usize, strides: &[usize]) -> Self {
        let operand = &mut self.operands[operand];
        let dims = operand.shape.iter().copied().zip(strides.iter().copied());
        operand.view = Some(tensorjack::Layout::strided(dims, 0));
        self
    }

    /// Lays `[batch, heads, positions, width]` out as a projection leaves it, the heads side by side.
    pub(super) fn by_position(self, operand: usize) -> Self {
        let shape = &self.operands[operand].shape;
        let (row, width) = (shape[1] * shape[3], shape[3]);
        let strides = [shape[2] * row, width, row, 1];
        self.strided(operand, &strides)
    }

    /// Runs `op` as it is, for what no step of its own can spell.
    pub(super) fn applying(self, op: impl Into<Op>) -> Self {
        Self {
            applied: Some(op.into()),
            ..self
        }
    }

    /// The call must fail, with an error that names the op.
    pub(super) fn refused(mut self) -> Self {
        self.refused = true;
        self
    }

    pub(super) fn variant(&self, scope: Scope, label: impl ToString) -> Self {
        Self {
            scope,
            label: label.to_string(),
            ..self.clone()
        }
    }

    /// This call with NaN, and then infinities, in one of `period` elements of its first operand.
    pub(super) fn non_finite(&self, period: usize) -> [Self; 2] {
        [("nan", NAN), ("infinite", INFINITIES)].map(|(label, values)| {
            self.variant(Scope::Floats, label)
                .fill(0, Fill::Sprinkled(values, period))
        })
    }

    /// This call with each kind of unusual value in its first operand.
    pub(super) fn unusual(&self, period: usize) -> [Self; 4] {
        let [nan, infinite] = self.non_finite(period);
        let huge = self.variant(Scope::Dtypes, "huge").fill(0, Fill::Huge);
        [
            nan,
            infinite,
            huge,
            self.variant(Scope::Floats, "tiny").fill(0, Fill::Tiny),
        ]
    }

    /// The layouts to run in for `dtype`, which is one of the op's `dtypes`. There may be none.
    pub fn layouts(&self, dtype: DType, dtypes: &[DType]) -> Vec<Layout> {
        let (is_first, is_float) = (dtype == dtypes[0], FloatFormat::of(dtype).is_some());
        let wanted = match self.scope {
            Scope::Grid | Scope::DistinctRows | Scope::Dtypes => true,
            Scope::Floats => is_float,
            Scope::Integers => !is_float && dtype != Bool,
            Scope::Layouts | Scope::Widths => is_first || matches!(dtype, BF16 | U8),
            Scope::Once | Scope::Views => is_first,
            Scope::Only(only) => dtype == only,
        };
        let strided = matches!(self.scope, Scope::Grid | Scope::Layouts);
        match self.operands.len() {
            _ if !wanted => Vec::new(),
            _ if self.scope == Scope::DistinctRows => Layout::UNIFORM[..4].to_vec(),
            1 if self.scope == Scope::Views => {
                [&[Layout::Contiguous][..], &Layout::VIEWS[..7]].concat()
            }
            _ if self.scope == Scope::Views => [&[Layout::Contiguous][..], &Layout::VIEWS].concat(),
            2.. if strided && is_first => [
                &Layout::UNIFORM[..],
                &[Layout::FirstStrided, Layout::RestStrided],
            ]
            .concat(),
            1.. if strided => Layout::UNIFORM.to_vec(),
            _ => vec![self.plain_layout()],
        }
    }

    /// The layout that leaves each operand as the form has it.
    pub fn plain_layout(&self) -> Layout {
        match self.operands.iter().all(|it| it.placed().is_dense()) {
            true => Layout::Contiguous,
            false => Layout::Strided,
        }
    }

    pub fn has_operands(&self) -> bool {
        !self.operands.is_empty()
    }

    /// Whether an operand or a result has more elements than fill 128 MiB of `f32`.
    pub fn is_vast(&self, op: &str, dtype: DType) -> bool {
        let is_vast = |elements| elements > 1 << 25;
        let gives_vast = |run: DryRun| run.outputs.iter().any(|shape| is_vast(count(shape)));
        // Only a tiled form is so large.
        let is_tiled = self.operands.iter().any(|operand| operand.view.is_some());
        is_tiled
            && (is_vast(self.largest_operand()) || self.dry_run(op, dtype).is_ok_and(gives_vast))
    }

    /// The elements of the largest operand.
    pub fn largest_operand(&self) -> usize {
        let sizes = self.operands.iter().map(|it| it.placed().numel());
        sizes.max().unwrap_or(0)
    }

    pub fn case(&self, name: &str, op: &str, dtype: DType, layout: Layout) -> Script {
        let mut rng = Rng::from_name(name);
        self.script(name, op, dtype, |place, operand| {
            let dtype = operand.dtype.unwrap_or(dtype);
            let array = operand.fill.array(dtype, &operand.shape, &mut rng);
            match operand.fill {
                _ if operand.view.is_some() => CaseTensor::viewed(array, operand.placed()),
                // Packed rows may repeat, but one byte repeated along a row is no valid block.
                Fill::Blocks(_) => layout.apply(array, 0),
                _ => layout.apply(array, place),
            }
        })
    }

    pub(super) fn dry_run(&self, op: &str, dtype: DType) -> Result<DryRun> {
        let valueless = |_, operand: &Operand| {
            let array = Array::new(operand.dtype.unwrap_or(dtype), &[0], []);
            CaseTensor::viewed(array, operand.placed())
        };
        self.script("", op, dtype, valueless).dry_run()
    }

    fn script(
        &self,
        name: &str,
        op: &str,
        dtype: DType,
        mut input: impl FnMut(usize, &Operand) -> CaseTensor,
    ) -> Script {
        let (mut case, mut args) = (Script::named(name), Vec::new());
        for (place, operand) in self.operands.iter().enumerate() {
            args.push(format!("x{place}"));
            case.inputs
                .insert(args[place].clone(), input(place, operand));
        }
        let mut attributes = self.attributes.clone();
        if args.is_empty() {
            attributes.insert("dtype".into(), dtype.to_string().into());
        }
        let out: &[&str] = match op {
            "sort" | "topk" => &["values", "indices"],
            "attention_backward" => &["grad_q", "grad_k", "grad_v"],
            "batch_norm_training" => &["y", "mean", "variance"],
            "batch_norm_training_backward" => &["grad_x", "grad_weight", "grad_bias"],
            "lstm" => &["hiddens", "cells", "gates"],
            "lstm_backward" => &["grad_x", "grad_hidden", "grad_cell"],
            _ => &["y"],
        };
        case.outputs = out.iter().map(|name| name.to_string()).collect();
        case.expect_error = self
            .refused
            .then(|| vec![self.applied.as_ref().map_or(op, Op::name).into()]);
        let (op, attributes) = self
            .applied
            .as_ref()
            .map_or((op, attributes), |op| ("apply", Step::applying(op)));
        case.steps.push(Step {
            op: op.into(),
            args,
            out: case.outputs.clone(),
            attributes,
        });
        case
    }
}
