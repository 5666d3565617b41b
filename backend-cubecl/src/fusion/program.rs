//! The kernel for a chain of elementwise ops.

use super::Function;
use crate::device::Kernel;
use crate::ir::{Input, Output, Value, parameter, parameters, thread_index, when};
use crate::kernels::{MapParameters, Rank};

/// The results for each thread in a large launch, so that it moves whole vectors.
pub(super) const RUN: u32 = 4;

/// The result of an earlier step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Slot(pub(super) usize);

/// How the positions that one thread wants lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Pattern {
    /// Side by side, from a multiple of [`RUN`].
    Run,
    /// All at one place.
    Same,
    Scattered,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Step {
    /// The positions of this thread's results.
    OwnPositions,
    /// Takes positions in a view to positions in what it views.
    Map {
        from: Slot,
        rank: Rank,
        pattern: Pattern,
    },
    Load {
        at: Slot,
        size: u32,
    },
    Apply {
        function: Function,
        operands: [Option<Slot>; 3],
    },
    Store {
        value: Slot,
        at: Slot,
        size: u32,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Program {
    pub(super) run: u32,
    pub(super) steps: Vec<Step>,
}

/// What a step gives one thread: a value for each of its results, or one that they all share.
struct Values {
    each: Vec<Value>,
    is_run: bool,
}

impl Values {
    fn run_from(first: Value) -> Values {
        Values {
            each: (0..RUN).map(|i| first + i).collect(),
            is_run: true,
        }
    }

    fn any(each: impl IntoIterator<Item = Value>) -> Values {
        Values {
            each: each.into_iter().collect(),
            is_run: false,
        }
    }

    fn get(&self, i: usize) -> Value {
        self.each[i % self.each.len()]
    }
}

impl Kernel for Program {
    const NAME: &'static str = "elementwise";

    fn write(&self) {
        let thread = thread_index();
        when(thread.lt(parameter()), || {
            let mut results = Vec::new();
            for step in &self.steps {
                let values = self.step(*step, thread, &results);
                results.push(values);
            }
        });
    }
}

impl Program {
    fn step(&self, step: Step, thread: Value, earlier: &[Values]) -> Values {
        match step {
            Step::OwnPositions if self.run == 1 => Values::any([thread]),
            Step::OwnPositions => Values::run_from(thread * RUN),
            Step::Map {
                from,
                rank,
                pattern,
            } => {
                let (from, map, last) = (&earlier[from.0], MapParameters::new(rank), parameter());
                match pattern {
                    Pattern::Run => Values::run_from(map.apply(from.get(0))),
                    Pattern::Same => Values::any([map.apply(from.get(0))]),
                    // The last run may pass the end.
                    Pattern::Scattered => {
                        Values::any(from.each.iter().map(|at| map.apply(at.min(last))))
                    }
                }
            }
            Step::Load { at, size } => match &earlier[at.0] {
                at if at.is_run => Values::any(Input::in_runs(size, RUN).load_run(at.get(0))),
                at => {
                    let input = Input::new(size);
                    Values::any(at.each.iter().map(|&at| input.load(at)))
                }
            },
            Step::Apply { function, operands } => {
                let operands: Vec<_> = operands
                    .iter()
                    .flatten()
                    .map(|slot| &earlier[slot.0])
                    .collect();
                let constant = function.has_constant().then(parameters::<2>);
                if let (Function::Random, Some(seed)) = (function, constant)
                    && operands[0].is_run
                {
                    return Values::any(super::function::philox(operands[0].get(0) / 4, seed));
                }
                let count = operands
                    .iter()
                    .map(|values| values.each.len())
                    .max()
                    .unwrap_or(1);
                Values::any((0..count).map(|i| {
                    let bits = operands
                        .iter()
                        .map(|values| values.get(i))
                        .chain(constant.into_iter().flatten());
                    function.apply(&bits.collect::<Vec<_>>())
                }))
            }
            Step::Store { value, at, size } => {
                let run: Vec<_> = (0..self.run as usize)
                    .map(|i| earlier[value.0].get(i))
                    .collect();
                Output::in_runs(size, self.run).store_run(earlier[at.0].get(0), &run);
                Values::any([])
            }
        }
    }
}
