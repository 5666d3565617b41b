//! The host side of the device: which calls it takes, and how they become commands.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use tensorjack::backend::{
    Backend, Buffer, DeviceInfo, DeviceKind, Meter, Operand, Reservation, Support,
};
use tensorjack::op::{
    BackwardOp, IndexOp, Op, Primitive, ProductOp, ReductionOp, TransformerOp, VisionOp,
};
use tensorjack::{CoreError, DType, HostBytes, Layout, Result, Scalar, Spec};

use super::attention::plan_key;
use super::bug::Bug;
use super::kernel::{self, Context, Input};
use super::loss::suits_backward;
use super::memory::{Block, Pool, Storage};
use super::queue::{FaultLog, Fence, Queue, lock};
use super::reduce::{sort_scratch_bytes, suits_top_k};
use super::transfer::Transfers;

/// Below this, a clear costs no more than its launch.
const MIN_SKIPPED_CLEAR: usize = 256 << 10;
/// Below this, handing a copy to the other queue costs more than the overlap gains.
const MIN_ENGINE_COPY: usize = 256 << 10;

pub struct Accelerator {
    bug: Option<Bug>,
    queue: Queue,
    copy_engine: Queue,
    /// The argument of the fill kernel, which all threads share, and the thread that set it.
    fill_value: Mutex<(Scalar, ThreadId)>,
    pool: Arc<Pool>,
    transfers: Transfers,
    context: Arc<Context>,
    faults: Arc<FaultLog>,
    attention_plans: Mutex<HashSet<Vec<usize>>>,
    leaked: Mutex<Vec<Reservation>>,
}

struct Binding {
    block: Arc<Block>,
    len: usize,
    layout: Layout,
    dtype: DType,
    version: u64,
}

/// One kernel with its arguments. In place, the first operand is the output and is not an input.
struct Launch {
    /// `None` if the output already holds the result.
    op: Option<Op>,
    spec: Spec,
    in_place: bool,
    inputs: Vec<Binding>,
    outputs: Vec<(Arc<Block>, usize)>,
}

impl Launch {
    fn execute(&self, context: &Context, faults: &FaultLog) {
        let mapping = lock(&context.mapping);
        let sources: Vec<_> = self.inputs.iter().map(|it| it.block.read()).collect();
        let mut targets: Vec<_> = self.outputs.iter().map(|it| it.0.write()).collect();
        drop(mapping);
        let mut fault = sources.iter().find_map(|it| it.fault.clone());
        if self.in_place {
            if fault.is_some() && context.has(Bug::InPlaceLosesFault) {
                return;
            }
            fault = targets[0].fault.clone().or(fault);
        }
        if let (Some(op), None) = (&self.op, &fault) {
            let inputs: Vec<_> = (self.inputs.iter().zip(&sources))
                .map(|(binding, contents)| Input {
                    bytes: contents.bytes(binding.len),
                    layout: &binding.layout,
                    dtype: binding.dtype,
                    version: binding.version,
                })
                .collect();
            let mut outputs: Vec<_> = (self.outputs.iter().zip(&mut targets))
                .map(|((_, len), contents)| contents.bytes_mut(*len))
                .collect();
            let run = || kernel::run(context, op, &inputs, &mut outputs, &self.spec);
            let outcome = catch_unwind(AssertUnwindSafe(run))
                .unwrap_or_else(|_| Err(CoreError::kernel(format!("{} trapped", op.name()))));
            fault = outcome.err().map(|error| faults.raise(error));
        }
        for target in &mut targets {
            target.fault.clone_from(&fault);
            if context.has(Bug::FaultMarksFirstOutput) {
                fault = None;
            }
        }
    }
}

impl Accelerator {
    pub fn new(bug: Option<Bug>) -> Self {
        let pool = Pool::new(bug);
        Self {
            bug,
            queue: Queue::new(),
            copy_engine: Queue::new(),
            fill_value: Mutex::new((0.into(), thread::current().id())),
            transfers: Transfers::new(bug),
            context: Arc::new(Context::new(bug, pool.meter.clone())),
            pool,
            faults: Arc::default(),
            attention_plans: Mutex::default(),
            leaked: Mutex::default(),
        }
    }

    fn bind(&self, operand: &Operand) -> Result<Binding> {
        let (storage, len) = self.pool.resolve(operand)?;
        Ok(Binding {
            block: storage.block.clone(),
            len,
            layout: operand.layout().clone(),
            dtype: operand.dtype(),
            version: storage.version,
        })
    }

    fn allocate(&self, len: usize) -> Result<Storage> {
        self.pool.allocate(len).inspect_err(|error| {
            if self.bug == Some(Bug::StickyOutOfMemory) {
                self.faults.raise(error.clone());
            }
        })
    }

    fn allocate_all(&self, sizes: impl Iterator<Item = usize>) -> Result<Vec<Storage>> {
        let mut granted: Vec<Storage> = Vec::new();
        for len in sizes {
            let storage = self.allocate(len).inspect_err(|_| {
                if self.bug == Some(Bug::RefusedLaunchLeaks) {
                    let held = granted.iter_mut().filter_map(|it| it.reservation.take());
                    lock(&self.leaked).extend(held);
                }
            })?;
            granted.push(storage);
        }
        Ok(granted)
    }

    /// The fence after which `launch` may run on the copy engine, if it belongs there.
    fn engine_fence(&self, launch: &Launch) -> Option<Fence> {
        let is_write = matches!(launch.op, Some(Op::Primitive(Primitive::WriteSlice { .. })));
        if !(is_write && launch.in_place && launch.inputs[0].len >= MIN_ENGINE_COPY) {
            return None;
        }
        let (source, target) = (&launch.inputs[0].block, &launch.outputs[0].0);
        let written = source
            .last_write
            .load(SeqCst)
            .max(target.last_write.load(SeqCst));
        if self.bug == Some(Bug::CopyEngineOvertakesReader) {
            return Some(written);
        }
        Some(written.max(target.last_read.load(SeqCst)))
    }

    fn submit(&self, launch: Launch) -> Result<()> {
        let read: Vec<_> = launch.inputs.iter().map(|it| it.block.clone()).collect();
        let written = launch.outputs.clone();
        let (context, faults) = (self.context.clone(), self.faults.clone());
        let engine_fence = self.engine_fence(&launch);
        let run = move || launch.execute(&context, &faults);
        let fence = if let Some(ready) = engine_fence {
            let wait = self.queue.event(ready);
            let copied = self.copy_engine.submit(move || {
                wait();
                run();
            })?;
            // The main queue joins the copy, so that its fences still order everything.
            self.queue.submit(self.copy_engine.event(copied))?
        } else {
            self.queue.submit(run)?
        };
        for block in read {
            block.last_read.fetch_max(fence, SeqCst);
        }
        for (block, _) in written {
            block.last_write.fetch_max(fence, SeqCst);
        }
        self.pool.meter.count_launch();
        Ok(())
    }

    fn launch(&self, mut op: Op, operands: &mut [Operand], specs: &[Spec]) -> Result<Vec<Buffer>> {
        self.transfers.flush(&self.queue)?;
        let mut inputs = operands
            .iter()
            .map(|it| self.bind(it))
            .collect::<Result<Vec<_>>>()?;
        let spec = specs[0].clone();
        let is_binary = matches!(op, Op::Primitive(Primitive::Binary(_)));
        if (is_binary || matches!(op, Op::Primitive(Primitive::WriteSlice { .. })))
            && let Some(storage) = operands[0].reusable::<Storage>()
        {
            if !(is_binary && self.bug == Some(Bug::StalePackedWeight)) {
                storage.version = self.pool.next_version();
            }
            if self.bug != Some(Bug::StaleZeroMark) {
                storage.block.zeroed.store(0, SeqCst);
            }
            if let Op::Primitive(Primitive::WriteSlice { dim, start }) = &mut op {
                let key = [&[*dim], spec.shape(), inputs[1].layout.shape()].concat();
                *start = storage.recording.launch(self.bug, key, *start);
            }
            let outputs = vec![(inputs.remove(0).block, spec.byte_len())];
            self.submit(Launch {
                op: Some(op),
                spec,
                in_place: true,
                inputs,
                outputs,
            })?;
            return Ok(vec![operands[0].buffer().clone()]);
        }

        if self.bug == Some(Bug::AttentionPlanLeak)
            && let Op::Transformer(TransformerOp::Attention { .. }) = op
            && let Some(key) = plan_key(operands[0].shape(), operands[1].shape())
            && lock(&self.attention_plans).insert(key)
        {
            // The workspace has room for the keys, packed into tiles.
            lock(&self.leaked).push(self.pool.meter.reserve(inputs[1].len)?);
        }
        let scratch = match op {
            Op::Primitive(Primitive::Sort { dim, .. })
            | Op::Reduction(ReductionOp::TopK { dim, .. }) => {
                sort_scratch_bytes(operands[0].shape()[dim])
            }
            _ => None,
        };
        let mut held = None;
        if let Op::Primitive(Primitive::Fill { value, .. }) = op {
            let mut argument = lock(&self.fill_value);
            let caller = thread::current().id();
            let (_, former) = std::mem::replace(&mut *argument, (value, caller));
            held = (self.bug != Some(Bug::SharedFillArgument)).then_some(argument);
            if former != caller {
                // The driver switches contexts, which gives other threads a turn.
                thread::yield_now();
            }
        }
        let sizes = specs.iter().map(Spec::byte_len).chain(scratch);
        let mut results = self.allocate_all(sizes)?;
        if let Op::Primitive(Primitive::Fill { value, .. }) = &mut op {
            *value = held.unwrap_or_else(|| lock(&self.fill_value)).0;
        }
        let clears = matches!(op, Op::Primitive(Primitive::Fill { value, .. })
            if value.to_f64().to_bits() == 0 && spec.byte_len() >= MIN_SKIPPED_CLEAR);
        let is_done = clears && results[0].block.zeroed.load(SeqCst) >= spec.byte_len();
        for result in &results {
            result
                .block
                .zeroed
                .store(if clears { result.len } else { 0 }, SeqCst);
        }
        let outputs = results
            .iter()
            .map(|it| (it.block.clone(), it.len))
            .collect();
        if scratch.is_some() && self.bug == Some(Bug::ScratchFreedBeforeLaunch) {
            results.truncate(specs.len());
            // Binding the kernel calls the driver, which gives other threads a turn.
            thread::yield_now();
        }
        let op = (!is_done).then_some(op);
        self.submit(Launch {
            op,
            spec,
            in_place: false,
            inputs,
            outputs,
        })?;
        for mut scratch in results.split_off(specs.len()) {
            if self.bug == Some(Bug::SortScratchLeak) {
                lock(&self.leaked).extend(scratch.reservation.take());
            }
        }
        Ok(results.into_iter().map(Buffer::new).collect())
    }
}

impl Backend for Accelerator {
    fn info(&self) -> DeviceInfo {
        DeviceInfo::new("vendor", 0, DeviceKind::Gpu)
            .with_description("a simulated accelerator")
            .with_max_buffer_bytes(1 << 30)
    }

    fn supports_dtype(&self, dtype: DType) -> bool {
        matches!(dtype, DType::F32 | DType::I32 | DType::U32 | DType::Bool)
    }

    fn upload(&self, bytes: HostBytes, _: DType) -> Result<Buffer> {
        let storage = self.allocate(bytes.len())?;
        self.transfers.upload(&self.queue, bytes, &storage.block)?;
        Ok(Buffer::new(storage))
    }

    fn download(&self, operand: &Operand) -> Result<Vec<u8>> {
        let (storage, len) = self.pool.resolve(operand)?;
        self.transfers.download(&self.queue, &storage.block, len)
    }

    fn run_primitive(
        &self,
        op: &Primitive,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.launch(op.clone().into(), inputs, outputs)
    }

    fn support(&self, op: &Op, inputs: &[Operand]) -> Support {
        let is_fused = match op {
            Op::Primitive(_) => return Support::Dense,
            Op::Transformer(TransformerOp::Softmax { dim }) => dim + 1 == inputs[0].shape().len(),
            Op::Index(IndexOp::Embedding { dtype }) => *dtype == DType::F32,
            Op::Reduction(ReductionOp::TopK { k, dim, .. }) => {
                suits_top_k(inputs[0].shape()[*dim], *k)
            }
            Op::Backward(BackwardOp::CrossEntropy { .. }) => suits_backward(inputs[0].shape()[1]),
            Op::Product(ProductOp::Linear)
            | Op::Vision(VisionOp::Conv2d { .. })
            | Op::Transformer(
                TransformerOp::LayerNorm { .. }
                | TransformerOp::RmsNorm { .. }
                | TransformerOp::Rope { .. }
                | TransformerOp::CrossEntropy { .. }
                | TransformerOp::Attention { .. },
            ) => true,
            _ => false,
        };
        if is_fused && inputs[0].dtype() == DType::F32 {
            Support::Dense
        } else {
            Support::Declined
        }
    }

    fn run_composite(
        &self,
        op: &Op,
        inputs: &mut [Operand],
        outputs: &[Spec],
    ) -> Result<Vec<Buffer>> {
        self.launch(op.clone(), inputs, outputs)
    }

    fn synchronize(&self) -> Result<()> {
        self.transfers.flush(&self.queue)?;
        self.queue.drain(self.bug);
        self.faults.take()
    }

    fn meter(&self) -> Option<Arc<Meter>> {
        Some(self.pool.meter.clone())
    }
}
