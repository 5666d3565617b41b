//! ONNX's operators, each in terms of our ops. A family's file has its table and its functions.

mod activation;
mod arithmetic;
mod attention;
mod control;
mod conv;
mod create;
mod detection;
mod fused_attention;
mod index;
mod integer;
mod loss;
mod norm;
mod packed;
mod pool;
mod product;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod sequence;
mod shape;
mod signal;
mod window;

use tensorjack::{Result, Tensor};

use crate::ElementType;
use crate::call::{Call, invalid, typed};
use crate::program::Node;
use crate::run::Frame;
use crate::value::Value;

/// ONNX Runtime's own operators, which its quantizer and optimizer write.
const MICROSOFT: &str = "com.microsoft";

type One = fn(&Call<'_>) -> Result<Tensor>;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// One result, of the type of the operand at this place.
    Like(usize, One),
    Typed(ElementType, One),
    Many(fn(&Call<'_>) -> Result<Vec<Value>>),
    /// It runs a body.
    Control(fn(&Call<'_>, &mut Frame<'_>) -> Result<Vec<Value>>),
}

impl Lowering {
    pub fn apply(self, call: &Call<'_>) -> Result<Vec<Value>> {
        match self {
            Self::Like(place, lower) => call.like(place, [lower(call)?]),
            Self::Typed(kind, lower) => Ok(vec![typed(kind, &lower(call)?)?]),
            Self::Many(lower) => lower(call),
            Self::Control(_) => Err(invalid("it can only run within a graph")),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Operator {
    pub lowering: Lowering,
    /// How many of the first operands may be weights.
    pub learned: usize,
}

impl Operator {
    pub fn is_random(self, node: &Node) -> bool {
        let is_training = node.op_type == "Dropout" && matches!(node.inputs.get(2), Some(Some(_)));
        is_training || node.op_type.starts_with("Random") || node.op_type == "Bernoulli"
    }
}

pub fn find(domain: &str, name: &str) -> Option<Operator> {
    let families: &[fn(&str) -> Option<Lowering>] = match domain {
        "" => &[
            activation::find,
            arithmetic::find,
            attention::find,
            control::find,
            conv::find,
            create::find,
            detection::find,
            index::find,
            loss::find,
            norm::find,
            pool::find,
            product::find,
            quantized::find,
            recurrent::find,
            reduce::find,
            resize::find,
            sample::find,
            sequence::find,
            shape::find,
            signal::find,
        ],
        MICROSOFT => &[
            activation::microsoft,
            fused_attention::microsoft,
            norm::microsoft,
            packed::microsoft,
            product::microsoft,
            quantized::microsoft,
        ],
        _ => &[],
    };
    let learned = match name {
        _ if name.starts_with('Q') && name != "QuickGelu" => 0,
        "DequantizeLinear"
        | "GatherBlockQuantized"
        | "MatMulIntegerToFloat"
        | "NonMaxSuppression"
        | "Range" => 0,
        "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" | "OneHot" => 0,
        "Clip"
        | "Dropout"
        | "DynamicQuantizeMatMul"
        | "MatMulNBits"
        | "Pad"
        | "Pow"
        | "Resize"
        | "RoiAlign" => 1,
        "CastLike"
        | "NegativeLogLikelihoodLoss"
        | "RotaryEmbedding"
        | "SoftmaxCrossEntropyLoss"
        | "STFT"
        | "Upsample" => 1,
        "BatchNormalization" => 3,
        "GroupQueryAttention" => 5,
        _ => usize::MAX,
    };
    families
        .iter()
        .find_map(|find| find(name))
        .map(|lowering| Operator { lowering, learned })
}

/// In its accumulator, so that an op of several steps rounds a half type once.
fn wide(x: &Tensor) -> Result<Tensor> {
    x.cast(x.dtype().accumulator())
}

/// A vector as a tensor of `rank` that lies along `dim`.
fn along(vector: &Tensor, dim: usize, rank: usize) -> Result<Tensor> {
    vector.reshape(Vec::from_iter(
        (0..rank).map(|at| if at == dim { vector.numel() } else { 1 }),
    ))
}

/// The product of sizes, which a zero among them must not let overflow.
fn product(sizes: &[usize]) -> usize {
    sizes
        .iter()
        .fold(1, |count: usize, &size| count.saturating_mul(size))
}

/// As a matrix, whose rows run over the dims from `dim` on.
fn as_matrix(x: &Tensor, dim: usize) -> Result<Tensor> {
    x.reshape([product(&x.shape()[..dim]), product(&x.shape()[dim..])])
}

fn plus(x: Tensor, other: Option<Tensor>) -> Result<Tensor> {
    other.map_or(Ok(x.clone()), |other| x.add(&other.cast(x.dtype())?))
}

/// `x` times `factor`, with no op for 1.
fn times(x: Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1.0 { Ok(x) } else { x.mul(factor) }
}

/// `0..len`, in the dtype and on the device of `like`.
fn counting(len: usize, like: &Tensor) -> Result<Tensor> {
    Tensor::arange(0, len, 1, like.dtype(), like.device())
}
