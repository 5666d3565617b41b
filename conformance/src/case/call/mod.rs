//! The ops that a step can name. A family's file has their attributes and defaults, and calls the
//! `Tensor` method of each name.

pub(crate) mod algebra;
pub(crate) mod create;
pub(crate) mod elementwise;
pub(crate) mod index;
pub(crate) mod math;
pub(crate) mod movement;
pub(crate) mod product;
pub(crate) mod rearrange;
pub(crate) mod reduce;
pub(crate) mod resample;
mod spelling;
pub(crate) mod statistics;
pub(crate) mod transformer;
pub(crate) mod vision;

use serde::Deserialize;
use serde_json::{Map, Value};
use spelling::Spelled;
use tensorjack::op::Op;
use tensorjack::{Device, Tensor};

/// A step's op and attributes, parsed.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Call {
    #[serde(skip)]
    Create(create::Call),
    #[serde(skip)]
    Movement(movement::Call),
    #[serde(skip)]
    Elementwise(elementwise::Call),
    #[serde(skip)]
    Reduce(reduce::Call),
    #[serde(skip)]
    Index(index::Call),
    #[serde(skip)]
    Product(product::Call),
    #[serde(skip)]
    Transformer(transformer::Call),
    #[serde(skip)]
    Vision(vision::Call),
    #[serde(skip)]
    Math(math::Call),
    #[serde(skip)]
    Rearrange(rearrange::Call),
    #[serde(skip)]
    Statistics(statistics::Call),
    #[serde(skip)]
    Resample(resample::Call),
    #[serde(skip)]
    Algebra(algebra::Call),
    Grad {
        #[serde(default)]
        create_graph: bool,
    },
    /// Any op, as the interface serializes it.
    Apply { spec: Op },
}

impl Call {
    /// An unknown attribute is refused: without it, the step would compute something else.
    pub fn parse(op: &str, attributes: &Map<String, Value>) -> Result<Self, String> {
        let step = &Spelled::new(op, attributes);
        let call = (elementwise::Call::parse(step).map(|it| it.map(Self::Elementwise)))
            .or_else(|| Some(reduce::Call::parse(step)?.map(Self::Reduce)))
            .or_else(|| Some(step.variant()?.map(Self::Create)))
            .or_else(|| Some(step.variant()?.map(Self::Movement)))
            .or_else(|| Some(step.variant()?.map(Self::Index)))
            .or_else(|| Some(step.variant()?.map(Self::Product)))
            .or_else(|| Some(step.variant()?.map(Self::Transformer)))
            .or_else(|| Some(step.variant()?.map(Self::Vision)))
            .or_else(|| Some(math::Call::parse(step)?.map(Self::Math)))
            .or_else(|| Some(step.variant()?.map(Self::Rearrange)))
            .or_else(|| Some(step.variant()?.map(Self::Statistics)))
            .or_else(|| Some(step.variant()?.map(Self::Resample)))
            .or_else(|| Some(step.variant()?.map(Self::Algebra)))
            .or_else(|| step.variant());
        call.ok_or_else(|| format!("unknown op `{op}`"))?
            .map_err(|error| format!("{op}: {error}"))
    }

    /// Runs the call, which the step spelled `op`.
    pub(super) fn invoke(
        &self,
        op: &str,
        args: &[&Tensor],
        device: &Device,
    ) -> tensorjack::Result<Vec<Tensor>> {
        match self {
            Self::Create(call) => create::invoke(op, call, args, device),
            Self::Movement(call) => movement::invoke(op, call, args, device),
            Self::Elementwise(call) => elementwise::invoke(op, call, args),
            Self::Reduce(call) => reduce::invoke(op, call, args),
            Self::Index(call) => index::invoke(op, call, args),
            Self::Product(call) => product::invoke(op, call, args),
            Self::Transformer(call) => transformer::invoke(op, call, args),
            Self::Vision(call) => vision::invoke(op, call, args),
            Self::Math(call) => math::invoke(op, call, args),
            Self::Rearrange(call) => rearrange::invoke(op, call, args),
            Self::Statistics(call) => statistics::invoke(op, call, args),
            Self::Resample(call) => resample::invoke(op, call, args),
            Self::Algebra(call) => algebra::invoke(op, call, args),
            Self::Apply { spec } => Tensor::apply(spec, args, device),
            Self::Grad { .. } => Err(spelling::wrong_count(op, args)),
        }
    }
}
