//! The flags that name a model and say how to run it.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use tensorjack::DType;
use tensorjack::op::Activations;
use tensorjack_nn::{CausalLm, WeightFormat, WeightOptions};
use tensorjack_text::{Hub, ModelFiles};

use crate::output;
use crate::parallel::Rank;

/// `--model`, `--weights`, `--dtype` and `--threads`. Add them to a command with `#[command(flatten)]`.
#[derive(clap::Args)]
pub struct ModelArgs {
    /// A folder, a .gguf file, or a Hugging Face name, as in OWNER/NAME, OWNER/NAME@REVISION or, for a GGUF file, OWNER/NAME:Q4_K_M
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model: PathBuf,
    /// How to hold the weights: stored (as in the file), f32, f16, bf16, q8_0, q4_0, q4_k_m, q5_k_m, q6_k or nf4
    #[arg(long, default_value_t, value_name = "FORMAT")]
    pub weights: WeightFormat,
    /// The dtype of the activations and the cache: f32, f16 or bf16
    #[arg(long, default_value = "f32", value_parser = compute_dtype)]
    pub dtype: DType,
    /// Threads for the cpu backend [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

fn compute_dtype(name: &str) -> Result<DType, &'static str> {
    (name.to_ascii_lowercase().parse().ok())
        .filter(|dtype: &DType| dtype.accumulator() == DType::F32)
        .ok_or("expected f32, f16 or bf16")
}

/// Applies `--threads`.
pub fn set_threads(threads: Option<NonZeroUsize>) -> Result<()> {
    match threads {
        None => Ok(()),
        #[cfg(feature = "cpu")]
        Some(threads) => Ok(tensorjack_cpu_core::set_threads(threads.get())?),
        #[cfg(not(feature = "cpu"))]
        Some(_) => {
            anyhow::bail!("--threads is for the cpu backend, which this program does not link")
        }
    }
}

impl ModelArgs {
    /// Finds the model on disk, downloading it if need be.
    pub fn fetch(&self) -> Result<ModelFiles> {
        Ok(self.hub().fetch(&self.model)?)
    }

    /// The same, for a command that also takes a BERT or a ResNet.
    pub fn fetch_any(&self) -> Result<ModelFiles> {
        let hub = self.hub().with_check(|folder| {
            let files = ModelFiles::open(folder)?;
            match files.model_type()?.as_deref() {
                Some("bert" | "resnet") => Ok(()),
                _ => files.check_config(),
            }
        });
        Ok(hub.fetch(&self.model)?)
    }

    fn hub(&self) -> Hub {
        Hub::from_env().with_progress(output::downloads())
    }

    /// Loads the language model, with its weights as `--weights` says.
    pub fn load(
        &self,
        files: &ModelFiles,
        activations: Activations,
        rank: &Rank,
    ) -> Result<Box<dyn CausalLm>> {
        set_threads(self.threads)?;
        Ok(files.load_placed(self.options(activations), &rank.device, &rank.placement)?)
    }

    /// What `--weights` and `--dtype` ask for.
    pub fn options(&self, activations: Activations) -> WeightOptions {
        WeightOptions::new()
            .with_format(self.weights)
            .with_dtype(self.dtype)
            .with_activations(activations)
    }
}

/// The `--exact-activations` flag of the commands that round them by default.
#[derive(clap::Args)]
pub struct ActivationsArg {
    /// Do not round activations to 8 bits in products with quantized weights
    #[arg(long)]
    exact_activations: bool,
}

impl ActivationsArg {
    pub fn get(&self) -> Activations {
        if self.exact_activations {
            Activations::Exact
        } else {
            Activations::Int8
        }
    }
}

/// The `--adapter` flag.
#[derive(clap::Args)]
pub struct AdapterArg {
    /// A folder with a LoRA adapter in PEFT's format
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
}

impl AdapterArg {
    /// Attaches the adapter, if one was given.
    pub fn attach(&self, model: &mut Box<dyn CausalLm>) -> Result<()> {
        if let Some(folder) = &self.adapter {
            tensorjack_nn::load_lora(model, folder)?;
        }
        Ok(())
    }
}
