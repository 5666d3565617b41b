//! Where a layer's parameters come from.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tensorjack::{CoreError, DType, Device, Result, Tensor, ValidatableConfig};
use tensorjack_collective::Communicator;
use tensorjack_files::malformed;

use crate::checkpoint::{Arrangement, Encoding, Stored};
use crate::format::{Conversion, finished};
use crate::parameter::needs_widening;
use crate::placed::{InFile, Shard, Split};
use crate::settings::check_amount;
use crate::warning::warning;
use crate::{Checkpoint, Parameter, ParameterValue, WeightFormat, WeightOptions};

/// A parameter's values before training.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// This value everywhere.
    Constant(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal about zero, with this standard deviation.
    Normal(f64),
}

impl Init {
    /// PyTorch's choice for a linear or convolution layer whose outputs each sum `inputs` values.
    pub fn for_fan_in(inputs: usize) -> Self {
        Self::Uniform(1.0 / (inputs.max(1) as f64).sqrt())
    }
}

/// Makes the parameters of one module, from a checkpoint or from a seed, and knows its path.
///
/// A model is thus written once, for loading and for training from nothing.
///
/// ```
/// use tensorjack_nn::{Builder, Linear, Module};
///
/// let root = Builder::seeded(7, &tensorjack_cpu::device()?);
/// let layer = Linear::new(&root.child("encoder").child("dense"), 16, 4, true)?;
/// assert_eq!(layer.parameters()[0].name(), "encoder.dense.weight");
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
#[derive(Debug, Clone)]
pub struct Builder {
    shared: Arc<Shared>,
    path: String,
    options: WeightOptions,
    arrangement: Arrangement,
    device: Device,
    holding: Holding,
}

/// How much of each matrix from a checkpoint goes to the device.
#[derive(Debug, Clone)]
pub(crate) enum Holding {
    Whole,
    InFile,
    /// Split evenly, unless it says how.
    Shard(Communicator, Option<Split>),
}

#[derive(Debug)]
struct Shared {
    source: Source,
    log: Mutex<Log>,
}

#[derive(Debug)]
enum Source {
    Seed(u64),
    Checkpoint(Checkpoint),
}

#[derive(Debug, Default)]
struct Log {
    /// The checkpoint's own names for the tensors that were read.
    used: BTreeSet<String>,
    warned_of_blocks: bool,
    warned_of_dtypes: bool,
    warned_of_device: bool,
}

impl Builder {
    /// Gives initial values. They depend only on the seed and on each parameter's name.
    pub fn seeded(seed: u64, device: &Device) -> Self {
        Self::root(Source::Seed(seed), device)
    }

    /// Gives the tensors of `checkpoint`. One that is missing or has another shape is an error.
    pub fn from_checkpoint(checkpoint: Checkpoint, device: &Device) -> Self {
        Self::root(Source::Checkpoint(checkpoint), device)
    }

    fn root(source: Source, device: &Device) -> Self {
        let shared = Shared {
            source,
            log: Mutex::default(),
        };
        Self {
            shared: Arc::new(shared),
            path: String::new(),
            options: WeightOptions::new(),
            arrangement: Arrangement::AsHeld,
            device: device.clone(),
            holding: Holding::Whole,
        }
    }

    /// The same builder, whose [`matrix`](Self::matrix), and its children's, follows `options`.
    #[must_use]
    pub fn with_options(&self, options: WeightOptions) -> Self {
        Self {
            options,
            ..self.clone()
        }
    }

    /// The same builder, but giving initial values from `seed`: for a new head on a loaded body.
    #[must_use]
    pub fn reseeded(&self, seed: u64) -> Self {
        Self {
            shared: Self::seeded(seed, self.device()).shared,
            ..self.clone()
        }
    }

    /// The builder of the submodule `name`, which may be an index.
    #[must_use]
    pub fn child(&self, name: impl Display) -> Self {
        Self {
            path: self.full_name(name),
            ..self.clone()
        }
    }

    /// The module's path, such as `model.layers.3.mlp`. The root's is empty.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Where parameters are put.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn options(&self) -> WeightOptions {
        self.options
    }

    /// The same builder, for matrices that files hold otherwise than we do.
    pub(crate) fn with_arrangement(self, arrangement: Arrangement) -> Self {
        Self {
            arrangement,
            ..self
        }
    }

    pub(crate) fn placed(&self, device: &Device, holding: Holding) -> Self {
        Self {
            device: device.clone(),
            holding,
            ..self.clone()
        }
    }

    /// Those that matrices are split over.
    pub(crate) fn ranks(&self) -> Option<&Communicator> {
        match &self.holding {
            Holding::Shard(ranks, _) => Some(ranks),
            _ => None,
        }
    }

    /// The same builder, which if it splits matrices, gives each rank these runs of rows.
    pub(crate) fn with_runs(mut self, runs: impl Fn(usize) -> Vec<Range<usize>>) -> Self {
        if let Holding::Shard(ranks, split) = &mut self.holding {
            *split = Some(Split::new(ranks, runs));
        }
        self
    }

    /// Whether there is a `bias` to read. One that a checkpoint lacks counts as zero.
    pub(crate) fn has_bias(&self) -> bool {
        let (name, Source::Checkpoint(checkpoint)) = (self.full_name("bias"), &self.shared.source)
        else {
            return true;
        };
        checkpoint.shape(&name).is_some()
    }

    /// The module's parameter `name`, in `f32`.
    pub fn parameter(
        &self,
        name: &str,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> Result<Parameter> {
        let (name, shape) = (self.full_name(name), shape.as_ref());
        let tensor = match &self.shared.source {
            Source::Seed(seed) => self.initial(*seed, &name, shape, init)?,
            Source::Checkpoint(checkpoint) => {
                let stored = self.take(checkpoint, &name, shape)?;
                stored.upload(self.device())?.to_dense()?.cast(DType::F32)?
            }
        };
        Ok(Parameter::new(name, tensor))
    }

    /// A parameter that is measured and not learned, as a buffer is in PyTorch. It is saved with the
    /// rest, no optimizer touches it, and a forward pass may [`update`](Parameter::update) it.
    #[doc(alias = "buffer")]
    pub fn statistic(
        &self,
        name: &str,
        shape: impl AsRef<[usize]>,
        init: Init,
    ) -> Result<Parameter> {
        Ok(self.parameter(name, shape, init)?.into_statistic())
    }

    /// The module's parameter `name`, held as the builder's options say, for
    /// [`Tensor::linear`] or [`Tensor::embedding`].
    ///
    /// A matrix whose rows are not a whole number of blocks stays unquantized, with a warning.
    /// In place of a K-quant it first tries a format with blocks of 32.
    pub fn matrix(&self, name: &str, shape: [usize; 2], init: Init) -> Result<Parameter> {
        self.options.validate()?;
        let name = self.full_name(name);
        let format = self.format_for(&name, shape[1]);
        let value = match &self.shared.source {
            Source::Seed(seed) => finished(
                format.convert(self.initial(*seed, &name, &shape, init)?.into())?,
                self.options.activations,
            )?,
            Source::Checkpoint(checkpoint) => {
                let stored = self.take(checkpoint, &name, &shape)?;
                if format == WeightFormat::Stored {
                    self.warn_if_not_held(&name, &stored);
                }
                self.place(
                    &name,
                    Conversion {
                        stored,
                        format,
                        activations: self.options.activations,
                        // The device picks an expert out of one tensor.
                        must_be_whole: matches!(self.arrangement, Arrangement::Split(_)),
                        device: self.device.clone(),
                    },
                )?
            }
        };
        if let ParameterValue::Dense(matrix) = &value.blocks()[0] {
            self.warn_if_widened(&name, matrix.dtype());
        }
        Ok(Parameter::new(name, value).with_arrangement(self.arrangement.clone()))
    }

    fn place(&self, name: &str, matrix: Conversion) -> Result<ParameterValue> {
        let (ranks, split) = match &self.holding {
            Holding::Whole => return matrix.load(),
            Holding::InFile => return Ok(InFile::new(matrix)?.into()),
            Holding::Shard(ranks, split) => (ranks, split.clone()),
        };
        let shape = matrix.shape();
        let height = match &self.arrangement {
            Arrangement::Split(experts) => shape[0] / experts.len(),
            _ => shape[0],
        };
        let split = split.unwrap_or_else(|| Split::even(ranks, height));
        if split.leaves_one_idle() {
            return Err(CoreError::invalid_config(format!(
                "{name} has too few rows or heads to split over {} ranks",
                ranks.size()
            )));
        }
        let runs = (0..shape[0]).step_by(height).flat_map(|top| {
            split
                .own()
                .iter()
                .map(move |run| top + run.start..top + run.end)
        });
        let own = matrix.picked(runs.collect()).load()?;
        Ok(Shard { own, split, shape }.into())
    }

    /// Warns of the checkpoint's tensors that no module has read, and returns their names.
    ///
    /// Names for which `is_expected` holds, such as buffers that the model recomputes, are left out.
    pub fn report_unused(&self, is_expected: impl Fn(&str) -> bool) -> Vec<String> {
        const SHOWN: usize = 8;
        let Source::Checkpoint(checkpoint) = &self.shared.source else {
            return Vec::new();
        };
        let used = self.log().used.clone();
        // PyTorch's batch norms count their steps, which a fixed momentum has no use for.
        let is_expected = |name: &str| name.ends_with("num_batches_tracked") || is_expected(name);
        let unused = checkpoint
            .names()
            .filter(|&name| !used.contains(name) && !is_expected(name));
        let unused: Vec<String> = unused.map(Into::into).collect();
        if !unused.is_empty() {
            let mut names = unused[..unused.len().min(SHOWN)].join(", ");
            if unused.len() > SHOWN {
                names += &format!(" and {} more", unused.len() - SHOWN);
            }
            warning!(
                "{} has unused tensors: {names}",
                checkpoint.path().display()
            );
        }
        unused
    }

    pub(crate) fn full_name(&self, name: impl Display) -> String {
        if self.path.is_empty() {
            name.to_string()
        } else {
            format!("{}.{name}", self.path)
        }
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.shared
            .log
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Stored> {
        let (names, stored) = checkpoint.arranged(name, shape, &self.arrangement)?;
        let name = names[0];
        if let Encoding::Dense(dtype) = stored.encoding()
            && !dtype.is_float()
        {
            return Err(malformed(
                checkpoint.path(),
                format_args!("tensor {name} is {dtype}, and the model needs floats"),
            ));
        }
        self.log().used.extend(names.into_iter().map(Into::into));
        Ok(stored)
    }

    fn format_for(&self, name: &str, columns: usize) -> WeightFormat {
        let WeightOptions { format, spared, .. } = self.options;
        let module = self.path.rsplit('.').next().unwrap_or_default();
        let Some(choices @ [wanted, _]) = format.blocks(spared.contains(&module)) else {
            return format;
        };
        let fitting = choices
            .into_iter()
            .find(|it| columns.is_multiple_of(it.block_len()));
        if fitting != Some(wanted) && !std::mem::replace(&mut self.log().warned_of_blocks, true) {
            let outcome = fitting.map_or("stay as stored".into(), |it| format!("become {it}"));
            let block = wanted.block_len();
            warning!(
                "{name} and any like it {outcome}: {wanted} needs rows that are a multiple of {block}, not {columns}"
            );
        }
        fitting.map_or(WeightFormat::Stored, WeightFormat::Quantized)
    }

    fn warn_if_not_held(&self, name: &str, stored: &Stored) {
        let device = self.device();
        if let Some(dtype) = stored.widened_on_host(device)
            && !std::mem::replace(&mut self.log().warned_of_device, true)
        {
            warning!(
                "{device} cannot hold {dtype}, so {name} and any like it become f32 and take twice the memory"
            );
        }
    }

    fn warn_if_widened(&self, name: &str, held: DType) {
        let dtype = self.options.dtype;
        if needs_widening(dtype, held) && !std::mem::replace(&mut self.log().warned_of_dtypes, true)
        {
            warning!(
                "{name} and any like it are {held}, so their products with {dtype} activations are done in f32; convert the weights to {dtype} to avoid that"
            );
        }
    }

    fn initial(&self, seed: u64, name: &str, shape: &[usize], init: Init) -> Result<Tensor> {
        // FNV-1a, since the standard hasher may change between releases of Rust.
        let mix = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let seed = seed
            .to_le_bytes()
            .into_iter()
            .chain(name.bytes())
            .fold(0xcbf2_9ce4_8422_2325, mix);
        let device = self.device();
        match init {
            Init::Constant(value) => Tensor::full(shape, value, DType::F32, device),
            Init::Uniform(bound) => {
                check_amount(&format!("the initial bound of {name}"), bound)?;
                Tensor::rand(shape, seed, DType::F32, device)?
                    .sub(0.5)?
                    .mul(2.0 * bound)
            }
            Init::Normal(deviation) => {
                check_amount(&format!("the initial deviation of {name}"), deviation)?;
                Tensor::randn(shape, seed, DType::F32, device)?.mul(deviation)
            }
        }
    }
}
