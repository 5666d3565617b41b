//! Turning a waiting expression into one program and its arguments.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorjack::Result;

use super::program::{Pattern, Program, RUN, Slot, Step};
use super::{Expression, Function, Node, State, View};
use crate::device::{Arguments, Array, Gpu, Memory};
use crate::kernels::{Map, Rank};
use crate::numeric::size;

/// CUDA passes at most 4 KiB of arguments.
const MAX_PARAMETERS: usize = 768;
/// Every program starts with [`Step::OwnPositions`].
const OWN: Slot = Slot(0);

/// Computes `expression` into `target`.
pub(super) fn run(gpu: &Gpu, expression: &Expression, target: &Array) -> Result<()> {
    let mut plan = Plan::new(gpu, expression, target)?;
    let max_inputs = gpu.properties.hardware.max_bindings as usize - 1;
    if plan.inputs.len() > max_inputs || plan.parameters.len() > MAX_PARAMETERS {
        for operand in &expression.operands {
            operand.node.memory(gpu)?;
        }
        plan = Plan::new(gpu, expression, target)?;
    }

    let threads = expression.count.div_ceil(plan.run as usize);
    let mut arguments = Arguments::for_threads(threads);
    arguments.sizes([threads]);
    arguments.words(plan.parameters);
    for memory in plan.inputs.iter().chain([&target.memory]) {
        arguments.buffer(memory);
    }
    gpu.launch(
        Program {
            run: plan.run,
            steps: plan.steps,
        },
        arguments,
    )?;
    for node in plan.inlined {
        node.was_inlined.store(true, Relaxed);
    }
    Ok(())
}

/// Which elements of a node a thread wants.
#[derive(Clone, Copy, PartialEq)]
struct Positions {
    slot: Slot,
    pattern: Pattern,
}

struct Plan<'a> {
    gpu: &'a Gpu,
    /// The number of results.
    count: usize,
    /// Results for each thread.
    run: u32,
    steps: Vec<Step>,
    parameters: Vec<u32>,
    inputs: Vec<Arc<Memory>>,
    inlined: Vec<Arc<Node>>,
    /// Operands that already have a step, so that one used twice is computed once.
    planned: Vec<(View, Positions, Slot)>,
}

impl<'a> Plan<'a> {
    fn new(gpu: &'a Gpu, expression: &Expression, target: &Array) -> Result<Self> {
        let (count, place) = (expression.count, Map::of(&target.layout));
        // Only padding may follow a partly filled run.
        let ends_buffer =
            target.layout.is_dense() && count * target.dtype.size() == target.memory.bytes();
        let fills_runs =
            ends_buffer || (count.is_multiple_of(RUN as usize) && place.keeps_runs(RUN));
        let run = if Rank::is_worth_fitting(count) && fills_runs {
            RUN
        } else {
            1
        };
        let (steps, parameters, inputs, inlined, planned) = Default::default();
        let mut plan = Plan {
            gpu,
            count,
            run,
            steps,
            parameters,
            inputs,
            inlined,
            planned,
        };

        let pattern = if run == 1 {
            Pattern::Same
        } else {
            Pattern::Run
        };
        let own = Positions {
            slot: plan.add(Step::OwnPositions),
            pattern,
        };
        let value = plan.expression(expression, own)?;
        let at = if target.layout.is_dense() {
            own
        } else {
            plan.map(&place, own)
        };
        plan.add(Step::Store {
            value,
            at: at.slot,
            size: size(target.dtype),
        });
        Ok(plan)
    }

    fn add(&mut self, step: Step) -> Slot {
        self.steps.push(step);
        Slot(self.steps.len() - 1)
    }

    fn expression(&mut self, expression: &Expression, at: Positions) -> Result<Slot> {
        let Expression {
            function, constant, ..
        } = *expression;
        let mut operands = [None; 3];
        for (slot, view) in operands.iter_mut().zip(&expression.operands) {
            *slot = Some(self.operand(view, at)?);
        }
        match (function, operands[0]) {
            (Function::Copy, Some(slot)) => return Ok(slot),
            (Function::Iota | Function::Random, _) => operands[0] = Some(at.slot),
            _ => {}
        }
        if function.has_constant() {
            self.parameters
                .extend([constant as u32, (constant >> 32) as u32]);
        }
        Ok(self.add(Step::Apply { function, operands }))
    }

    fn operand(&mut self, view: &View, at: Positions) -> Result<Slot> {
        let is_same = |(other, other_at, _): &&(View, Positions, Slot)| {
            Arc::ptr_eq(&other.node, &view.node)
                && *other_at == at
                && (other.dtype, &other.layout) == (view.dtype, &view.layout)
        };
        if let Some(&(.., slot)) = self.planned.iter().find(is_same) {
            return Ok(slot);
        }
        let slot = match view.node.state() {
            State::Waiting(expression) if self.may_inline(view, &expression) => {
                let is_unmoved =
                    view.layout.is_dense() || matches!(expression.function, Function::Fill { .. });
                let at = if is_unmoved {
                    at
                } else {
                    self.map(&Map::of(&view.layout), at)
                };
                self.inlined.push(view.node.clone());
                self.expression(&expression, at)?
            }
            _ => {
                let memory = view.node.memory(self.gpu)?;
                // A small launch maps even a dense operand, once, so that one kernel serves any layout.
                let stays_general = at.slot == OWN && !Rank::is_worth_fitting(self.count);
                let at = if view.layout.is_dense() && !stays_general {
                    at
                } else {
                    self.map(&Map::of(&view.layout), at)
                };
                self.inputs.push(memory);
                self.add(Step::Load {
                    at: at.slot,
                    size: size(view.dtype),
                })
            }
        };
        self.planned.push((view.clone(), at, slot));
        Ok(slot)
    }

    fn may_inline(&self, view: &View, expression: &Expression) -> bool {
        if view.dtype.size() != expression.dtype.size() {
            return false;
        }
        // Under a broadcast, each copy of an element is computed anew.
        let repeats_much = Rank::is_worth_fitting(self.count) && self.count > 2 * expression.count;
        expression.is_free() || !(repeats_much || view.node.was_inlined.load(Relaxed))
    }

    fn map(&mut self, map: &Map, from: Positions) -> Positions {
        let pattern = match from.pattern {
            Pattern::Run if map.keeps_runs(RUN) => Pattern::Run,
            Pattern::Run if map.repeats_over_runs(RUN) => Pattern::Same,
            Pattern::Run => Pattern::Scattered,
            other => other,
        };
        let rank = Rank::fitting(map, self.count);
        self.parameters
            .extend(map.parameters(rank).chain([map.count() as u32 - 1]));
        Positions {
            slot: self.add(Step::Map {
                from: from.slot,
                rank,
                pattern,
            }),
            pattern,
        }
    }
}

impl Expression {
    /// Whether computing it costs less than loading it would.
    fn is_free(&self) -> bool {
        let is_cheap = matches!(
            self.function,
            Function::Fill { .. } | Function::Iota | Function::Copy | Function::Cast { .. }
        );
        let is_free =
            |view: &View| matches!(view.node.state(), State::Waiting(operand) if operand.is_free());
        is_cheap && self.operands.iter().all(is_free)
    }
}
