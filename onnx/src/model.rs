//! A loaded model.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use tensorjack::observation::Capture;
use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_autodiff::is_tracked;
use tensorjack_nn::Module;

use crate::load::{Loaded, load};
use crate::plans::Plans;
use crate::run::{Memo, Setting, run};
use crate::value::Array;
use crate::{ElementType, Port};

/// An ONNX model on a device.
///
/// As a [`Module`], its parameters are its float initializers, less scalars and what an op takes as
/// a setting, such as a scale or a running statistic. It stays on the device that it was loaded on.
pub struct Model {
    loaded: Loaded,
    device: Device,
    memo: Memo,
    plans: Plans,
    runs: AtomicU64,
}

impl Model {
    /// Reads a model, and any external data from within its folder. The error for one that cannot run
    /// lists every op and type that is missing.
    ///
    /// The files are mapped, and must not be written to while the model lives.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        if !device.supports_dtype(DType::I64) {
            tracing::warn!("{device} has no i64, so a model's are carried in i32");
        }
        Ok(Self {
            loaded: load(path.as_ref(), &device.without_interceptors())?,
            device: device.clone(),
            memo: Memo::default(),
            plans: Plans::default(),
            runs: AtomicU64::new(0),
        })
    }

    /// What [`run`](Self::run) must be given.
    pub fn inputs(&self) -> &[Port] {
        &self.loaded.inputs
    }

    /// What [`run`](Self::run) gives.
    pub fn outputs(&self) -> &[Port] {
        &self.loaded.outputs
    }

    /// The version of ONNX's own operators that it uses.
    pub fn opset(&self) -> i64 {
        self.loaded.opset
    }

    /// How many nodes of each operator may run, with functions inlined.
    pub fn operators(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        self.loaded
            .program
            .main
            .visit(&mut |node| *counts.entry(&*node.op_type).or_default() += 1);
        counts
    }

    /// The names under which a [`Capture`] sees the results of the main graph's nodes, in order.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let program = &self.loaded.program;
        let results = program
            .main
            .nodes
            .iter()
            .flat_map(|node| node.outputs.iter().flatten());
        results.map(|&id| &*program.slots[id].name)
    }

    /// Its own file, and those of its external data.
    pub fn files(&self) -> &[PathBuf] {
        &self.loaded.files
    }

    /// Computes every output from every input, by name. Tensors have the dtypes that
    /// [carry](ElementType::carrier) their types, but an `i64` input may be of any integer dtype.
    ///
    /// With a [`Capture`] on an input, each node's result is observed under its name.
    pub fn run<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    ) -> Result<BTreeMap<String, Tensor>> {
        let inputs = self.arrange(inputs)?;
        let Loaded {
            program,
            parameters,
            outputs,
            ..
        } = &self.loaded;
        let watched = inputs
            .iter()
            .map(|it| &it.tensor)
            .find(|it| it.interceptors::<Capture>().next().is_some())
            .cloned();
        let is_plain = watched.is_none()
            && !parameters
                .iter()
                .any(|it| it.tensor().is_ok_and(is_tracked));
        let setting = Setting {
            program,
            parameters,
            device: &self.device.without_interceptors(),
            memo: is_plain.then_some(&self.memo),
            watched: watched.as_ref(),
            run: self.runs.fetch_add(1, Ordering::Relaxed),
        };
        let by_nodes = || {
            // This way they take on the interceptors of the device.
            let moved = inputs
                .iter()
                .map(|it| Array::new(it.kind, &it.tensor.to_device(&self.device)?));
            run(setting, moved.collect::<Result<_>>()?)
        };
        let tensors = match is_plain && !program.is_random {
            true => self.plans.run(setting, &inputs, &self.device, by_nodes),
            false => by_nodes(),
        }?;
        Ok(outputs
            .iter()
            .map(|port| port.name().into())
            .zip(tensors)
            .collect())
    }

    fn arrange<'a>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
    ) -> Result<Vec<Array>> {
        let refuse = |problem: String| Err(CoreError::invalid_argument("run", problem));
        let all = || Vec::from_iter(self.inputs().iter().map(Port::to_string)).join("; ");
        let mut given = vec![None; self.inputs().len()];
        for (name, tensor) in inputs {
            let name = name.as_ref();
            match self.inputs().iter().position(|port| port.name() == name) {
                None => {
                    return refuse(format!(
                        "there is no input {name:?}; the model takes {}",
                        all()
                    ));
                }
                Some(place) if given[place].replace(tensor).is_some() => {
                    return refuse(format!("the input {name:?} is given twice"));
                }
                Some(_) => {}
            }
        }
        let mut arrays = Vec::new();
        for (port, tensor) in self.inputs().iter().zip(given) {
            let Some(tensor) = tensor else {
                return refuse(format!(
                    "the input {:?} is missing; the model takes {}",
                    port.name(),
                    all()
                ));
            };
            let (kind, dtype) = (port.element_type(), tensor.dtype());
            let is_typed = dtype == kind.carrier(&self.device)
                || (kind == ElementType::I64 && dtype.is_integer());
            if !is_typed || !port.takes(tensor.shape()) || *tensor.device() != self.device {
                return refuse(format!(
                    "the model takes {port} on {}, got {tensor:?}",
                    self.device
                ));
            }
            arrays.push(Array::new(kind, tensor)?);
        }
        Ok(arrays)
    }
}

impl Module for Model {
    fn children(&self) -> Vec<&dyn Module> {
        vec![&self.loaded.parameters]
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        // What was made of the old values would hide the new ones.
        (self.memo, self.plans) = Default::default();
        vec![&mut self.loaded.parameters]
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("files", &self.files())
            .finish_non_exhaustive()
    }
}
