//! Random chains of elementwise ops, which a backend may fuse.

use serde_json::{Map, json};
use tensorjack::op::{BinaryOp, ElementwiseOp};
use tensorjack::{DType, Device};

use super::layout::Layout;
use super::values::{Fill, Rng};
use crate::case::{Script, Step};

/// Chains for each dtype and layout. Each is a kernel of its own on a backend that fuses.
pub(super) const PER_LAYOUT: usize = 6;

/// A chain over square matrices and a row, with views, shared intermediates and several outputs.
///
/// Every op is monotonic in each operand, so that the oracle can carry its bounds through.
pub(super) fn chain(name: &str, dtype: DType, layout: Layout, device: &Device) -> Script {
    let mut chain = Chain {
        case: Script::named(name),
        rng: Rng::from_name(name),
        core_only: layout != Layout::Contiguous,
        half: [DType::F16, DType::BF16]
            .into_iter()
            .find(|&half| device.stores_dtype(half)),
    };
    let side = chain.rng.pick(&[5, 16, 37]);
    let shapes: [&[usize]; 3] = [&[side, side], &[side, side], &[side]];
    for (place, shape) in shapes.into_iter().enumerate() {
        let array = Fill::Between(-1.5, 1.5).array(dtype, shape, &mut chain.rng);
        chain
            .case
            .inputs
            .insert(format!("x{place}"), layout.apply(array, place));
    }
    let mut matrices = vec!["x1".to_string(), "x0".to_string()];
    // Past the length at which a backend is likely to cut a chain.
    let length = chain.rng.pick(&[3, 5, 8, 12, 40]);
    for _ in 0..length {
        let latest = matrices[matrices.len() - 1].clone();
        let other = matrices[chain.rng.below(matrices.len())].clone();
        matrices.push(chain.link(&latest, &other, dtype));
    }
    let shared = matrices[2 + chain.rng.below(length - 1)].clone();
    chain.case.outputs = vec![matrices[length + 1].clone(), shared];
    let outputs = 1 + chain.rng.below(2);
    chain.case.outputs.truncate(outputs);
    chain.case
}

struct Chain {
    case: Script,
    rng: Rng,
    core_only: bool,
    /// A half type that the device has.
    half: Option<DType>,
}

impl Chain {
    /// Adds a few steps on `x`. Values stay small, since all that multiplies them is.
    fn link(&mut self, x: &str, other: &str, dtype: DType) -> String {
        // A cast through a half type hides the small errors before it, so most f32 chains have none.
        let kinds = if dtype == DType::F32 && self.core_only {
            9
        } else {
            10
        };
        match self.rng.below(kinds) {
            0 | 1 => {
                let op = self.rng.pick(&["add", "sub", "maximum", "minimum"]);
                self.step(op, &[x, other], json!({}))
            }
            2 => {
                let product = self.step("mul", &[x, "x1"], json!({}));
                self.step("add", &[&product, "x2"], json!({}))
            }
            3 => {
                let op = self.rng.pick(&["neg", "relu", "sigmoid", "erf"]);
                self.step(op, &[x], json!({}))
            }
            4 => {
                let small = self.step("tanh", &[x], json!({}));
                self.step("exp", &[&small], json!({}))
            }
            5 => {
                let op = self
                    .rng
                    .pick(&[BinaryOp::Mul, BinaryOp::Add, BinaryOp::Sub]);
                let spec = ElementwiseOp::WithScalar {
                    op,
                    value: 0.3.into(),
                    reversed: self.rng.below(2) == 0,
                };
                self.step("apply", &[x], Step::applying(&spec.into()).into())
            }
            6 => {
                let flipped = self.step("transpose", &[x], json!({"dim0": 0, "dim1": 1}));
                self.step("sub", &[&flipped, other], json!({}))
            }
            7 => {
                let column = self.step("narrow", &[x], json!({"dim": 1, "start": 3, "length": 1}));
                self.step("add", &[x, &column], json!({}))
            }
            8 => {
                let condition = self.step("gt", &["x0", "x2"], json!({}));
                self.step("where", &[&condition, x, other], json!({}))
            }
            _ => {
                // A fused kernel must still round here.
                let through = match (dtype, self.half) {
                    (DType::F32, Some(half)) => half,
                    (DType::F32, None) => return self.step("neg", &[x], json!({})),
                    _ => DType::F32,
                };
                let cast = self.step("cast", &[x], json!({"dtype": through}));
                self.step("cast", &[&cast], json!({"dtype": dtype}))
            }
        }
    }

    fn step(&mut self, op: &str, args: &[&str], attributes: serde_json::Value) -> String {
        let out = format!("t{}", self.case.steps.len());
        self.case.steps.push(Step {
            op: op.into(),
            args: args.iter().map(|name| name.to_string()).collect(),
            out: vec![out.clone()],
            attributes: attributes.as_object().cloned().unwrap_or_else(Map::new),
        });
        out
    }
}
