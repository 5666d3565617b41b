//! The interpreter. It runs a node at a time, on real tensors or on a recording's stand-ins.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use tensorjack::{CoreError, Device, Result, Tensor};
use tensorjack_nn::Parameter;

use crate::call::{Call, invalid};
use crate::host::{self, HOST};
use crate::ops::Lowering;
use crate::program::{Block, Id, Node, Program, Source};
use crate::value::{Array, Value};

/// What a node has made of constants alone, by its number. It holds until a parameter changes.
#[derive(Default)]
pub struct Memo(Mutex<HashMap<(usize, Memoized), Vec<Value>>>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Memoized {
    Results,
    Weights,
}

impl Memo {
    pub fn get(
        &self,
        node: &Node,
        what: Memoized,
        make: impl FnOnce() -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let (key, known) = ((node.number, what), || {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        });
        let found = known().get(&key).cloned();
        found.map_or_else(
            || make().inspect(|made| drop(known().insert(key, made.clone()))),
            Ok,
        )
    }
}

/// What stays the same through a run.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub program: &'a Program,
    pub parameters: &'a [Parameter],
    pub device: &'a Device,
    /// None while parameters are tracked or values may be replaced.
    pub memo: Option<&'a Memo>,
    /// An input that carries a capture.
    pub watched: Option<&'a Tensor>,
    /// How many runs came before, for the random ops.
    pub run: u64,
}

pub struct Frame<'a> {
    pub setting: Setting<'a>,
    values: Vec<Option<Value>>,
    /// How many nodes have run, so that a random op draws anew on each turn of a loop.
    steps: u64,
}

/// Runs the main graph, and gives its outputs on the model's device.
pub fn run(setting: Setting<'_>, inputs: Vec<Array>) -> Result<Vec<Tensor>> {
    let program = setting.program;
    let mut frame = Frame {
        setting,
        values: vec![None; program.slots.len()],
        steps: 0,
    };
    let outputs = frame.block(&program.main, inputs.into_iter().map(Into::into).collect())?;
    let checked = outputs
        .iter()
        .zip(program.main.declared.iter().flatten())
        .map(|(value, port)| {
            let array = value
                .array()
                .ok()
                .filter(|it| it.kind == port.element_type());
            let wrong = || {
                CoreError::invalid_config(format!(
                    "the model declares the output {port}, and makes {value:?}"
                ))
            };
            array.ok_or_else(wrong)?.on(setting.device)
        });
    checked.collect()
}

impl Frame<'_> {
    pub fn block(&mut self, block: &Block, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let (wanted, given) = (block.inputs.len(), inputs.len());
        ensure!(
            wanted == given,
            "its body takes {wanted} inputs, and gets {given}"
        );
        block
            .inputs
            .iter()
            .zip(inputs)
            .for_each(|(&id, value)| self.values[id] = Some(value));
        for node in &block.nodes {
            let results = self.node(node).map_err(|error| in_node(error, node))?;
            for (id, value) in node
                .outputs
                .iter()
                .zip(results)
                .filter_map(|(id, value)| Some(((*id)?, value)))
            {
                let is_main = std::ptr::eq(block, &self.setting.program.main);
                self.values[id] = Some(if is_main {
                    self.observed(id, value)?
                } else {
                    value
                });
            }
            node.frees.iter().for_each(|&id| self.values[id] = None);
        }
        block.outputs.iter().map(|&id| self.value(id)).collect()
    }

    fn value(&self, id: Id) -> Result<Value> {
        let slot = &self.setting.program.slots[id];
        match slot.source {
            Source::Constant(ref array) => Ok(array.clone().into()),
            Source::Parameter(place, kind) => {
                Ok(Array::new(kind, self.setting.parameters[place].tensor()?)?.into())
            }
            Source::Computed => self.values[id]
                .clone()
                .ok_or_else(|| invalid(format!("nothing makes the value {:?}", slot.name))),
        }
    }

    fn node(&mut self, node: &Node) -> Result<Vec<Value>> {
        let inputs = node
            .inputs
            .iter()
            .map(|id| id.map_or(Ok(Value::Absent), |id| self.value(id)));
        let (inputs, setting) = (inputs.collect::<Result<Vec<_>>>()?, self.setting);
        self.steps += 1;
        let call = Call {
            node,
            inputs: &inputs,
            device: setting.device,
            setting,
            seed: setting.run << 32 ^ self.steps,
        };
        let results = match (node.operator.lowering, setting.memo) {
            (Lowering::Control(run), _) => run(&call, self),
            (_, Some(memo)) if node.is_constant => {
                memo.get(node, Memoized::Results, || lower(call))
            }
            _ => lower(call),
        }?;
        let needed = node
            .outputs
            .iter()
            .rposition(Option::is_some)
            .map_or(0, |last| last + 1);
        ensure!(
            needed <= results.len(),
            "it has {needed} results, and {} are supported",
            results.len()
        );
        Ok(results)
    }

    fn observed(&self, id: Id, value: Value) -> Result<Value> {
        let path = &self.setting.program.slots[id].name;
        let (Some(watched), Value::Array(array)) = (
            self.setting.watched.filter(|it| it.is_observed(path)),
            &value,
        ) else {
            return Ok(value);
        };
        let tensor = array
            .on(self.setting.device)?
            .to_device(watched.device())?
            .observe(path)?;
        // A size is of more use on the host than any replacement for it.
        Ok(if array.is_on_host() && !array.kind.is_float() {
            value
        } else {
            Array { tensor, ..*array }.into()
        })
    }
}

/// On the host where that can be done, and else on the device.
fn lower(call: Call<'_>) -> Result<Vec<Value>> {
    let lowering = call.node.operator.lowering;
    if call
        .inputs
        .iter()
        .flat_map(Value::arrays)
        .all(Array::is_on_host)
    {
        let is_small = |array: &Array| array.tensor.spec().byte_len() <= host::MAX_BYTES;
        let setting = Setting {
            memo: None,
            ..call.setting
        };
        match lowering.apply(&Call {
            device: &HOST,
            setting,
            ..call
        }) {
            Ok(results) if results.iter().flat_map(Value::arrays).all(is_small) => {
                return Ok(results);
            }
            Ok(_) | Err(CoreError::NotImplemented { .. } | CoreError::BufferTooLarge { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    lowering.apply(&call)
}

fn in_node(mut error: CoreError, node: &Node) -> CoreError {
    let place = format!("{} node {:?}", node.op_type, node.name);
    match &mut error {
        CoreError::InvalidArgument { op, .. }
        | CoreError::IndexOutOfRange { op, .. }
        | CoreError::Unsupported { op, .. }
        | CoreError::BufferTooLarge { op, .. } => {
            *op = if op.is_empty() {
                place
            } else {
                format!("{place}: {op}")
            }
        }
        CoreError::DimMismatch { message, .. }
        | CoreError::InvalidConfig { message, .. }
        | CoreError::OutOfMemory { message, .. }
        | CoreError::NotImplemented {
            feature: message, ..
        } => *message += &format!(" (in {place})"),
        _ => {}
    }
    error
}
