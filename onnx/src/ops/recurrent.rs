//! RNN, GRU and LSTM.

use tensorjack::{Result, Tensor};

use super::Lowering::{self, Many};
use super::activation::{hard_sigmoid, softsign, thresholded};
use super::index::reversed;
use super::{plus, wide};
use crate::call::{Call, invalid};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(Many(match name {
        "RNN" => |n| {
            run(n, &["Tanh"], |cell, x, states| {
                Ok(vec![cell.activate(0, &x.add(&cell.recur(&states[0])?)?)?])
            })
        },
        "GRU" => |n| run(n, &["Sigmoid", "Tanh"], gru),
        "LSTM" => |n| run(n, &["Sigmoid", "Tanh", "Tanh"], lstm),
        _ => return None,
    }))
}

type Activation = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

/// One direction's weights.
struct Cell<'a> {
    n: &'a Call<'a>,
    weight: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<Vec<Tensor>>,
    activations: &'a [Activation],
}

impl Cell<'_> {
    fn recur(&self, hidden: &Tensor) -> Result<Tensor> {
        hidden.linear(&self.weight, self.bias.as_ref())
    }

    fn activate(&self, which: usize, x: &Tensor) -> Result<Tensor> {
        self.activations[which](
            &self
                .n
                .float("clip")?
                .map_or(Ok(x.clone()), |most| x.clamp(-most, most))?,
        )
    }
}

fn parts(x: &Tensor, count: usize, dim: usize) -> Result<Vec<Tensor>> {
    x.split(vec![x.size(dim)? / count; count], dim)
}

fn gru(cell: &Cell<'_>, x: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
    let (hidden, x, own) = (
        &states[0],
        parts(x, 3, 1)?,
        parts(&cell.recur(&states[0])?, 3, 1)?,
    );
    let (update, reset) = (
        cell.activate(0, &x[0].add(&own[0])?)?,
        cell.activate(0, &x[1].add(&own[1])?)?,
    );
    let recurred = match cell.n.flag("linear_before_reset", false)? {
        true => reset.mul(&own[2])?,
        false => {
            let bias = cell
                .bias
                .as_ref()
                .map(|bias| parts(bias, 3, 0))
                .transpose()?;
            reset.mul(hidden)?.linear(
                &parts(&cell.weight, 3, 0)?[2],
                bias.as_ref().map(|it| &it[2]),
            )?
        }
    };
    Ok(vec![
        cell.activate(1, &x[2].add(&recurred)?)?
            .lerp(hidden, &update)?,
    ])
}

/// The gates are the input, the output, the forget gate and the new value.
fn lstm(cell: &Cell<'_>, x: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
    let sums = parts(&x.add(&cell.recur(&states[0])?)?, 4, 1)?;
    let gate = |which: usize, memory: &Tensor| {
        let peeped = cell
            .peepholes
            .as_ref()
            .map(|it| it[which].mul(memory))
            .transpose()?;
        cell.activate(0, &plus(sums[which].clone(), peeped)?)
    };
    let input = gate(0, &states[1])?;
    let forget = if cell.n.flag("input_forget", false)? {
        input.neg()?.add(1)
    } else {
        gate(2, &states[1])
    }?;
    let memory = forget
        .mul(&states[1])?
        .add(&input.mul(&cell.activate(1, &sums[3])?)?)?;
    Ok(vec![
        gate(1, &memory)?.mul(&cell.activations[2](&memory)?)?,
        memory,
    ])
}

/// Each takes the next alpha and beta, if it has any.
fn activations(n: &Call<'_>, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let names = n
        .texts("activations")?
        .map_or(defaults.repeat(directions), |it| {
            it.iter().map(|it| &**it).collect()
        });
    ensure!(
        names.len() >= defaults.len() * directions,
        "it has too few activations"
    );
    let (mut alphas, mut betas) = (
        n.floats("activation_alpha")?.into_iter().flatten(),
        n.floats("activation_beta")?.into_iter().flatten(),
    );
    let activation = |name: &str| -> Result<Activation> {
        let (mut alpha, mut beta) = (
            |or| alphas.next().map_or(or, |&it| it),
            |or| betas.next().map_or(or, |&it| it),
        );
        let with = |alpha: f64, beta: f64, op: fn(&Tensor, f64, f64) -> Result<Tensor>| {
            Box::new(move |x: &Tensor| op(x, alpha, beta))
        };
        Ok(match &*name.to_lowercase() {
            "relu" => Box::new(Tensor::relu),
            "tanh" => Box::new(Tensor::tanh),
            "sigmoid" => Box::new(Tensor::sigmoid),
            "softsign" => Box::new(softsign),
            "softplus" => Box::new(Tensor::softplus),
            "affine" => with(alpha(1.0), beta(0.0), |x, alpha, beta| {
                x.mul(alpha)?.add(beta)
            }),
            "scaledtanh" => with(alpha(1.0), beta(1.0), |x, alpha, beta| {
                x.mul(beta)?.tanh()?.mul(alpha)
            }),
            "hardsigmoid" => with(alpha(0.2), beta(0.5), hard_sigmoid),
            "leakyrelu" => with(alpha(0.01), 0.0, |x, alpha, _| x.leaky_relu(alpha)),
            "thresholdedrelu" => with(alpha(1.0), 0.0, |x, alpha, _| thresholded(x, alpha)),
            "elu" => with(alpha(1.0), 0.0, |x, alpha, _| x.elu(alpha)),
            _ => return Err(invalid(format!("there is no activation {name:?}"))),
        })
    };
    names.into_iter().map(activation).collect()
}

type Step = fn(&Cell<'_>, &Tensor, &[Tensor]) -> Result<Vec<Tensor>>;

/// Within this, the steps come first and then the batch.
fn run(n: &Call<'_>, defaults: &[&str], step: Step) -> Result<Vec<Value>> {
    let batch_is_first = n.flag("layout", false)?;
    let turn = |x: Tensor| {
        if batch_is_first {
            x.transpose(0, 1)
        } else {
            Ok(x)
        }
    };
    let directions = n.choice(
        "direction",
        &[
            ("forward", &[false][..]),
            ("reverse", &[true]),
            ("bidirectional", &[false, true]),
        ],
    )?;
    let (x, lens, activations) = (
        turn(wide(&n.x(0)?)?)?,
        n.optional(4)?,
        activations(n, defaults, directions.len())?,
    );
    let ([steps, batch, _], width, state_count) = (
        x.sizes()?,
        n.x(2)?.sizes::<3>()?[2],
        if defaults.len() == 3 { 2 } else { 1 },
    );
    ensure!(steps > 0, "it has no steps");
    let (mut outputs, mut last) = (Vec::new(), vec![Vec::new(); state_count]);
    for (side, &is_reversed) in directions.iter().enumerate() {
        let own = |x: Tensor| wide(&x.select(0, side)?);
        let cut = |place, count| {
            n.optional(place)?
                .map(|it| parts(&own(it)?, count, 0))
                .transpose()
        };
        let ordered = |x: Tensor| match &lens {
            _ if !is_reversed => Ok(x),
            Some(lens) => reversed(&x, lens, [0, 1]),
            None => x.flip([0]),
        };
        let biases = cut(3, 2)?;
        let cell = Cell {
            n,
            weight: own(n.x(2)?)?,
            bias: biases.as_ref().map(|it| it[1].clone()),
            peepholes: cut(7, 3)?,
            activations: &activations[side * defaults.len()..],
        };
        let projected =
            ordered(x.clone())?.linear(&own(n.x(1)?)?, biases.as_ref().map(|it| &it[0]))?;
        let first = |place| {
            n.optional(place)?.map_or_else(
                || Tensor::zeros([batch, width], x.dtype(), n.device),
                |it| own(turn(it)?),
            )
        };
        let (mut states, mut seen) = (
            (5..5 + state_count)
                .map(first)
                .collect::<Result<Vec<_>>>()?,
            Vec::new(),
        );
        for at in 0..steps {
            let next = step(&cell, &projected.select(0, at)?, &states)?;
            let Some(is_over) = lens
                .as_ref()
                .map(|lens| lens.le(at)?.unsqueeze(1))
                .transpose()?
            else {
                seen.push(next[0].clone());
                states = next;
                continue;
            };
            seen.push(next[0].masked_fill(&is_over, 0)?);
            states = states
                .iter()
                .zip(&next)
                .map(|(old, new)| is_over.where_cond(old, new))
                .collect::<Result<_>>()?;
        }
        outputs.push(ordered(Tensor::stack(&seen, 0)?)?);
        last.iter_mut()
            .zip(states)
            .for_each(|(all, state)| all.push(state));
    }
    let y = Tensor::stack(&outputs, 1)?;
    let states = last.iter().map(|states| turn(Tensor::stack(states, 0)?));
    n.like(
        0,
        [if batch_is_first {
            y.permute([2, 0, 1, 3])
        } else {
            Ok(y)
        }]
        .into_iter()
        .chain(states)
        .collect::<Result<Vec<_>>>()?,
    )
}
