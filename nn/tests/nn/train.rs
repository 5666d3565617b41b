//! The parts of a training loop.

use tensorjack::{ConvOptions, DType, Result, Tensor};
use tensorjack_autodiff::is_tracked;
use tensorjack_nn::*;

use crate::support::*;

fn weight(values: &[f32], dtype: DType) -> Parameter {
    let tensor = Tensor::from_vec(values.to_vec(), [values.len()], &device()).unwrap();
    Parameter::new("w", tensor.cast(dtype).unwrap())
}

/// Clipped steps on the sum of cubes.
fn descend(
    w: &mut Parameter,
    optimizer: &mut impl Optimizer,
    steps: usize,
    rate: f64,
) -> Result<Vec<f32>> {
    for _ in 0..steps {
        let mut gradients = Gradients::new();
        gradients.accumulate(w, |w| w.tensor()?.pow(3)?.sum_all())?;
        gradients.clip_norm(10.0)?;
        optimizer.step(w, &gradients, rate)?;
    }
    Ok(values(w.tensor()?))
}

/// The expected values are from `torch.optim` and `clip_grad_norm_`.
#[test]
fn optimizers_follow_pytorch_across_a_save_and_a_load() -> Result<()> {
    fn check(fresh: impl Optimizer + Clone, expected: [f32; 3]) -> Result<()> {
        let (mut w, mut first, mut second) =
            (weight(&[1.0, -2.0, 0.5], DType::F32), fresh.clone(), fresh);
        descend(&mut w, &mut first, 2, 0.1)?;
        second.load_state(first.state()?)?;
        assert_close(&descend(&mut w, &mut second, 2, 0.1)?, &expected, "weights");
        Ok(())
    }
    check(
        Sgd::new().with_momentum(0.9).with_weight_decay(0.1),
        [-0.088778, -10.62094, 0.183411],
    )?;
    check(
        AdamW::new()
            .with_betas(0.8, 0.95)
            .with_eps(1e-2)
            .with_weight_decay(0.1),
        [0.588733, -2.315195, 0.13892],
    )
}

#[test]
fn steps_below_half_precision_add_up_and_an_assigned_weight_wins() -> Result<()> {
    // Each step is 0.0006, and bf16 has no value between 0.996 and 1.
    let (mut w, mut sgd) = (weight(&[1.0], DType::BF16), Sgd::new());
    descend(&mut w, &mut sgd, 2, 2e-4)?;
    let mut resumed = Sgd::new();
    resumed.load_state(sgd.state()?)?;
    assert_eq!(descend(&mut w, &mut resumed, 2, 2e-4)?, [1.0 - 1.0 / 256.0]);
    w.assign(weight(&[0.5], DType::BF16).value().clone())?;
    assert_eq!(descend(&mut w, &mut resumed, 1, 2e-4)?, [0.5]);
    Ok(())
}

#[test]
fn bad_settings_and_foreign_state_are_refused() -> Result<()> {
    let (mut w, mut adam) = (weight(&[1.0], DType::F32), AdamW::new());
    assert_refused(descend(&mut w, &mut adam, 1, f64::NAN), "learning rate");
    assert_refused(
        descend(&mut w, &mut AdamW::new().with_betas(0.9, 1.0), 1, 0.1),
        "betas",
    );
    descend(&mut w, &mut adam, 1, 0.1)?;
    assert_refused(
        Sgd::new().load_state(adam.state()?),
        "another kind of optimizer",
    );
    assert_refused(
        descend(&mut weight(&[1.0, 2.0], DType::F32), &mut adam, 1, 0.1),
        "optimizer state",
    );
    Ok(())
}

#[test]
fn gradients_accumulate_for_what_is_not_frozen_and_leave_the_model_untracked() -> Result<()> {
    let mut model = vec![
        weight(&[3.0], DType::F32),
        Parameter::new("spare", Tensor::ones([1], DType::F32, &device())?),
    ];
    let square = |model: &Vec<Parameter>| model[0].tensor()?.pow(2);
    let mut gradients = Gradients::new();
    assert_refused(
        gradients.accumulate(&mut model, square),
        "does not reach the input `spare`",
    );
    assert_refused(
        gradients.accumulate(&mut model, |model| model[0].tensor()?.reshape([2])),
        "reshape",
    );
    assert!(!is_tracked(model[0].tensor()?));

    model[1].set_frozen(true);
    gradients.accumulate(&mut model, square)?;
    assert_eq!(values(&gradients.accumulate(&mut model, square)?), [9.0]);
    assert_eq!(
        gradients
            .iter()
            .map(|(name, each)| (name, values(each)))
            .collect::<Vec<_>>(),
        [("w", vec![12.0])]
    );
    assert_eq!(gradients.clip_norm(20.0)?, 12.0);
    Ok(())
}

#[test]
fn the_schedule_rises_in_a_line_and_falls_along_a_cosine() {
    let schedule = Schedule::new(2.0).with_warmup(2).with_cosine_decay(5);
    assert_close(
        &[0, 1, 2, 3, 4, 5, 9].map(|step| schedule.rate(step) as f32),
        &[0.0, 1.0, 2.0, 1.5, 0.5, 0.0, 0.0],
        "rates",
    );
    assert_eq!(Schedule::new(2.0).rate(0), 2.0);
}

#[test]
fn each_epoch_has_every_example_in_a_new_order_that_a_seek_finds_again() -> Result<()> {
    let take = |batcher: &mut Batcher, batches| {
        (0..batches)
            .flat_map(|_| batcher.next_batch())
            .collect::<Vec<_>>()
    };
    let seen = take(&mut Batcher::new(10, 4, Some(1))?, 5);
    // Checkpoints hold only a position, so this order must never change.
    assert_eq!(seen[..10], [7, 9, 4, 3, 5, 6, 2, 8, 0, 1]);
    assert_ne!(seen[..10], seen[10..]);
    assert!((0..10).all(|example| seen[10..].contains(&example)));
    assert_ne!(take(&mut Batcher::new(10, 4, Some(2))?, 5), seen);

    let mut resumed = Batcher::new(10, 4, Some(1))?;
    resumed.seek(12);
    assert_eq!(
        (take(&mut resumed, 2), resumed.position()),
        (seen[12..].to_vec(), 20)
    );
    assert_eq!(take(&mut Batcher::new(3, 2, None)?, 2), [0, 1, 2, 0]);
    assert_refused(Batcher::new(0, 2, None), "from 0 examples");
    assert_refused(Batcher::new(usize::MAX, 2, None), "no room");
    assert_refused(Batcher::new(2, usize::MAX, None), "cannot make batches");
    Ok(())
}

#[test]
fn dropout_draws_new_masks_that_its_seed_and_step_repeat() -> Result<()> {
    let (root, ones) = (
        Builder::seeded(0, &device()),
        Tensor::ones([4000], DType::F32, &device())?,
    );
    let mut layers = vec![
        Dropout::new(&root.child(0), 0.2)?,
        Dropout::new(&root.child(1), 0.2)?,
    ];
    let masks =
        |layers: &[Dropout]| [0, 0, 1].map(|layer| values(&layers[layer].forward(&ones).unwrap()));
    train_mode(&mut layers, 7, 0);
    let first = masks(&layers);
    assert!(first[0] != first[1] && first[0] != first[2]);
    assert!(first[0].iter().all(|kept| [0.0, 1.25].contains(kept)));
    assert!((700..900).contains(&first[0].iter().filter(|&&kept| kept == 0.0).count()));
    train_mode(&mut layers, 7, 1);
    assert_ne!(masks(&layers), first);
    train_mode(&mut layers, 7, 0);
    assert_eq!(masks(&layers), first);
    eval_mode(&mut layers);
    assert_eq!(masks(&layers)[0], values(&ones));
    assert_refused(Dropout::new(&root, 1.0), "below 1");
    Ok(())
}

#[test]
fn convolutions_start_within_pytorchs_bound_and_use_their_options() -> Result<()> {
    let (root, x) = (
        Builder::seeded(0, &device()),
        Tensor::randn([1, 8, 5, 5], 1, DType::F32, &device())?,
    );
    let options = ConvOptions::new().with_groups(2).with_stride([2, 1]);
    let layer = Conv2d::new(&root, [64, 4, 2, 2], true, options)?;
    let [weight, bias] = [0, 1].map(|index| layer.parameters()[index].tensor().unwrap());
    for tensor in [weight, bias] {
        assert!((0.23..=0.25).contains(&tensor.abs()?.amax::<usize>([], false)?.item::<f32>()?));
    }
    assert_eq!(
        values(&layer.forward(&x)?),
        values(&x.conv2d(weight, Some(bias), options)?)
    );
    let line = Conv1d::new(
        &root,
        [3, 8, 2],
        false,
        ConvOptions::new().with_dilation([3]),
    )?;
    assert_eq!(line.forward(&x.flatten(2, 3)?)?.shape(), [1, 3, 22]);
    Ok(())
}

#[test]
fn a_language_models_loss_counts_only_its_targets() -> Result<()> {
    let (model, ids) = (
        load(tiny_llama())?,
        batch_of_one(&[5, 6, 7, 8]).reshape([2, 2])?,
    );
    let targets = Tensor::from_vec(vec![-1, 3, 9, -1], [4], &device())?;
    let whole = model
        .forward(&ids)?
        .flatten(0, 1)?
        .cross_entropy(&targets, Some(-1))?;
    assert_close(
        &values(&model.loss(&ids, &[None, Some(3), Some(9), None])?),
        &values(&whole),
        "loss",
    );
    assert_refused(model.loss(&ids, &[None; 4]), "one at least set");
    Ok(())
}
