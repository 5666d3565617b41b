//! Layers and losses, loaded from PyTorch's state dicts, beside its outputs and gradients.

use tensorjack::{
    AttentionOptions, ConvOptions, DType, InterpolateOptions, Interpolation, LossReduction,
    Pool1dOptions, PoolOptions, Result, Tensor,
};
use tensorjack_nn::*;

use crate::support::*;

#[derive(Module)]
struct WithInput<M>(M, Parameter);

/// Takes a training step of the layer that is recorded as `name`, and gives the layer.
fn check<M: Module>(
    name: &str,
    build: impl Fn(&Builder) -> Result<M>,
    run: impl Fn(&M, &[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<M> {
    let (record, builder) = (
        pytorchs_record(),
        Builder::from_checkpoint(pytorchs_record(), &device()),
    );
    let inputs =
        (0..3).filter_map(|it| record.tensor(&format!("input{it}/{name}"), &device()).ok());
    let mut inputs: Vec<_> = inputs.collect();
    let input = Parameter::new(format!("{name}.input"), inputs[0].clone());
    let mut model = WithInput(build(&builder.child(name))?, input);
    assert_eq!(
        builder.report_unused(|it| !it.starts_with(&format!("{name}."))),
        [""; 0]
    );

    train_mode(&mut model, 0, 0);
    let mut gradients = Gradients::new();
    gradients.accumulate(&mut model, |WithInput(layer, input)| {
        inputs[0] = input.tensor()?.clone();
        let parts = run(layer, &inputs)?.into_iter().map(|it| it.reshape([-1]));
        let output = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
        assert_close(
            &values(&output),
            &values(&recorded(&format!("output/{name}"))),
            name,
        );
        output
            .mul(&Tensor::arange(0, output.numel(), 1, DType::F32, &device())?.cos()?)?
            .sum_all()
    })?;
    let prefix = format!("gradient/{name}.");
    let names = record.names().filter(|it| it.starts_with(&prefix));
    assert_eq!(names.count(), gradients.iter().count(), "{name}");
    for (name, gradient) in gradients.iter() {
        assert_close(
            &values(gradient),
            &values(&recorded(&format!("gradient/{name}"))),
            name,
        );
    }
    Ok(model.0)
}

fn check_layer<L: Layer>(name: &str, build: impl Fn(&Builder) -> Result<L>) -> Result<L> {
    check(name, build, |layer, x| Ok(vec![layer.forward(&x[0])?]))
}

#[test]
fn convolutions() -> Result<()> {
    let options = ConvOptions::new()
        .with_stride([2, 1, 1])
        .with_padding([1, 0, 0])
        .with_groups(2);
    check_layer("conv3d", |it| {
        Conv3d::new(it, [2, 2, 2, 3, 1], true, options)
    })?;
    let options = ConvOptions::new()
        .with_stride([2])
        .with_padding([1])
        .with_groups(2);
    check_layer("up1d", |it| {
        ConvTranspose1d::new(it, [4, 3, 3], true, options, 1)
    })?;
    let options = ConvOptions::new().with_stride([2, 3]).with_padding([1, 0]);
    check_layer("up2d", |it| {
        ConvTranspose2d::new(it, [3, 2, 3, 2], true, options, [1, 2])
    })?;
    Ok(())
}

#[test]
fn norms_of_channels() -> Result<()> {
    check_layer("group", |it| GroupNorm::new(it, 2, 6, 0.01, true))?;
    check_layer("instance", |it| GroupNorm::instance(it, 3, 0.01, false))?;
    let mut norm = check_layer("batch", |it| BatchNorm::new(it, 3, 0.01, 0.3))?;
    let (x, expected) = (
        recorded("input0/batch"),
        values(&recorded("evaluated/batch")),
    );
    assert_refused(
        norm.forward(&Tensor::ones([1, 3], DType::F32, &device())?),
        "more than one value",
    );
    norm.set_fixed_statistics(true);
    assert_close(&values(&norm.forward(&x)?), &expected, "fixed");
    norm.set_fixed_statistics(false);
    eval_mode(&mut norm);
    assert_close(&values(&norm.forward(&x)?), &expected, "evaluated");
    Ok(())
}

#[test]
fn a_sequence_with_pools_and_upsampling() -> Result<()> {
    let build = |builder: &Builder| {
        Sequential::new(builder)
            .then(|it| Conv2d::new(it, [3, 2, 3, 3], true, ConvOptions::new()))?
            .then(|it| PRelu::new(it, 3))?
            .then(|it| Ok(Pool::max2d(it, PoolOptions::new([2, 2]))))?
            .then(|it| {
                Ok(Upsample::new(
                    it,
                    3,
                    InterpolateOptions::new(Interpolation::Linear),
                ))
            })?
            .then(|it| Ok(Pool::avg2d(it, PoolOptions::new([2, 2]))))?
            .then(|it| Ok(Pool::adaptive_avg2d(it, [2, 3])))?
            .then(|it| Ok(Lambda::new(it, |x| x.flatten(2, 3))))?
            .then(|it| Conv1d::new(it, [2, 3, 1], true, ConvOptions::new()))?
            .then(|it| Ok(Pool::max1d(it, Pool1dOptions::new(2).with_stride(1))))?
            .then(|it| Ok(Pool::avg1d(it, Pool1dOptions::new(2))))
    };
    check_layer("sequence", build).map(drop)
}

#[test]
fn recurrent_layers() -> Result<()> {
    let plain = RecurrentOptions::new(3, 4);
    let deep = plain.with_layers(2).with_bidirectional(true);
    let both = |(output, state)| vec![output, state];
    check(
        "rnn",
        |it| Rnn::new(it, plain.with_bias(false), Tensor::relu),
        |rnn, x| rnn.forward(&x[0], None).map(both),
    )?;
    let gru = check(
        "gru",
        |it| Gru::new(it, deep),
        |gru, x| gru.forward(&x[0], Some(&x[1])).map(both),
    )?;
    let x = recorded("input0/gru");
    assert_refused(gru.forward(&x, Some(&x)), "states of [4, 2, 4]");
    assert_refused(gru.forward(&x.narrow(1, 0, 0)?, None), "got 0 steps");
    let run = |lstm: &Lstm, x: &[Tensor]| {
        let (output, [hidden, cell]) = lstm.forward(&x[0], Some([&x[1], &x[2]]))?;
        Ok(vec![output, hidden, cell])
    };
    check("lstm", |it| Lstm::new(it, deep), run).map(drop)
}

#[test]
fn an_lstm_fed_a_step_at_a_time_gives_what_it_does_at_once() -> Result<()> {
    let options = RecurrentOptions::new(3, 70).with_layers(2);
    let lstm = Lstm::new(&Builder::seeded(1, &device()), options)?;
    let x = Tensor::randn([2, 40, 3], 2, DType::F32, &device())?;
    let (whole, last) = lstm.forward(&x, None)?;
    let (mut outputs, mut states) = (Vec::new(), None::<[Tensor; 2]>);
    for step in 0..40 {
        let given = states.as_ref().map(<[_; 2]>::each_ref);
        let (output, next) = lstm.forward(&x.narrow(1, step, 1)?, given)?;
        outputs.push(output);
        states = Some(next);
    }
    assert_close(
        &values(&Tensor::cat(&outputs, 1)?),
        &values(&whole),
        "outputs",
    );
    for (own, last) in states.unwrap().iter().zip(&last) {
        assert_close(&values(own), &values(last), "states");
    }
    Ok(())
}

#[test]
fn attention_and_transformers() -> Result<()> {
    let seen = Tensor::from_vec(
        Vec::from_iter((0..8).map(|it| it != 7)),
        [2, 1, 1, 4],
        &device(),
    )?;
    let (padded, causal) = (
        AttentionOptions::new().with_mask(&seen),
        AttentionOptions::new().with_causal(true),
    );
    check(
        "attention",
        |it| MultiheadAttention::new(it, 6, 2, true, 0.0),
        |layer, x| Ok(vec![layer.forward(&x[0], &x[1], &x[2], padded)?]),
    )?;
    let options = TransformerOptions::new(6, 2, 5)
        .with_dropout(0.0)
        .with_activation(Tensor::gelu)
        .with_eps(0.01)
        .with_norm_first(true);
    check(
        "encoder",
        |it| TransformerEncoder::new(it, options, 2, true),
        |encoder, x| Ok(vec![encoder.forward(&x[0], padded)?]),
    )?;
    let options = TransformerOptions::new(6, 3, 5).with_dropout(0.0);
    check(
        "decoder",
        |it| TransformerDecoder::new(it, options, 2, false),
        |decoder, x| Ok(vec![decoder.forward(&x[0], &x[1], causal, padded)?]),
    )?;
    Ok(())
}

#[test]
fn attention_drops_weights_only_in_training_and_as_its_step_says() -> Result<()> {
    let mut layer = MultiheadAttention::new(&Builder::seeded(0, &device()), 6, 2, true, 0.5)?;
    let x = recorded("input0/attention");
    let mut output = |step: Option<u64>| {
        match step {
            Some(step) => train_mode(&mut layer, 1, step),
            None => eval_mode(&mut layer),
        }
        values(&layer.forward(&x, &x, &x, AttentionOptions::new()).unwrap())
    };
    let [plain, first, second, again, last] =
        [None, Some(0), Some(1), Some(0), None].map(&mut output);
    assert!(plain == last && first == again && first != plain && first != second);
    Ok(())
}

#[test]
fn losses() -> Result<()> {
    let loss = |name, function: &dyn Fn(&[Tensor]) -> Result<Tensor>| {
        check(name, |_| Ok(Mode::default()), |_, x| Ok(vec![function(x)?]))
    };
    let weights = Tensor::from_vec(vec![0.5_f32, 2.0, 1.0, 3.0], [4], &device())?;
    let target = Tensor::from_vec(vec![3_i64, -100, 0, 1, 1, 3], [3, 2], &device())?;
    let weighted = CrossEntropy::new()
        .with_class_weights(weights)
        .with_ignore_index(-100);
    let smooth = weighted.clone().with_label_smoothing(0.2);
    let each = weighted.with_reduction(LossReduction::None);
    loss("smoothed", &|x| smooth.forward(&x[0], &target))?;
    loss("each", &|x| each.forward(&x[0], &target))?;
    loss("soft", &|x| smooth.forward(&x[0], &x[1].softmax(1)?))?;
    assert_refused(
        smooth.forward(&recorded("input0/soft"), &target),
        "does not fit",
    );

    let labels = [vec![0, 0, 3], vec![2, 3], vec![]];
    let ctc = |x: &Tensor, first| {
        ctc_loss(
            &x.log_softmax(2)?,
            &labels,
            &[first, 4, 2],
            1,
            LossReduction::Mean,
        )
    };
    loss("ctc", &|x| ctc(&x[0], 6))?;
    assert_refused(
        ctc(&recorded("input0/ctc"), 3),
        "row 0 has a length of 3, and needs from 4 to 6",
    );
    Ok(())
}
