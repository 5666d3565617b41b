//! Named values from inside a model, for finding the first layer that goes wrong.
//!
//! Model code names its points with [`Tensor::observe`](crate::Tensor::observe). A [`Capture`] on
//! the input records the ones that its [`ObservationRequest`] selects.
//!
//! ```
//! use std::sync::Arc;
//! use tensorjack::observation::{Capture, ObservationRequest, ObservationSet};
//! use tensorjack::{Result, Tensor};
//!
//! fn model(x: &Tensor) -> Result<Tensor> {
//!     x.relu()?.observe("model.act")?.softmax(-1)
//! }
//!
//! fn inspect(x: &Tensor) -> Result<ObservationSet> {
//!     let capture = Arc::new(Capture::new(ObservationRequest::all()));
//!     model(&x.with_interceptor(capture.clone()))?;
//!     Ok(capture.take().into_observations())
//! }
//! ```
//!
//! The types have the names and the JSON of eredu-core's `observation` module, so files of finite
//! values pass both ways. Other values are written `"NaN"`, `"Infinity"` and `"-Infinity"`.

mod capture;
mod float;
mod request;
mod set;
#[cfg(test)]
mod tests;
mod value;

pub use capture::{Capture, CaptureReport};
pub use request::{ObservationRequest, ObservationSelector};
pub use set::ObservationSet;
pub use value::{ObservationValue, TensorObservation, TensorObservationData};

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::CoreError;

/// The path of a model's output logits.
pub const MODEL_LOGITS_OBSERVATION_PATH: &str = "model.logits";
/// The path of what a processor makes of a model's raw input.
pub const PROCESSOR_OUTPUT_OBSERVATION_PATH: &str = "model.processor.output";
/// The path of image features, projected to the width of the text model.
pub const VISION_PROJECTOR_OUTPUT_OBSERVATION_PATH: &str = "model.vision.projector.output";
/// The path of audio features, projected to the width of the text model.
pub const AUDIO_PROJECTOR_OUTPUT_OBSERVATION_PATH: &str = "model.audio.projector.output";
/// The path of the one sequence that all modalities are merged into.
pub const MODALITY_MERGE_OUTPUT_OBSERVATION_PATH: &str = "model.modality.merge.output";

/// A result, with what was observed on the way to it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InspectedOutput<O> {
    /// The result.
    pub output: O,
    /// The observations.
    pub observations: ObservationSet,
}

/// Why an observation or a set of them is not valid.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ObservationError {
    /// The product of a shape's sizes does not fit a `usize`.
    #[error("the shape has too many elements to count")]
    ShapeOverflow,
    /// The values do not fill the shape.
    #[error("shape {shape:?} takes {expected} values, got {actual}")]
    ElementCount {
        /// The shape.
        shape: Vec<usize>,
        /// How many values it takes.
        expected: usize,
        /// How many were given.
        actual: usize,
    },
    /// A path or a prefix is empty.
    #[error("an observation path is empty")]
    EmptyPath,
    /// A set already has this path.
    #[error("the observation path `{0}` occurs twice")]
    DuplicatePath(String),
}

impl From<ObservationError> for CoreError {
    fn from(error: ObservationError) -> Self {
        Self::invalid_argument("observe", error.to_string())
    }
}
