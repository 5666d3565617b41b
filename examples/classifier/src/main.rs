//! Trains a convolutional net on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

mod idx;

use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;
use idx::{Example, SIDE};
use tensorjack::{ConvOptions, DType, Device, DeviceConfig, PoolOptions, Result, Tensor};
use tensorjack_cpu as _;
use tensorjack_nn::{AdamW, BatchNorm, Builder, Checkpoint, Conv2d, Dropout, Lambda, Linear};
use tensorjack_nn::{Module, Pool, Schedule, Sequential};
use tensorjack_train::{Dataset, Event, Loader, Score, Trainer, TrainerOptions};

/// Trains on Fashion-MNIST. Run it again after a kill, and it goes on from its checkpoint.
#[derive(Parser)]
struct Args {
    /// The folder of the four files, which Debian's dataset-fashion-mnist installs
    #[arg(long, default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    #[arg(long, default_value = "runs/classifier")]
    out: PathBuf,
    #[arg(long, default_value_t = 3)]
    epochs: u16,
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn net(builder: &Builder) -> Result<Sequential> {
    let (mut net, padded) = (
        Sequential::new(builder),
        ConvOptions::new().with_padding([1, 1]),
    );
    for (inputs, outputs) in [(1, 32), (32, 64)] {
        net = net
            .then(|it| Conv2d::new(it, [outputs, inputs, 3, 3], false, padded))?
            .then(|it| BatchNorm::new(it, outputs, 1e-5, 0.1))?
            .then(|it| Ok(Pool::max2d(it, PoolOptions::new([2, 2]))))?
            .then(|it| Ok(Lambda::new(it, Tensor::relu)))?;
    }
    net.then(|it| Ok(Lambda::new(it, |x| x.flatten(1, -1))))?
        .then(|it| Dropout::new(it, 0.25))?
        .then(|it| Linear::new(it, 64 * 7 * 7, 128, true))?
        .then(|it| Ok(Lambda::new(it, Tensor::relu)))?
        .then(|it| Linear::new(it, 128, 10, true))
}

/// Images and classes. With `mirror`, half of the images are flipped.
fn loader(
    data: impl Dataset<Item = Example>,
    mirror: bool,
    device: &Device,
) -> Result<Loader<[Tensor; 2]>> {
    let device = device.clone();
    Loader::new(data, 64, move |examples, seed| {
        let count = examples.len();
        let levels = examples
            .iter()
            .flat_map(|it| it.0)
            .map(|it| f32::from(it) / 255.0);
        let mut images = Tensor::from_vec(levels.collect(), [count, 1, SIDE, SIDE], &device)?;
        if mirror {
            let chosen = Tensor::rand([count, 1, 1, 1], seed, DType::F32, &device)?.lt(0.5)?;
            images = chosen.where_cond(&images.flip([3])?, &images)?;
        }
        let classes = examples.iter().map(|it| u32::from(it.1)).collect();
        Ok([images, Tensor::from_vec(classes, [count], &device)?])
    })
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let device = tensorjack::get_device(&DeviceConfig::from_env())?;
    let read =
        |part| idx::read(&args.data, part).context("install dataset-fashion-mnist, or pass --data");
    let (all, test) = (read("train")?, read("t10k")?);
    let [training, validation] = all.hold_out(5000, 0)?;
    let training = loader(training, true, &device)?.with_shuffle(args.seed);

    let steps = usize::from(args.epochs) * training.batches_per_epoch();
    let mut options =
        TrainerOptions::new(&args.out, steps, Schedule::new(3e-3).with_one_cycle(steps));
    (options.seed, options.resume) = (args.seed, true);
    (options.monitor, options.maximize) = ("accuracy".into(), true);
    options.settings.insert("epochs".into(), args.epochs.into());

    let mut model = net(&Builder::seeded(args.seed, &device))?;
    Trainer::new(&mut model, AdamW::new(), training, options)?
        .with_validation(loader(validation, false, &device)?)
        .with_listener(|event| {
            if let Event::Validation(it) = event {
                eprintln!(
                    "step {}: validation accuracy {:.4}",
                    it.step, it.metrics["accuracy"]
                );
            }
        })
        .fit(|model, [images, classes]| {
            let logits = model.forward(images)?;
            Score::new(logits.cross_entropy(classes, None)?, classes.numel())
                .with_accuracy(&logits, classes)
        })?;

    model.restore(&Checkpoint::open(args.out.join("best"))?)?;
    let (count, mut right) = (test.len(), 0.0);
    for batch in loader(test, false, &device)?.epoch(0)? {
        let [images, classes] = batch?;
        let hits = model.forward(&images)?.argmax(1, false)?.eq(&classes)?;
        right += hits.cast(DType::F32)?.sum_all()?.item::<f32>()?;
    }
    println!("test accuracy {:.4}", right / count as f32);
    Ok(())
}
