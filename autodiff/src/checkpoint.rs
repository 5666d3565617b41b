//! Activation checkpointing.
//!
//! Inside a segment the graph is built as ever, but a node keeps its op in place of the tensors
//! that its rule saves. The first rule that a backward pass needs runs those ops again, and makes
//! all the rules. The caller's function is not run again, so it may borrow, draw and count.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tensorjack::intercept::{Call, Interceptor};
use tensorjack::op::Op;
use tensorjack::{Device, Result, Tensor};

use crate::graph::{Backward, Edge, Node};
use crate::rules;

/// Gives `forward(x)`, without keeping what it computes from `x`: a backward pass computes that
/// again. The gradients are the same, for one more forward pass and far less memory.
///
/// `forward` runs once, and may use any other tensor, tracked or not. Dropout masks and running
/// statistics thus need no care. A checkpoint inside another has no effect of its own.
///
/// ```
/// use tensorjack::{DType, Tensor};
/// use tensorjack_autodiff::{backward, checkpoint, variable};
///
/// let device = tensorjack_cpu::device()?;
/// let weight = variable(&Tensor::randn([8, 8], 0, DType::F32, &device)?)?;
/// let mut x = Tensor::randn([4, 8], 1, DType::F32, &device)?;
/// for _ in 0..3 {
///     x = checkpoint(&x, |x| x.linear(&weight, None)?.gelu()?.add(x))?;
/// }
/// assert_eq!(backward(&x.sum_all()?, &[&weight])?[0].shape(), [8, 8]);
/// # Ok::<(), tensorjack::CoreError>(())
/// ```
pub fn checkpoint(x: &Tensor, forward: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    if Segment::open_on(x).is_some() {
        return forward(x);
    }
    let segment = Arc::new(Segment(Mutex::new(Some(Recording::default()))));
    let result = forward(&x.with_interceptor(segment.clone()));
    // A tensor that has got out still carries the segment, which from now on holds nothing.
    lock(&segment.0).take();
    Ok(result?.without_interceptor(&*segment))
}

/// Marks the tensors that come from a checkpoint's input.
pub(crate) struct Segment(Mutex<Option<Recording>>);

#[derive(Default)]
struct Recording {
    tape: Arc<Mutex<Tape>>,
    /// Each node's step, by its address, which the weak handle keeps from being used again.
    steps: HashMap<usize, (usize, Weak<Node>)>,
}

#[derive(Default)]
struct Tape {
    steps: Vec<Step>,
    /// Those that a replay has made, and no pass has yet used.
    rules: HashMap<usize, Backward>,
}

struct Step {
    op: Op,
    device: Device,
    operands: Vec<Source>,
    live: Vec<bool>,
    /// The last step that reads its results.
    last_use: usize,
}

enum Source {
    Kept(Tensor),
    Computed { step: usize, output: usize },
}

impl Interceptor for Segment {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        call.run()
    }
}

impl Segment {
    pub fn open_on(tensor: &Tensor) -> Option<&Self> {
        tensor
            .interceptors::<Self>()
            .find(|it| lock(&it.0).is_some())
    }

    /// Puts an op on the tape, and has `node` make its node with a rule that replays it.
    pub fn defer(
        &self,
        op: &Op,
        inputs: &[Tensor],
        edges: &[Option<Edge>],
        result: &Tensor,
        node: impl FnOnce(Option<Backward>) -> Arc<Node>,
    ) -> Arc<Node> {
        let mut recording = lock(&self.0);
        // If another thread has just ended the segment, the op gets a tape of its own.
        let mut alone = Recording::default();
        let Recording { tape, steps } = recording.as_mut().unwrap_or(&mut alone);
        let (shared, mut tape) = (tape.clone(), lock(tape));
        let own = tape.steps.len();
        let mut source = |(input, edge): (&Tensor, &Option<Edge>)| {
            let known = |edge: &Edge| Some((steps.get(&address(&edge.node))?.0, edge.output));
            let Some((step, output)) = edge.as_ref().and_then(known) else {
                return Source::Kept(input.without_interceptor(self));
            };
            tape.steps[step].last_use = own;
            Source::Computed { step, output }
        };
        let operands = inputs.iter().zip(edges).map(&mut source).collect();
        let is_live = |edge: &Option<Edge>| edge.as_ref().is_some_and(Edge::is_live);
        tape.steps.push(Step {
            op: op.clone(),
            device: result.without_interceptor(self).device().clone(),
            operands,
            live: edges.iter().map(is_live).collect(),
            last_use: own,
        });
        let node = node(Some(Arc::new(move |arriving, wanted, at| {
            let rule = lock(&shared).take_rule(own)?;
            rule(arriving, wanted, at)
        })));
        steps.insert(address(&node), (own, Arc::downgrade(&node)));
        node
    }
}

impl Tape {
    fn take_rule(&mut self, step: usize) -> Result<Backward> {
        loop {
            match self.rules.remove(&step) {
                Some(rule) => return Ok(rule),
                None => self.replay()?,
            }
        }
    }

    fn replay(&mut self) -> Result<()> {
        self.rules.clear();
        let mut values: Vec<Vec<Tensor>> = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            let value = |source: &Source| match *source {
                Source::Kept(ref tensor) => tensor.clone(),
                Source::Computed { step, output } => values[step][output].clone(),
            };
            let inputs: Vec<_> = step.operands.iter().map(value).collect();
            let results = Tensor::apply(&step.op, &Vec::from_iter(&inputs), &step.device)?;
            let rule = rules::for_op(&step.op, &inputs, &results, &step.live);
            let rule = rule.expect("an op is put on the tape only if it has a rule");
            self.rules.insert(index, rule);
            values.push(results);
            let read = step.operands.iter().filter_map(|source| match *source {
                Source::Computed { step, .. } => Some(step),
                Source::Kept(_) => None,
            });
            for done in read.chain([index]) {
                if self.steps[done].last_use == index {
                    values[done].clear();
                }
            }
        }
        Ok(())
    }
}

fn address(node: &Arc<Node>) -> usize {
    Arc::as_ptr(node).addr()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
