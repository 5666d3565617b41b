//! Recurrent layers, with PyTorch's parameters and order of gates.

use tensorjack::op::RecurrentOp;
use tensorjack::{CoreError, Result, Tensor};

use super::layer::{check_size, in_layer};
use crate::settings::check_sizes;
use crate::{Builder, Dropout, Init, Parameter, ParameterValue, impl_module};

const GRU_GATES: usize = 3;

/// The sizes and settings of an [`Rnn`], a [`Gru`] or an [`Lstm`].
///
/// Inputs are `[batch, steps, inputs]`, outputs `[batch, steps, directions * hidden]`, and states
/// `[layers * directions, batch, hidden]`. A state that is not given starts at zero.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct RecurrentOptions {
    inputs: usize,
    hidden: usize,
    layers: usize,
    bidirectional: bool,
    bias: bool,
    dropout: f64,
}

impl RecurrentOptions {
    /// One layer in one direction, with biases.
    pub fn new(inputs: usize, hidden: usize) -> Self {
        Self {
            inputs,
            hidden,
            layers: 1,
            bidirectional: false,
            bias: true,
            dropout: 0.0,
        }
    }

    /// How many layers are stacked.
    pub fn with_layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Whether each layer also reads the steps backwards.
    pub fn with_bidirectional(self, bidirectional: bool) -> Self {
        Self {
            bidirectional,
            ..self
        }
    }

    /// Whether there are biases.
    pub fn with_bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// The probability of dropout between layers.
    pub fn with_dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    fn directions(self) -> usize {
        1 + usize::from(self.bidirectional)
    }
}

/// Gives the next states from the projections of the input and of the first state, and the states.
type Cell<'a, const STATES: usize> =
    &'a dyn Fn(&Tensor, &Tensor, &[Tensor; STATES]) -> Result<[Tensor; STATES]>;

/// Runs every step in one op: from the projected inputs, the state's weight and the states, which it
/// updates, to the outputs.
type Fused<const STATES: usize> = fn(&Tensor, &Tensor, &mut [Tensor; STATES]) -> Result<Tensor>;

/// One direction of one layer. Each list is for the input, and then for the state.
#[derive(Debug, Clone)]
struct Direction {
    weights: Vec<Parameter>,
    biases: Vec<Parameter>,
    /// Whether the cell only adds its two projections, so that one bias can stand for both.
    sums_projections: bool,
}
impl_module!(Direction { weights, biases });

impl Direction {
    fn run<const STATES: usize>(
        &self,
        x: &Tensor,
        states: &mut [Tensor; STATES],
        backwards: bool,
        fused: Option<Fused<STATES>>,
        cell: Cell<'_, STATES>,
    ) -> Result<Tensor> {
        let biases = self.biases.iter().map(|it| it.like(x));
        let mut biases = biases.collect::<Result<Vec<_>>>()?;
        if let (true, [first, second]) = (self.sums_projections, &*biases) {
            biases = vec![first.add(second)?];
        }
        let projected = x.linear(&self.weights[0], biases.first())?;
        // The op takes a plain weight, and repays itself over several steps.
        if let (Some(fused), ParameterValue::Dense(weight)) = (fused, self.weights[1].value())
            && weight.dtype() == x.dtype()
            && x.size(0)? > 1
        {
            let turned = |x: Tensor| if backwards { x.flip([0]) } else { Ok(x) };
            return turned(fused(&turned(projected)?, weight, states)?);
        }
        let steps = (0..x.size(0)?).map(|step| projected.select(0, step));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        let count = steps.len();
        for done in 0..count {
            let step = &mut steps[if backwards { count - 1 - done } else { done }];
            *states = cell(
                step,
                &states[0].linear(&self.weights[1], biases.get(1))?,
                states,
            )?;
            *step = states[0].clone();
        }
        Tensor::stack(&steps, 0)
    }
}

#[derive(Debug, Clone)]
struct Stack {
    path: String,
    directions: Vec<Direction>,
    dropout: Dropout,
    options: RecurrentOptions,
}
impl_module!(Stack {
    directions,
    dropout
});

impl Stack {
    fn new(builder: &Builder, options: RecurrentOptions, gates: usize) -> Result<Self> {
        let RecurrentOptions {
            inputs,
            hidden,
            layers,
            ..
        } = options;
        check_sizes(&[("inputs", inputs), ("hidden", hidden), ("layers", layers)])
            .map_err(CoreError::invalid_config)?;
        let (rows, init, sides) = (
            gates * hidden,
            Init::for_fan_in(hidden),
            options.directions(),
        );
        let direction = |index: usize| {
            let (layer, side) = (index / sides, ["", "_reverse"][index % sides]);
            let inputs = if layer == 0 { inputs } else { sides * hidden };
            let weight = |(of, columns)| {
                builder.matrix(
                    &format!("weight_{of}_l{layer}{side}"),
                    [rows, columns],
                    init,
                )
            };
            let bias = |of| builder.parameter(&format!("bias_{of}_l{layer}{side}"), [rows], init);
            Ok(Direction {
                sums_projections: gates != GRU_GATES,
                weights: [("ih", inputs), ("hh", hidden)]
                    .into_iter()
                    .map(weight)
                    .collect::<Result<_>>()?,
                biases: ["ih", "hh"]
                    .into_iter()
                    .filter(|_| options.bias)
                    .map(bias)
                    .collect::<Result<_>>()?,
            })
        };
        Ok(Self {
            path: builder.path().into(),
            directions: (0..layers * sides).map(direction).collect::<Result<_>>()?,
            dropout: Dropout::new(builder, options.dropout)?,
            options,
        })
    }

    fn run<const STATES: usize>(
        &self,
        x: &Tensor,
        first: Option<[&Tensor; STATES]>,
        fused: Option<Fused<STATES>>,
        cell: Cell<'_, STATES>,
    ) -> Result<(Tensor, [Tensor; STATES])> {
        in_layer(&self.path, || {
            check_size(x, -1, self.options.inputs)?;
            let [batch, steps, _] = x.sizes()?;
            let shape = [self.directions.len(), batch, self.options.hidden];
            let zeros = Tensor::zeros(shape, x.dtype(), x.device())?;
            let first = first.unwrap_or([&zeros; STATES]);
            if steps == 0 || first.iter().any(|it| it.shape() != shape) {
                let given = first.map(Tensor::shape);
                return Err(CoreError::dim_mismatch(format!(
                    "expected some steps and states of {shape:?}, got {steps} steps and {given:?}"
                )));
            }
            // With the steps first, each one is contiguous.
            let (mut x, mut last, sides) = (
                x.transpose(0, 1)?.contiguous()?,
                Vec::new(),
                self.options.directions(),
            );
            for (layer, directions) in self.directions.chunks(sides).enumerate() {
                let input = if layer == 0 {
                    x
                } else {
                    self.dropout.mask(&x)?
                };
                let mut outputs = Vec::new();
                for (side, direction) in directions.iter().enumerate() {
                    let mut states = each(|state| first[state].select(0, layer * sides + side))?;
                    outputs.push(direction.run(&input, &mut states, side == 1, fused, cell)?);
                    last.push(states);
                }
                x = match outputs.len() {
                    1 => outputs.swap_remove(0),
                    _ => Tensor::cat(&outputs, 2)?,
                };
            }
            let last =
                each(|state| Tensor::stack(&Vec::from_iter(last.iter().map(|it| &it[state])), 0))?;
            Ok((x.transpose(0, 1)?.contiguous()?.observe(&self.path)?, last))
        })
    }
}

fn each<const N: usize>(make: impl Fn(usize) -> Result<Tensor>) -> Result<[Tensor; N]> {
    let all = (0..N).map(make).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| all[index].clone()))
}

fn gates<const N: usize>(x: &Tensor) -> Result<[Tensor; N]> {
    let width = x.size(1)? / N;
    each(|index| x.narrow(1, index * width, width))
}

/// Elman's recurrent net. [`RecurrentOptions`] gives the shapes.
#[derive(Debug, Clone)]
pub struct Rnn {
    stack: Stack,
    activation: fn(&Tensor) -> Result<Tensor>,
}
impl_module!(Rnn { stack });

impl Rnn {
    /// A net with the parameters `weight_ih_l0` and so on. PyTorch's default is `Tensor::tanh`.
    pub fn new(
        builder: &Builder,
        options: RecurrentOptions,
        activation: fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        Stack::new(builder, options, 1).map(|stack| Self { stack, activation })
    }

    /// The last layer's output at each step, and the last state.
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (output, [state]) =
            self.stack
                .run(x, state.map(|it| [it]), None, &|input, own, _| {
                    Ok([(self.activation)(&input.add(own)?)?])
                })?;
        Ok((output, state))
    }
}

/// Gated recurrent units. [`RecurrentOptions`] gives the shapes.
#[derive(Debug, Clone)]
pub struct Gru {
    stack: Stack,
}
impl_module!(Gru { stack });

impl Gru {
    /// A net with the parameters `weight_ih_l0` and so on.
    pub fn new(builder: &Builder, options: RecurrentOptions) -> Result<Self> {
        Stack::new(builder, options, GRU_GATES).map(|stack| Self { stack })
    }

    /// The last layer's output at each step, and the last state.
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (output, [state]) =
            self.stack
                .run(x, state.map(|it| [it]), None, &|input, own, [state]| {
                    let (input, own) = (gates::<GRU_GATES>(input)?, gates::<GRU_GATES>(own)?);
                    let [reset, update] = each(|gate| input[gate].add(&own[gate])?.sigmoid())?;
                    let new = reset.mul(&own[2])?.add(&input[2])?.tanh()?;
                    Ok([state.sub(&new)?.mul(&update)?.add(&new)?])
                })?;
        Ok((output, state))
    }
}

/// Long short-term memory. [`RecurrentOptions`] gives the shapes.
#[derive(Debug, Clone)]
pub struct Lstm {
    stack: Stack,
}
impl_module!(Lstm { stack });

impl Lstm {
    /// A net with the parameters `weight_ih_l0` and so on.
    pub fn new(builder: &Builder, options: RecurrentOptions) -> Result<Self> {
        Stack::new(builder, options, 4).map(|stack| Self { stack })
    }

    /// The last layer's output at each step, and the last hidden state and cell state.
    pub fn forward(
        &self,
        x: &Tensor,
        states: Option<[&Tensor; 2]>,
    ) -> Result<(Tensor, [Tensor; 2])> {
        self.stack
            .run(x, states, Some(fused_lstm), &|input, own, [_, cell]| {
                let [input, forget, new, output] = gates(&input.add(own)?)?;
                let cell = forget
                    .sigmoid()?
                    .mul(cell)?
                    .add(&input.sigmoid()?.mul(&new.tanh()?)?)?;
                Ok([output.sigmoid()?.mul(&cell.tanh()?)?, cell])
            })
    }
}

fn fused_lstm(x: &Tensor, weight: &Tensor, [hidden, cell]: &mut [Tensor; 2]) -> Result<Tensor> {
    let (op, steps) = (RecurrentOp::Lstm.into(), x.size(0)?);
    let all = Tensor::apply(&op, &[x, weight, hidden, cell], x.device())?;
    (*hidden, *cell) = (all[0].select(0, steps)?, all[1].select(0, steps)?);
    all[0].narrow(0, 1, steps)
}
