//! Nodes that run graphs.

use tensorjack::{Result, Tensor};

use super::Lowering::{self, Control};
use crate::ElementType::{Bool, F32, I64};
use crate::call::{Call, axis, required, typed};
use crate::host::HOST;
use crate::program::Block;
use crate::run::Frame;
use crate::value::{Array, Value};
use crate::{Port, Size};

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "If" => Control(|n, frame| {
            frame.block(
                body(
                    n,
                    if holds(n.value(0))? {
                        "then_branch"
                    } else {
                        "else_branch"
                    },
                )?,
                Vec::new(),
            )
        }),
        "Loop" => Control(repeat),
        "Scan" => Control(scan),
        "SequenceMap" => Control(map),
        _ => return None,
    })
}

fn body<'a>(n: &'a Call<'_>, name: &str) -> Result<&'a Block> {
    required(name, n.graph(name)?)
}

fn holds(condition: &Value) -> Result<bool> {
    Ok(condition.array()?.number()?.to_i64() != 0)
}

/// What each turn has given for the body's last outputs.
struct Gathered<'a> {
    declared: &'a [Option<Port>],
    turns: Vec<Vec<Array>>,
}

impl<'a> Gathered<'a> {
    /// The body's outputs after the first `carried`.
    fn after(carried: usize, body: &'a Block) -> Result<Self> {
        let count = body.outputs.len();
        ensure!(
            carried <= count,
            "its body has {count} outputs, and must have at least {carried}"
        );
        Ok(Self {
            declared: &body.declared[carried..],
            turns: vec![Vec::new(); count - carried],
        })
    }

    /// Takes its own from the end of `outputs`, and gives the rest.
    fn take(&mut self, mut outputs: Vec<Value>) -> Result<Vec<Value>> {
        let own = outputs.split_off(outputs.len() - self.turns.len());
        for (turns, value) in self.turns.iter_mut().zip(own) {
            turns.push(value.array()?.clone());
        }
        Ok(outputs)
    }

    fn stacked(&self, n: &Call<'_>, place: usize, dim: i64) -> Result<Value> {
        if !self.turns[place].is_empty() {
            return super::sequence::join(n, &self.turns[place], dim, true);
        }
        let port = self.declared[place].as_ref();
        let fixed = |size: &Size| {
            if let &Size::Fixed(size) = size {
                size
            } else {
                0
            }
        };
        let mut shape = Vec::from_iter(port.and_then(Port::shape).into_iter().flatten().map(fixed));
        shape.insert(axis(dim, shape.len() + 1)?, 0);
        let kind = port.map_or(F32, Port::element_type);
        typed(
            kind,
            &Tensor::zeros(shape, kind.carrier(n.device), n.device)?,
        )
    }
}

fn repeat(n: &Call<'_>, frame: &mut Frame<'_>) -> Result<Vec<Value>> {
    let (body, most) = (body(n, "body")?, n.number(0)?.map(|it| it.to_i64()));
    let first = if n.has(1) {
        n.value(1).clone()
    } else {
        Array::from_numbers(Bool, [true], &[], &HOST)?.into()
    };
    let mut carried = [&[first], n.inputs.get(2..).unwrap_or(&[])].concat();
    let mut gathered = Gathered::after(carried.len(), body)?;
    for turn in 0..most.unwrap_or(i64::MAX) {
        if !holds(&carried[0])? {
            break;
        }
        carried.insert(0, Array::from_numbers(I64, [turn], &[], &HOST)?.into());
        carried = gathered.take(frame.block(body, carried)?)?;
    }
    let stacks = (0..gathered.turns.len()).map(|place| gathered.stacked(n, place, 0));
    carried.into_iter().skip(1).map(Ok).chain(stacks).collect()
}

fn scan(n: &Call<'_>, frame: &mut Frame<'_>) -> Result<Vec<Value>> {
    let (body, scanned) = (body(n, "body")?, n.count("num_scan_inputs", None)?);
    ensure!(
        scanned <= n.inputs.len(),
        "it scans {scanned} of {} operands",
        n.inputs.len()
    );
    let states = n.inputs.len() - scanned;
    let listed = |name, place: usize| {
        n.ints(name)
            .map(|all| all.and_then(|it| it.get(place).copied()).unwrap_or(0))
    };
    let mut sources = Vec::new();
    for place in 0..scanned {
        let array = n.array(states + place)?;
        let dim = axis(listed("scan_input_axes", place)?, array.tensor.rank())?;
        sources.push((array, dim, listed("scan_input_directions", place)? != 0));
    }
    let len = sources[0].0.tensor.size(sources[0].1)?;
    ensure!(
        sources
            .iter()
            .all(|(array, dim, _)| array.tensor.shape()[*dim] == len),
        "what it scans differs in length"
    );
    let (mut carried, mut gathered) = (n.inputs[..states].to_vec(), Gathered::after(states, body)?);
    for turn in 0..len {
        for &(array, dim, is_reversed) in &sources {
            carried.push(
                Array {
                    tensor: array
                        .tensor
                        .select(dim, if is_reversed { len - 1 - turn } else { turn })?,
                    ..*array
                }
                .into(),
            );
        }
        carried = gathered.take(frame.block(body, carried)?)?;
    }
    for place in 0..gathered.turns.len() {
        if listed("scan_output_directions", place)? != 0 {
            gathered.turns[place].reverse();
        }
        carried.push(gathered.stacked(n, place, listed("scan_output_axes", place)?)?);
    }
    Ok(carried)
}

fn map(n: &Call<'_>, frame: &mut Frame<'_>) -> Result<Vec<Value>> {
    let body = body(n, "body")?;
    let mut gathered = Gathered::after(0, body)?;
    for turn in 0..n.value(0).arrays().len() {
        let inputs = n.inputs.iter().map(|value| match value {
            Value::Sequence(arrays) => arrays.get(turn).cloned().map_or(Value::Absent, Into::into),
            shared => shared.clone(),
        });
        gathered.take(frame.block(body, inputs.collect())?)?;
    }
    Ok(gathered.turns.into_iter().map(Value::Sequence).collect())
}
