//! Running a case's steps on a device.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorjack::backend::Buffer;
use tensorjack::{CoreError, Device, Result, Spec, Tensor};

use super::call::Call;
use super::tensor::LARGE_BUFFER_BYTES;
use super::{CaseTensor, MAX_ELEMENTS, Script};
use crate::array::Array;

/// Gradients for the cases that ask for them. This crate cannot compute any itself.
pub trait Gradients {
    /// Starts tracking the input called `name`, which has `requires_grad`.
    fn track(&self, name: &str, input: &Tensor) -> Result<Tensor>;

    /// Runs a `grad` step: the gradient of `loss` for each of `inputs`.
    fn grad(&self, loss: &Tensor, inputs: &[&Tensor]) -> Result<Vec<Tensor>>;

    /// Runs a `grad` step with `create_graph`, whose results can be differentiated again.
    fn tracked_grad(&self, _loss: &Tensor, _inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        Err(CoreError::not_implemented(
            "second derivatives in this replay",
        ))
    }
}

/// Why a run gave no result.
#[derive(Debug)]
pub(crate) enum Stop {
    Error(CoreError),
    Panic(String),
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) => error.fmt(f),
            Self::Panic(message) => write!(f, "panic: {message}"),
        }
    }
}

/// Runs `work`, so that a backend's panic ends only that.
pub(crate) fn attempt<T>(work: impl FnOnce() -> Result<T>) -> Result<T, Stop> {
    let result = catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        Stop::Panic(
            text.or(payload.downcast_ref::<&str>().copied())
                .unwrap_or("no message")
                .into(),
        )
    });
    result?.map_err(Stop::Error)
}

pub(crate) fn read(tensor: &Tensor) -> Result<Array> {
    let (shape, dtype) = (tensor.shape(), tensor.dtype());
    if tensor.numel() > MAX_ELEMENTS {
        let message = format!(
            "a result of shape {shape:?} is over a case's limit of {MAX_ELEMENTS} elements"
        );
        return Err(CoreError::oom(message));
    }
    let bytes = tensor.to_bytes()?;
    if bytes.len() != tensor.numel() * dtype.size() {
        return Err(CoreError::kernel(format!(
            "{dtype} {shape:?} came back as {} bytes",
            bytes.len()
        )));
    }
    Array::try_from_bytes(dtype, shape, &bytes)
}

/// The whole buffer of an input, as a vector.
pub(crate) fn upload(input: &CaseTensor, device: &Device) -> Result<Tensor> {
    let spec = Spec::new([input.buffer_len()], input.array.dtype);
    if spec.byte_len() >= LARGE_BUFFER_BYTES {
        // Has the device refuse the buffer before the host makes it. No backend sees this one.
        Tensor::from_buffer(Buffer::new(()), &spec, device)?;
    }
    Tensor::from_bytes(input.buffer()?, spec.shape(), spec.dtype(), device)
}

/// An input, as a view of its buffer.
pub(crate) fn view(input: &CaseTensor, buffer: &Tensor) -> Result<Tensor> {
    match &input.view {
        Some(view) => buffer.as_strided(view.shape(), view.strides(), view.offset()),
        None => buffer.reshape(&input.array.shape[..]),
    }
}

impl Script {
    /// The buffer of each input.
    pub fn upload(&self, device: &Device) -> Result<Vec<Tensor>> {
        self.inputs
            .values()
            .map(|input| upload(input, device))
            .collect()
    }

    /// Runs the steps on inputs in `buffers`, and reads the outputs.
    pub fn run(
        &self,
        buffers: &[Tensor],
        device: &Device,
        gradients: Option<&dyn Gradients>,
    ) -> Result<Vec<Array>> {
        let outputs = self.apply(self.views(buffers)?, device, gradients)?;
        outputs.iter().map(read).collect()
    }

    /// Runs the steps on inputs in `buffers`, and reads nothing.
    pub fn launch(&self, buffers: &[Tensor], device: &Device) -> Result<Vec<Tensor>> {
        self.apply(self.views(buffers)?, device, None)
    }

    pub fn views(&self, buffers: &[Tensor]) -> Result<Vec<Tensor>> {
        let pairs = self.inputs.values().zip(buffers);
        pairs.map(|(input, buffer)| view(input, buffer)).collect()
    }

    /// The outputs of the steps, given a tensor for each input.
    pub fn apply(
        &self,
        inputs: Vec<Tensor>,
        device: &Device,
        gradients: Option<&dyn Gradients>,
    ) -> Result<Vec<Tensor>> {
        let gradients =
            || gradients.ok_or_else(|| CoreError::not_implemented("gradients in this replay"));
        let mut values = BTreeMap::new();
        for ((name, input), tensor) in self.inputs.iter().zip(inputs) {
            values.insert(
                name,
                if input.requires_grad {
                    gradients()?.track(name, &tensor)?
                } else {
                    tensor
                },
            );
        }
        let last_use: BTreeMap<_, _> = self
            .steps
            .iter()
            .enumerate()
            .flat_map(|(i, step)| step.args.iter().map(move |name| (name, i)))
            .collect();
        for (i, step) in self.steps.iter().enumerate() {
            let invalid = |message| CoreError::invalid_argument(&step.op, message);
            let args: Vec<_> = step.args.iter().map(|name| &values[name]).collect();
            let results = match (step.call().map_err(invalid)?, &args[..]) {
                (Call::Grad { create_graph }, [loss, inputs @ ..]) => match create_graph {
                    true => gradients()?.tracked_grad(loss, inputs)?,
                    false => gradients()?.grad(loss, inputs)?,
                },
                (call, _) => call.invoke(&step.op, &args, device)?,
            };
            if results.len() != step.out.len() {
                return Err(invalid(format!(
                    "gives {} results, and `out` names {}",
                    results.len(),
                    step.out.len()
                )));
            }
            // A lazy backend fuses across a value only if nothing holds it.
            for name in step
                .args
                .iter()
                .filter(|name| last_use[name] == i && !self.outputs.contains(name))
            {
                values.remove(name);
            }
            values.extend(step.out.iter().zip(results));
        }
        Ok(self
            .outputs
            .iter()
            .map(|name| values[name].clone())
            .collect())
    }
}
