//! Runs ONNX models on any [`tensorjack`] backend. It names none.
//!
//! ```no_run
//! use tensorjack::{DType, Tensor};
//!
//! let device = tensorjack_cpu::device()?;
//! let model = tensorjack_onnx::Model::load("resnet50.onnx", &device)?;
//! let image = Tensor::zeros([1, 3, 224, 224], DType::F32, &device)?;
//! let class = model.run([("pixel_values", &image)])?["logits"].argmax(1, false)?;
//! # Ok::<(), tensorjack::CoreError>(())
//! ```

/// Refuses a node's operands or attributes. The interpreter adds the node's name.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::call::invalid(format!($($message)+)));
        }
    };
}

mod call;
mod element;
mod host;
mod load;
mod model;
mod ops;
mod plans;
mod port;
mod program;
mod proto;
mod run;
mod value;

pub use element::ElementType;
pub use model::Model;
pub use port::{Port, Size};
