//! Optimizers and schedules beside PyTorch's.

use tensorjack::{Result, Tensor};
use tensorjack_nn::*;

use crate::support::*;

fn start() -> Vec<Parameter> {
    ["matrix", "vector"]
        .map(|name| Parameter::new(name, recorded(name)))
        .into()
}

fn flat(weights: &[Parameter]) -> Result<Tensor> {
    Tensor::cat(
        &[&weights[0].tensor()?.reshape([-1])?, weights[1].tensor()?],
        0,
    )
}

fn gradients(weights: &mut Vec<Parameter>) -> Result<Gradients> {
    let mut gradients = Gradients::new();
    gradients.accumulate(weights, |it| flat(it)?.mul(3)?.sin()?.sum_all())?;
    Ok(gradients)
}

/// Twenty steps, each by a new optimizer that has the last one's state.
fn check<O: Optimizer>(name: &str, fresh: impl Fn() -> O) -> Result<()> {
    let (mut weights, mut state) = (start(), fresh().state()?);
    for _ in 0..20 {
        let (mut optimizer, gradients) = (fresh(), gradients(&mut weights)?);
        optimizer.load_state(state)?;
        optimizer.step(&mut weights, &gradients, 0.02)?;
        state = optimizer.state()?;
    }
    assert_close(
        &values(&flat(&weights)?),
        &values(&recorded(&format!("optimized/{name}"))),
        name,
    );
    Ok(())
}

#[test]
fn each_follows_its_reference_for_twenty_steps() -> Result<()> {
    check("nesterov", || {
        Sgd::new().with_momentum(0.8).with_nesterov(true)
    })?;
    check("adam", || {
        Adam::new()
            .with_betas(0.8, 0.95)
            .with_eps(0.01)
            .with_weight_decay(0.3)
    })?;
    let plain = || RmsProp::new().with_alpha(0.9).with_eps(0.01);
    check("rmsprop", plain)?;
    check("centered", || {
        plain()
            .with_eps(0.1)
            .with_weight_decay(0.3)
            .with_momentum(0.5)
            .with_centered(true)
    })?;
    check("adagrad", || {
        Adagrad::new().with_eps(0.1).with_weight_decay(0.3)
    })?;
    check("adafactor", || Adafactor::new().with_weight_decay(0.3))?;
    check("lion", || {
        Lion::new().with_betas(0.7, 0.9).with_weight_decay(0.3)
    })?;
    let muon = || Muon::new().with_weight_decay(0.3).with_momentum(0.8);
    check("muon", || {
        Groups::new(muon()).with_group(|name| name == "vector", AdamW::new(), 0.5)
    })
}

#[test]
fn muon_refuses_a_vector_before_it_moves_a_matrix() -> Result<()> {
    let mut weights = start();
    let gradients = gradients(&mut weights)?;
    assert_refused(
        Muon::new().step(&mut weights, &gradients, 0.1),
        "vector is [4]",
    );
    assert_eq!(values(&flat(&weights)?), values(&flat(&start())?));
    Ok(())
}

#[test]
fn groups_keep_their_state_when_another_is_refused() -> Result<()> {
    let mut groups = Groups::new(Lion::new()).with_group(|name| name == "vector", Adam::new(), 1.0);
    let mut weights = start();
    let gradients = gradients(&mut weights)?;
    groups.step(&mut weights, &gradients, 0.1)?;
    let mut state = groups.state()?;
    let keys = Vec::from_iter(state.keys().cloned());
    state.retain(|key, _| key == "1:matrix.step");
    assert_refused(groups.load_state(state), "lacks matrix.exp_avg");
    assert_eq!(Vec::from_iter(groups.state()?.into_keys()), keys);
    Ok(())
}

#[test]
fn schedules_give_pytorchs_rates() -> Result<()> {
    let check = |name: &str, rate: &mut dyn FnMut(usize) -> f64| {
        let rates = Vec::from_iter((0..20).map(|step| rate(step) as f32));
        assert_close(&rates, &values(&recorded(&format!("rates/{name}"))), name);
    };
    let peak = Schedule::new(2.0);
    check("step", &mut |step| peak.with_step_decay(3, 0.5).rate(step));
    check("exponential", &mut |step| {
        peak.with_step_decay(1, 0.9).rate(step)
    });
    check("one_cycle", &mut |step| peak.with_one_cycle(21).rate(step));
    let mut plateau = Plateau::new(2.0, 0.5, 2)?;
    check("plateau", &mut |step| {
        let rate = plateau.rate();
        plateau.record((3 + step % 5 - step / 12) as f64);
        rate
    });
    Ok(())
}

#[test]
fn a_loss_scale_is_undone_and_halves_on_overflow() -> Result<()> {
    let (mut weights, mut scale) = (start(), LossScale::default());
    let mut step = |factor: f64| {
        let mut gradients = Gradients::new();
        let loss = gradients.accumulate(&mut weights, |it| {
            scale.scale(&flat(it)?.mul(factor)?.sum_all()?)
        })?;
        let used =
            f64::from(loss.item::<f32>()? / flat(&weights)?.sum_all()?.item::<f32>()?) / factor;
        let is_finite = scale.unscale(&mut gradients)?;
        Ok::<_, tensorjack::CoreError>((
            used.round(),
            is_finite,
            values(gradients.get("vector").unwrap())[0],
        ))
    };
    assert_eq!(step(2.0)?, (65536.0, true, 2.0));
    assert!(!step(1e36)?.1);
    assert_eq!(step(2.0)?, (32768.0, true, 2.0));
    Ok(())
}
