//! The ops that a step can name, with their attributes and defaults.

use serde::Deserialize;
use serde_json::{Map, Value};
use tensorjack::DType;
use tensorjack::op::Op;

use crate::number::Number;

/// The keys of a step that are for people.
const REMARKS: [&str; 2] = ["comment", "note"];

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unary {
    Neg,
    Abs,
    Sign,
    Reciprocal,
    Sqrt,
    Rsqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Floor,
    Ceil,
    Round,
    Trunc,
    Isnan,
    Isinf,
    LogicalNot,
    BitwiseNot,
    Relu,
    Sigmoid,
    Silu,
    Softplus,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    FloorDivide,
    Remainder,
    Fmod,
    Pow,
    Maximum,
    Minimum,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    LogicalAnd,
    LogicalOr,
    LogicalXor,
    BitwiseAnd,
    BitwiseOr,
    BitwiseXor,
    BitwiseLeftShift,
    BitwiseRightShift,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Prod,
    Amax,
    Amin,
    Any,
    All,
    Logsumexp,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Approximation {
    #[default]
    None,
    Tanh,
}

/// The dims to reduce; none means all.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Over {
    #[serde(default)]
    pub dims: Vec<isize>,
    #[serde(default)]
    pub keepdim: bool,
}

/// One size for every spatial dim, or one for each.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a size or a list of sizes")]
pub(crate) enum Sizes {
    All(usize),
    Each(Vec<usize>),
}

impl Sizes {
    pub fn get<const N: usize>(&self) -> Result<[usize; N], String> {
        match self {
            Self::All(size) => Ok([*size; N]),
            Self::Each(sizes) if sizes.len() == 1 => Ok([sizes[0]; N]),
            Self::Each(sizes) => sizes
                .as_slice()
                .try_into()
                .map_err(|_| format!("expected {N} window sizes, got {sizes:?}")),
        }
    }

    fn zeros() -> Self {
        Self::All(0)
    }

    fn ones() -> Self {
        Self::All(1)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Convolution {
    #[serde(default = "Sizes::ones")]
    pub stride: Sizes,
    #[serde(default = "Sizes::zeros")]
    pub padding: Sizes,
    #[serde(default = "Sizes::zeros")]
    pub output_padding: Sizes,
    #[serde(default = "Sizes::ones")]
    pub dilation: Sizes,
    #[serde(default = "one")]
    pub groups: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pooling {
    pub kernel_size: Sizes,
    stride: Option<Sizes>,
    #[serde(default = "Sizes::zeros")]
    pub padding: Sizes,
    #[serde(default = "Sizes::ones")]
    pub dilation: Sizes,
    #[serde(default)]
    pub ceil_mode: bool,
    #[serde(default = "yes")]
    pub count_include_pad: bool,
}

impl Pooling {
    pub fn stride(&self) -> &Sizes {
        self.stride.as_ref().unwrap_or(&self.kernel_size)
    }
}

/// A step's op and attributes, parsed.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    Full {
        shape: Vec<usize>,
        value: Number,
        dtype: DType,
    },
    Arange {
        start: Number,
        end: Number,
        step: Number,
        dtype: DType,
    },
    Eye {
        n: usize,
        dtype: DType,
    },
    Rand {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },
    Randn {
        shape: Vec<usize>,
        seed: u64,
        dtype: DType,
    },

    Reshape {
        shape: Vec<isize>,
    },
    Permute {
        dims: Vec<isize>,
    },
    Transpose {
        dim0: isize,
        dim1: isize,
    },
    Squeeze {
        dim: isize,
    },
    Unsqueeze {
        dim: isize,
    },
    Expand {
        shape: Vec<isize>,
    },
    Narrow {
        dim: isize,
        start: isize,
        length: usize,
    },
    Slice {
        dim: isize,
        start: Option<isize>,
        end: Option<isize>,
        step: Option<isize>,
    },
    Unfold {
        dim: isize,
        size: usize,
        step: usize,
    },
    Detach {},

    Contiguous {},
    ToDevice {},
    Cast {
        dtype: DType,
    },
    Bitcast {
        dtype: DType,
    },
    Flip {
        dims: Vec<isize>,
    },
    Repeat {
        repeats: Vec<usize>,
    },
    Cat {
        #[serde(default)]
        dim: isize,
    },
    Stack {
        #[serde(default)]
        dim: isize,
    },
    Pad {
        pads: Vec<[isize; 2]>,
        value: Option<Number>,
    },
    Tril {
        #[serde(default)]
        diagonal: isize,
    },
    Triu {
        #[serde(default)]
        diagonal: isize,
    },
    SliceScatter {
        dim: isize,
        start: isize,
    },

    #[serde(skip)]
    Unary(Unary),
    Gelu {
        #[serde(default)]
        approximate: Approximation,
    },
    Clamp {
        min: Option<Number>,
        max: Option<Number>,
    },
    #[serde(skip)]
    Binary(Binary),
    Where {},

    #[serde(skip)]
    Reduce(Reduction, Over),
    Var {
        #[serde(default)]
        dims: Vec<isize>,
        #[serde(default)]
        keepdim: bool,
        #[serde(default = "one")]
        correction: usize,
    },
    Argmax {
        dim: Option<isize>,
        #[serde(default)]
        keepdim: bool,
    },
    Argmin {
        dim: Option<isize>,
        #[serde(default)]
        keepdim: bool,
    },
    Cumsum {
        dim: isize,
    },
    Sort {
        #[serde(default = "last")]
        dim: isize,
        #[serde(default)]
        descending: bool,
    },
    Topk {
        k: usize,
        #[serde(default = "last")]
        dim: isize,
        #[serde(default = "yes")]
        largest: bool,
    },

    Embedding {
        dtype: Option<DType>,
    },
    IndexSelect {
        dim: isize,
    },
    Gather {
        dim: isize,
    },
    Scatter {
        dim: isize,
    },
    ScatterAdd {
        dim: isize,
    },
    IndexAdd {
        dim: isize,
    },

    Matmul {},
    Linear {},

    Softmax {
        dim: isize,
    },
    LogSoftmax {
        dim: isize,
    },
    LayerNorm {
        #[serde(default = "usual_eps")]
        eps: f64,
    },
    RmsNorm {
        eps: f64,
    },
    Rope {
        #[serde(default)]
        interleaved: bool,
    },
    Attention {
        #[serde(default)]
        causal: bool,
        scale: Option<f64>,
    },
    CrossEntropy {
        #[serde(default = "ignored_target")]
        ignore_index: i64,
    },

    Conv1d(Convolution),
    Conv2d(Convolution),
    ConvTranspose2d(Convolution),
    MaxPool2d(Pooling),
    AvgPool2d(Pooling),
    BatchNorm {
        #[serde(default = "usual_eps")]
        eps: f64,
    },

    Grad {},
    /// Any op, as the interface serializes it.
    Apply {
        spec: Op,
    },
}

impl Call {
    /// An unknown attribute is refused: without it, the step would compute something else.
    pub fn parse(op: &str, attributes: &Map<String, Value>) -> Result<Self, String> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Nothing {}

        let name = Value::from(op);
        let attributes: Value = attributes
            .iter()
            .filter(|(key, value)| !value.is_null() && !REMARKS.contains(&key.as_str()))
            .map(|(key, value)| (key, value.clone()))
            .collect();
        let call = if let Ok(unary) = Unary::deserialize(&name) {
            Nothing::deserialize(&attributes).map(|_| Self::Unary(unary))
        } else if let Ok(binary) = Binary::deserialize(&name) {
            Nothing::deserialize(&attributes).map(|_| Self::Binary(binary))
        } else if let Ok(kind) = Reduction::deserialize(&name) {
            Over::deserialize(&attributes).map(|over| Self::Reduce(kind, over))
        } else {
            Self::deserialize(&Value::from_iter([(op, attributes)]))
        };
        call.map_err(|error| match error.to_string() {
            message if message.starts_with(&format!("unknown variant `{op}`")) => {
                format!("unknown op `{op}`")
            }
            message => format!("{op}: {message}"),
        })
    }
}

fn one() -> usize {
    1
}

fn last() -> isize {
    -1
}

fn yes() -> bool {
    true
}

fn ignored_target() -> i64 {
    -100
}

fn usual_eps() -> f64 {
    1e-5
}
