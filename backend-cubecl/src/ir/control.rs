//! Variables, branches and loops.
//!
//! Mesa's software driver ends every loop silently once a thread has made 65,535 iterations in
//! all. Kernels stay far below that by dividing long work among threads and launches.

use cubecl::ir::{
    Branch, If, Instruction, Loop, Operation, RangeLoop, Scope, Synchronization, Type, Variable,
};

use super::value::Term;
use super::{U32, Value, compute, issue, recording};

/// A value that branches and loops can change.
#[derive(Clone, Copy)]
pub(crate) struct Var(Variable);

impl Var {
    pub(crate) fn new(initial: Value) -> Var {
        let variable = recording(|r| {
            let variable = *r.block().create_local_restricted(initial.0.ty);
            r.builder.scope.add_local_mut(variable);
            Var(variable)
        });
        variable.set(initial);
        variable
    }

    pub(crate) fn get(self) -> Value {
        compute(self.0.ty, Operation::Copy(self.0))
    }

    pub(crate) fn set(self, value: Value) {
        debug_assert_eq!(self.0.ty, value.0.ty, "a variable keeps its type");
        issue(Instruction::new(Operation::Copy(value.0), self.0));
    }
}

fn block(body: impl FnOnce()) -> Scope {
    recording(|r| {
        let child = r.block().child();
        r.blocks.push(child);
    });
    body();
    recording(|r| r.blocks.pop()).expect("pushed above")
}

pub(crate) fn when(condition: Value, body: impl FnOnce()) {
    issue(Branch::If(Box::new(If {
        cond: condition.0,
        scope: block(body),
    })));
}

/// Runs `body` for `start`, `start + step` and so on, below `end`.
pub(crate) fn for_range(
    start: impl Term,
    end: impl Term,
    step: impl Term,
    body: impl FnOnce(Value),
) {
    let counter = recording(|r| *r.block().create_local_restricted(Type::scalar(U32)));
    issue(Branch::RangeLoop(Box::new(RangeLoop {
        i: counter,
        start: start.typed(U32).0,
        end: end.typed(U32).0,
        step: Some(step.typed(U32).0),
        inclusive: false,
        scope: block(|| body(Var(counter).get())),
    })));
}

pub(crate) fn while_true(condition: impl FnOnce() -> Value, body: impl FnOnce()) {
    let scope = block(|| {
        when(!condition(), || issue(Branch::Break));
        body();
    });
    issue(Branch::Loop(Box::new(Loop { scope })));
}

/// Waits for the whole workgroup. Every thread of it must get here.
pub(crate) fn barrier() {
    issue(Synchronization::SyncCube);
}
