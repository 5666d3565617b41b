//! `tensorjack finetune`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use serde_json::json;
use tensorjack::DType;
use tensorjack::op::Activations;
use tensorjack_nn::{Linear, LoraConfig, Module, Placement, WeightFormat, load_lora};
use tensorjack_text::{Dataset, Event, Finetune, FinetuneOptions};

use crate::backend::BackendArg;
use crate::model::ModelArgs;
use crate::outcome::Outcome;
use crate::output;
use crate::parallel::{ParallelArgs, Rank};

/// As in PEFT, the projections of the queries and of the values, under each of their names.
const USUAL_TARGETS: [&str; 4] = ["q_proj", "v_proj", "qkv_proj", "c_attn"];

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// Plain text, or JSON Lines with `text`, `prompt` and `completion`, or `messages`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Data of the same kinds to validate on; DIR/best then has what gave the lowest loss
    #[arg(long, value_name = "FILE")]
    eval_data: Option<PathBuf>,
    /// Steps between validations [default: those between checkpoints]
    #[arg(long, value_name = "N", value_parser = count(u32::MAX), requires = "eval_data")]
    eval_every: Option<usize>,
    /// Stop after this many validations in a row that do not beat the best
    #[arg(long, value_name = "N", value_parser = count(u32::MAX), requires = "eval_data")]
    patience: Option<usize>,
    /// Train every weight, and not an adapter
    #[arg(long, conflicts_with_all = ["rank", "alpha", "dropout", "targets", "adapter"])]
    full: bool,
    /// The folder for the adapter or the model, the checkpoint and TensorBoard's logs
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
    /// Optimizer steps in the whole run
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count(u32::MAX))]
    steps: usize,
    /// The learning rate of AdamW [default: 5e-4, or 5e-5 with --full]
    #[arg(long, value_name = "X", value_parser = amount)]
    lr: Option<f64>,
    /// Steps over which the learning rate rises from zero
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: usize,
    /// Let the learning rate fall along a cosine, to zero at the last step
    #[arg(long)]
    cosine: bool,
    /// AdamW's weight decay
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = amount)]
    weight_decay: f64,
    /// The largest norm of a step's gradients; 0 for no limit
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = amount)]
    clip: f64,
    /// The most tokens in an example [default: 256, or the model's context if that is less]
    #[arg(long, value_name = "N", value_parser = count(u32::MAX))]
    context: Option<usize>,
    /// Examples in a batch. With --parallel data the ranks share them
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1 << 12))]
    batch_size: usize,
    /// Batches in a step, which take no more memory than one
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1 << 12))]
    accumulate: usize,
    /// Compute each layer's activations again in the backward pass, for far less memory
    #[arg(long)]
    checkpoint_activations: bool,
    /// With --parallel data, keep each weight's optimizer state on only one rank
    #[arg(long, requires = "parallel")]
    shard_optimizer: bool,
    /// The rank of the adapter
    #[arg(long, value_name = "R", default_value_t = 8, value_parser = count(u32::MAX))]
    rank: usize,
    /// Scales the adapter by alpha / rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = amount)]
    alpha: Option<f64>,
    /// The share of the adapter's input to drop
    #[arg(long, value_name = "P", default_value_t = 0.0, value_parser = amount)]
    dropout: f64,
    /// The layers to adapt, or all-linear
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    targets: Vec<String>,
    /// Start from this PEFT adapter, and not from a new one
    #[arg(long, value_name = "DIR", conflicts_with_all = ["rank", "alpha", "dropout", "targets"])]
    adapter: Option<PathBuf>,
    /// Seeds the new adapter, the order of examples and dropout
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,
    /// Take the examples in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Steps between checkpoints
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count(u32::MAX))]
    save_every: usize,
    /// Go on from the checkpoint in the folder, if it has one
    #[arg(long)]
    resume: bool,
    /// Replace an adapter or a checkpoint that is in the folder
    #[arg(long, conflicts_with = "resume")]
    overwrite: bool,
    #[command(flatten)]
    backend: BackendArg,
    #[command(flatten)]
    parallel: ParallelArgs,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn count(most: u32) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(most))
}

fn amount(text: &str) -> Result<f64, &'static str> {
    let amount = text
        .parse()
        .ok()
        .filter(|amount: &f64| amount.is_finite() && *amount >= 0.0);
    amount.ok_or("expected a number that is not negative")
}

impl Args {
    /// `--targets`, or those that this model has of the usual ones.
    fn targets(&self, model: &impl Module) -> Vec<String> {
        let mut usual = layer_names(model);
        usual.retain(|name| self.targets.is_empty() && USUAL_TARGETS.contains(&&**name));
        [usual, self.targets.clone()].concat()
    }

    fn lora(&self, model: &impl Module) -> LoraConfig {
        let targets = self
            .targets(model)
            .into_iter()
            .flat_map(|target| match target.trim() {
                "all-linear" => layer_names(model),
                name => vec![name.into()],
            });
        LoraConfig::new(self.rank)
            .with_alpha(self.alpha.unwrap_or(2.0 * self.rank as f64))
            .with_dropout(self.dropout)
            .with_targets(targets)
    }

    fn options(&self) -> FinetuneOptions {
        let mut options = FinetuneOptions::new(&self.out);
        options.base_model = self.model.model.to_string_lossy().into();
        options.name_prefix = "--";
        options.steps = self.steps;
        options.full = self.full;
        options.eval_every = self.eval_every;
        options.patience = self.patience;
        options.lr = self.lr.unwrap_or(if self.full { 5e-5 } else { 5e-4 });
        options.warmup = self.warmup;
        options.cosine = self.cosine;
        options.weight_decay = self.weight_decay;
        options.clip = self.clip;
        options.context = self.context;
        options.batch_size = self.batch_size;
        options.accumulate = self.accumulate;
        options.seed = self.seed;
        options.no_shuffle = self.no_shuffle;
        options.save_every = self.save_every;
        options.resume = self.resume;
        options.shard_optimizer = self.shard_optimizer;
        options.overwrite = self.overwrite;
        let settings = [
            ("weights", json!(self.model.weights.to_string())),
            ("dtype", json!(self.model.dtype.name())),
            ("rank", json!(self.rank)),
            ("alpha", json!(self.alpha)),
            ("dropout", json!(self.dropout)),
            ("adapter", json!(self.adapter.is_some())),
        ];
        options.other_settings = settings.map(|(flag, value)| (flag.into(), value)).into();
        options
    }
}

/// The last names of the linear layers. As in PEFT's `all-linear`, the output layer is left out.
fn layer_names(model: &impl Module) -> Vec<String> {
    let layers = model.find::<Linear>().into_iter();
    let names: BTreeSet<_> = layers
        .filter_map(|it| it.path().rsplit('.').next())
        .collect();
    names
        .into_iter()
        .filter(|&it| it != "lm_head")
        .map(Into::into)
        .collect()
}

pub fn run(mut args: Args) -> Result<Outcome> {
    if args.full {
        let weights = &mut args.model.weights;
        // Most files are in bf16, to which a small step would round to nothing.
        if *weights == WeightFormat::Stored {
            *weights = WeightFormat::Float(DType::F32);
        }
        ensure!(
            matches!(weights, WeightFormat::Float(_)),
            "--full cannot train {weights} weights; pass --weights f32, f16 or bf16"
        );
    }
    let (data, mut options) = (Dataset::read(&args.data)?, args.options());
    options.eval_data = args.eval_data.as_ref().map(Dataset::read).transpose()?;
    options.check()?;
    args.parallel
        .launch(&args.backend, true, args.model.threads, |rank| {
            run_on(&args, &data, options.clone(), rank)
        })
}

fn run_on(
    args: &Args,
    data: &Dataset,
    mut options: FinetuneOptions,
    rank: &Rank,
) -> Result<Outcome> {
    options.ranks = rank.ranks.clone();
    let files = args.model.fetch()?;
    let tokenizer = files.tokenizer()?;
    let mut model = args.model.load(&files, Activations::Exact, rank)?;
    // Otherwise the backward pass would hold every layer's weights.
    if args.checkpoint_activations || matches!(rank.placement, Placement::Layerwise) {
        model.checkpoint_activations()?;
    }
    let targets = json!(args.targets(&model).join(","));
    options.other_settings.insert("targets".into(), targets);
    options.source = Some(files);
    match &args.adapter {
        _ if args.full => {}
        Some(folder) => load_lora(&mut model, folder)?,
        None => args.lora(&model).attach(&mut model, args.seed)?,
    }
    let finetune = Finetune::new(&mut model, &tokenizer, data, options)?;
    let (done, steps, out) = (
        finetune.history().losses.len(),
        args.steps,
        args.out.display(),
    );
    if done > 0 {
        output::note(format_args!("resuming after step {done}"));
    } else if args.resume {
        output::note(format_args!(
            "{out} has no checkpoint, so the run starts at step 1"
        ));
    }

    let bar = output::progress(steps as u64, "{wide_bar} step {pos}/{len} {eta} {msg}")
        .with_position(done as u64);
    let mut step_seconds = Vec::new();
    let history = finetune.run(|event| match event {
        Event::Step(step) => {
            step_seconds.push(step.seconds);
            bar.set_message(format!("loss {:.4}", step.loss));
            bar.inc(1);
            if bar.is_hidden() {
                output::note(format_args!(
                    "step {}/{steps} loss {:.4}",
                    step.number, step.loss
                ));
            }
        }
        Event::Validation(it) => bar.suspend(|| {
            output::note(format_args!(
                "validation loss {:.4} after step {}",
                it.loss, it.step
            ))
        }),
        _ => {}
    })?;
    drop(bar);

    let (losses, validations) = (&history.losses, &history.validations);
    if losses.len() < steps {
        output::note(format_args!(
            "stopped early, since the validation loss no longer falls"
        ));
    }
    let trained = if args.full { "model" } else { "adapter" };
    if args.json {
        output::json(&json!({
            "losses": losses,
            "eval_losses": Vec::from_iter(validations.iter().map(|it| it.loss)),
            "eval_steps": Vec::from_iter(validations.iter().map(|it| it.step)),
            "best_step": history.best_step,
            "step_seconds": step_seconds,
            trained: out.to_string(),
            "backend": rank.device.to_string(),
        }))?;
    } else if let (Some(first), Some(last)) = (losses.first(), losses.last()) {
        output::line(format_args!(
            "loss {first:.4} at step 1 and {last:.4} at step {}; the {trained} is in {out}",
            losses.len()
        ))?;
        if let Some(best) = validations
            .iter()
            .find(|it| Some(it.step) == history.best_step)
        {
            let (loss, step, folder) = (best.loss, best.step, args.out.join("best"));
            output::line(format_args!(
                "the lowest validation loss is {loss:.4} at step {step}; that {trained} is in {}",
                folder.display()
            ))?;
        }
    }
    Ok(Outcome::Success)
}
