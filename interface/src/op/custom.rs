//! Ops that downstream crates define.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::fmt;

use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Buffer, Operand, Support};
use crate::{CoreError, Result, Scalar, Spec, Tensor};

/// An op of your own. Run it with [`Tensor::custom`].
///
/// It works on every backend through [`portable`](Self::portable). To add a kernel for a backend,
/// downcast the backend in [`support`](Self::support) and [`run_kernel`](Self::run_kernel); the
/// backend crates have helpers for that.
pub trait CustomOp: Any + Send + Sync {
    /// A name that no other crate uses, such as `"mycrate.swiglu"`.
    fn name(&self) -> &str;

    /// Raise it when the op's meaning changes.
    fn version(&self) -> u32 {
        1
    }

    /// Whatever changes the result besides the operands.
    fn attributes(&self) -> BTreeMap<String, Attribute> {
        BTreeMap::new()
    }

    /// Checks the operands and gives the shape and dtype of each result.
    fn infer(&self, inputs: &[Spec]) -> Result<Vec<Spec>>;

    /// The op in terms of other ops.
    fn portable(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>>;

    /// Whether the op brings a kernel for this backend and these operands.
    fn support(&self, backend: &dyn Backend, inputs: &[Operand]) -> Support {
        let _ = (backend, inputs);
        Support::Declined
    }

    /// Runs the kernel that [`support`](Self::support) offered, under the rules of [`Backend`].
    fn run_kernel(
        &self,
        backend: &dyn Backend,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        let _ = (backend, inputs, outputs);
        Err(CoreError::not_implemented(alloc::format!(
            "a kernel for {}",
            self.name()
        )))
    }
}

/// The value of a custom op's attribute.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Attribute {
    /// A number or a flag.
    Scalar(Scalar),
    /// Text.
    Text(String),
    /// Several values.
    List(Vec<Attribute>),
}

/// A custom op inside an [`Op`](super::Op): its name, version and attributes, and its code.
///
/// The code is not serialized, so a deserialized call can be read and compared but not run.
#[derive(Clone, Serialize, Deserialize)]
pub struct CustomCall {
    name: String,
    version: u32,
    attributes: BTreeMap<String, Attribute>,
    #[serde(skip)]
    definition: Option<Arc<dyn CustomOp>>,
}

impl CustomCall {
    /// Describes `op`.
    pub fn new(op: Arc<dyn CustomOp>) -> Self {
        Self {
            name: op.name().into(),
            version: op.version(),
            attributes: op.attributes(),
            definition: Some(op),
        }
    }

    /// See [`CustomOp::name`].
    pub fn name(&self) -> &str {
        &self.name
    }

    /// See [`CustomOp::version`].
    pub fn version(&self) -> u32 {
        self.version
    }

    /// See [`CustomOp::attributes`].
    pub fn attributes(&self) -> &BTreeMap<String, Attribute> {
        &self.attributes
    }

    /// The op's code, or an error if the call was deserialized.
    pub fn definition(&self) -> Result<&dyn CustomOp> {
        self.definition.as_deref().ok_or_else(|| {
            CoreError::invalid_argument(
                &self.name,
                "a custom op that was read from a file has no code to run",
            )
        })
    }
}

impl PartialEq for CustomCall {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, self.version, &self.attributes)
            == (&other.name, other.version, &other.attributes)
    }
}

impl fmt::Debug for CustomCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} v{} {:?}", self.name, self.version, self.attributes)
    }
}
