//! Turning a waiting expression into one program and its arguments.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tensorjack::{Layout, Result};

use super::program::{Elementwise, Fused, OWN, Pattern, Program, RUN, Slot, Step};
use super::{Expression, Function, Node, State, View};
use crate::device::{Arguments, Array, Gpu, MAX_ELEMENTS, Memory, lock};
use crate::kernels::{Map, Producer, Rank};
use crate::numeric::size;

/// CUDA passes at most 4 KiB of arguments, which a producer shares with its epilogue and with up to
/// five prologues.
const MAX_PARAMETERS: usize = 768;
const MAX_EPILOGUE_PARAMETERS: usize = 192;
const MAX_PROLOGUE_PARAMETERS: usize = 64;
const MAX_PROLOGUE_BUFFERS: usize = 6;
const MAX_PROLOGUES: usize = 5;

/// Computes `expression` into `target`, in the epilogue of the producers under it if it can.
pub(super) fn run(gpu: &Gpu, expression: &Expression, target: &Array) -> Result<()> {
    let plan = loop {
        let plan = Plan::storing(gpu, expression, target)?;
        // Planning one operand may have computed a producer that an earlier one counted on.
        let is_stale = |it: &Hosted| matches!(it.node.state(), State::Stored(_));
        if plan.hosted.iter().any(is_stale) {
            continue;
        }
        if plan.fits() {
            break plan;
        }
        drop(plan);
        for operand in &expression.operands {
            operand.node.memory(gpu)?;
        }
        break Plan::storing(gpu, expression, target)?;
    };

    let fused = plan.fused();
    if plan.hosted.is_empty() {
        let run = if fills_runs(expression, target) {
            RUN
        } else {
            1
        };
        let threads = fused.count.div_ceil(run as usize);
        let mut arguments = Arguments::for_threads(threads);
        arguments.sizes([threads]);
        let program = fused.add_to(&mut arguments);
        gpu.launch(Elementwise { program, run }, arguments)?;
    } else {
        let producers: Vec<_> = plan.hosted.iter().map(|it| &*it.producer).collect();
        Producer::launch_together(gpu, &producers, &fused)?;
    }
    plan.commit();
    Ok(())
}

/// The program that gives the elements of `node`, unless it has too many arguments to be a prologue.
pub(super) fn prologue(gpu: &Gpu, node: &Node, expression: &Expression) -> Result<Option<Fused>> {
    let mut plan = Plan::new(gpu, expression.count, Vec::new());
    plan.is_part = true;
    let value = plan.expression(expression, Positions::own(false))?;
    if value.0 + 1 != plan.steps.len() {
        plan.add(Step::Apply {
            function: Function::Copy,
            operands: [Some(value), None, None, None],
        });
    }
    let fits = plan.buffers.len()
        <= MAX_PROLOGUE_BUFFERS.min(gpu.max_buffers().saturating_sub(1) / MAX_PROLOGUES)
        && plan.parameters.len() <= MAX_PROLOGUE_PARAMETERS;
    Ok(fits.then(|| {
        let fused = plan.fused();
        node.was_inlined.store(true, Relaxed);
        plan.commit();
        fused
    }))
}

fn fills_runs(expression: &Expression, target: &Array) -> bool {
    let count = expression.count;
    // Only padding may follow a partly filled run.
    let ends_buffer =
        target.layout.is_dense() && count * target.dtype.size() == target.memory.bytes();
    let has_whole_runs =
        count.is_multiple_of(RUN as usize) && Map::of(&target.layout).keeps_runs(RUN);
    expression.function.is_elementwise()
        && Rank::is_worth_fitting(count)
        && (ends_buffer || has_whole_runs)
}

/// The nodes that nothing but `expression` can reach, and that therefore die with it.
fn private_nodes(expression: &Expression) -> Vec<*const Node> {
    fn visit(expression: &Expression, met: &mut Vec<*const Node>, private: &mut Vec<*const Node>) {
        for View { node, .. } in &expression.operands {
            let address = Arc::as_ptr(node);
            met.push(address);
            if met.iter().filter(|&&it| it == address).count() == Arc::strong_count(node) {
                private.push(address);
                if let State::Waiting(operand) = node.state() {
                    visit(&operand, met, private);
                }
            }
        }
    }
    let mut private = Vec::new();
    visit(expression, &mut Vec::new(), &mut private);
    private
}

/// The first and the second elements of the pairs that a rotary embedding turns.
fn halves(layout: &Layout, interleaved: bool) -> [Layout; 2] {
    let mut dims: Vec<_> = layout.dims().collect();
    let (width, stride) = dims.pop().unwrap_or_default();
    let (step, gap) = if interleaved { (2, 1) } else { (1, width / 2) };
    dims.push((width / 2, step * stride));
    [0, gap].map(|first| Layout::strided(dims.iter().copied(), layout.offset() + first * stride))
}

/// Which elements of a node a thread wants.
#[derive(Clone, Copy, PartialEq)]
struct Positions {
    slot: Slot,
    /// Whether the threads together want each element exactly once.
    covers: bool,
}

impl Positions {
    fn own(covers: bool) -> Positions {
        Positions { slot: OWN, covers }
    }
}

/// A producer whose kernel runs the program.
struct Hosted {
    node: Arc<Node>,
    producer: Arc<Producer>,
    /// The positions and the results of each half that has used it.
    uses: [Option<(Slot, Slot)>; 2],
    /// Where its own results go too, if anything else may want them, and the step that stores them.
    copy: Option<(Arc<Memory>, Slot)>,
}

struct Plan<'a> {
    gpu: &'a Gpu,
    /// The number of positions.
    count: usize,
    /// Whether the program is a part of another kernel, whose inner loops it must not slow.
    is_part: bool,
    /// Which half of a rotary embedding's pairs is being planned.
    half: usize,
    private: Vec<*const Node>,
    steps: Vec<Step>,
    parameters: Vec<u32>,
    buffers: Vec<Arc<Memory>>,
    inlined: Vec<Arc<Node>>,
    hosted: Vec<Hosted>,
    /// Operands that already have a step, so that one used twice is computed once.
    planned: Vec<(View, Positions, Slot)>,
}

impl<'a> Plan<'a> {
    fn new(gpu: &'a Gpu, count: usize, private: Vec<*const Node>) -> Self {
        Plan {
            gpu,
            count,
            is_part: false,
            half: 0,
            private,
            steps: vec![Step::OwnPositions],
            parameters: Vec::new(),
            buffers: Vec::new(),
            inlined: Vec::new(),
            hosted: Vec::new(),
            planned: Vec::new(),
        }
    }

    fn storing(gpu: &'a Gpu, expression: &Expression, target: &Array) -> Result<Self> {
        let mut plan = Plan::new(gpu, expression.count, private_nodes(expression));
        if let Function::Rope { interleaved } = expression.function {
            plan.count /= 2;
            plan.rope(&expression.operands, interleaved, target)?;
        } else {
            let value = plan.expression(expression, Positions::own(true))?;
            plan.store(value, target, None);
        }
        Ok(plan)
    }

    fn fits(&self) -> bool {
        let theirs: usize = self.hosted.iter().map(|it| it.producer.buffers()).sum();
        let most = match self.hosted[..] {
            [] => MAX_PARAMETERS,
            _ => MAX_EPILOGUE_PARAMETERS,
        };
        self.buffers.len() + theirs <= self.gpu.max_buffers() && self.parameters.len() <= most
    }

    fn fused(&self) -> Fused {
        Fused {
            program: Program::new(&self.steps),
            count: self.count,
            parameters: self.parameters.clone(),
            buffers: self.buffers.clone(),
        }
    }

    /// Records what the program has computed.
    fn commit(self) {
        for node in self.inlined {
            node.was_inlined.store(true, Relaxed);
        }
        for Hosted { node, copy, .. } in self.hosted {
            if let Some((memory, _)) = copy {
                *lock(&node.state) = State::Stored(memory);
            }
        }
    }

    fn add(&mut self, step: Step) -> Slot {
        self.steps.push(step);
        Slot(self.steps.len() - 1)
    }

    fn store(&mut self, value: Slot, target: &Array, shares: Option<Slot>) -> Slot {
        let at = match target.layout.is_dense() {
            true => OWN,
            false => self.map(&target.layout, OWN),
        };
        self.store_at(value, at, (&target.memory, size(target.dtype)), shares)
    }

    fn store_at(
        &mut self,
        value: Slot,
        at: Slot,
        (memory, size): (&Arc<Memory>, u32),
        shares: Option<Slot>,
    ) -> Slot {
        if shares.is_none() {
            self.buffers.push(memory.clone());
        }
        self.add(Step::Store {
            value,
            at,
            size,
            shares,
        })
    }

    /// Each position is a pair, so that a producer under it computes no element twice.
    fn rope(&mut self, operands: &[View], interleaved: bool, target: &Array) -> Result<()> {
        let (x, mut slots) = (&operands[0], [None; 4]);
        for (half, layout) in halves(&x.layout, interleaved).into_iter().enumerate() {
            self.half = half;
            slots[half] = Some(self.reach(&x.viewed(layout), Positions::own(x.is_whole()))?);
        }
        for table in 1..3 {
            slots[1 + table] = Some(self.operand(&operands[table], Positions::own(false))?);
        }
        let mut first_store = None;
        for layout in halves(&target.layout, interleaved) {
            let function = Function::Turn {
                dtype: x.dtype,
                is_second: first_store.is_some(),
            };
            let value = self.add(Step::Apply {
                function,
                operands: slots,
            });
            first_store = Some(self.store(value, &target.viewed(layout), first_store));
        }
        Ok(())
    }

    fn expression(&mut self, expression: &Expression, at: Positions) -> Result<Slot> {
        let Expression {
            function, constant, ..
        } = *expression;
        let mut operands = [None; 4];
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
        let covers = at.covers && view.is_whole();
        self.reach(view, Positions { covers, ..at })
    }

    /// The elements of `view` at its positions `at`, which say whether they cover its node.
    fn reach(&mut self, view: &View, at: Positions) -> Result<Slot> {
        let is_same = |(other, other_at, _): &&(View, Positions, Slot)| {
            Arc::ptr_eq(&other.node, &view.node)
                && *other_at == at
                && (other.dtype, &other.layout) == (view.dtype, &view.layout)
        };
        if let Some(&(.., slot)) = self.planned.iter().find(is_same) {
            return Ok(slot);
        }
        let is_dense = view.layout.is_dense();
        let slot = match view.node.state() {
            State::Waiting(expression) if self.may_inline(view, &expression) => {
                let is_unmoved = is_dense || matches!(expression.function, Function::Fill { .. });
                let slot = self.map_unless(is_unmoved, view, at);
                self.inlined.push(view.node.clone());
                self.expression(&expression, Positions { slot, ..at })?
            }
            State::Queued(producer) if self.may_host(view, &producer, at) => {
                let slot = self.map_unless(is_dense, view, at);
                self.host(&view.node, producer, slot)?
            }
            _ => {
                let memory = view.node.memory(self.gpu)?;
                // A small launch maps even a dense operand, once, so that one kernel serves any layout.
                let stays_general =
                    at.slot == OWN && !self.is_part && !Rank::is_worth_fitting(self.count);
                let at = self.map_unless(is_dense && !stays_general, view, at);
                self.buffers.push(memory);
                self.add(Step::Load {
                    at,
                    size: size(view.dtype),
                })
            }
        };
        self.planned.push((view.clone(), at, slot));
        Ok(slot)
    }

    fn may_inline(&self, view: &View, expression: &Expression) -> bool {
        if view.dtype.size() != expression.dtype.size()
            || !expression.function.is_elementwise()
            || expression.count > MAX_ELEMENTS
        {
            return false;
        }
        // Under a broadcast, each copy of an element is computed anew.
        let repeats_much = Rank::is_worth_fitting(self.count) && self.count > 2 * expression.count;
        expression.is_free() || !(repeats_much || view.node.was_inlined.load(Relaxed))
    }

    fn may_host(&self, view: &View, producer: &Producer, at: Positions) -> bool {
        if !at.covers || view.dtype.size() != producer.dtype().size() || !producer.takes_epilogue()
        {
            return false;
        }
        let is_unmoved = at.slot == OWN && view.layout.is_dense();
        let is_this = |it: &&Hosted| Arc::ptr_eq(&it.node, &view.node);
        if let Some((earlier, _)) = self
            .hosted
            .iter()
            .find(is_this)
            .and_then(|it| it.uses[self.half])
        {
            return view.layout.is_dense() && earlier == at.slot;
        }
        match &self.hosted[..] {
            [] if is_unmoved && self.count == producer.count() => true,
            [first] if !is_this(&first) => first.producer.joins(self.gpu, producer),
            hosted => {
                (hosted.is_empty() || hosted.iter().any(|it| is_this(&it)))
                    && producer.runs_anywhere(self.gpu)
            }
        }
    }

    fn host(&mut self, node: &Arc<Node>, producer: Arc<Producer>, at: Slot) -> Result<Slot> {
        let known = self
            .hosted
            .iter()
            .position(|it| Arc::ptr_eq(&it.node, node));
        let index = known.unwrap_or(self.hosted.len());
        if known.is_none() {
            self.hosted.push(Hosted {
                node: node.clone(),
                producer: producer.clone(),
                uses: [None; 2],
                copy: None,
            });
        }
        if let Some((_, value)) = self.hosted[index].uses[self.half] {
            return Ok(value);
        }
        self.is_part = true;
        let value = self.add(Step::Produced {
            producer: index,
            at,
        });
        self.hosted[index].uses[self.half] = Some((at, value));
        if !self.private.contains(&Arc::as_ptr(node)) {
            let (memory, shares) = match self.hosted[index].copy.clone() {
                Some((memory, store)) => (memory, Some(store)),
                None => (
                    self.gpu
                        .empty(&[producer.count()], producer.dtype())?
                        .memory,
                    None,
                ),
            };
            let store = self.store_at(value, at, (&memory, size(producer.dtype())), shares);
            self.hosted[index].copy.get_or_insert((memory, store));
        }
        Ok(value)
    }

    fn map_unless(&mut self, is_unmoved: bool, view: &View, at: Positions) -> Slot {
        match is_unmoved {
            true => at.slot,
            false => self.map(&view.layout, at.slot),
        }
    }

    fn map(&mut self, layout: &Layout, from: Slot) -> Slot {
        let map = Map::of(layout);
        let pattern = match Rank::is_worth_fitting(self.count) {
            true if map.keeps_runs(RUN) => Pattern::Run,
            true if map.repeats_over_runs(RUN) => Pattern::Same,
            _ => Pattern::Scattered,
        };
        let rank = Rank::fitting(&map, self.count);
        self.parameters
            .extend(map.parameters(rank).chain([map.count() as u32 - 1]));
        self.add(Step::Map {
            from,
            rank,
            pattern,
        })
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
