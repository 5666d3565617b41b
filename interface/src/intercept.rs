//! The one point that sees every op.
//!
//! An [`Interceptor`] rides on a tensor handle, or on a device handle, and on every result that
//! comes from it. Gradients, observation, shadow checking and profiling are all built on it.
//!
//! ```
//! use std::sync::Mutex;
//! use tensorjack::intercept::{Call, Interceptor};
//! use tensorjack::{Result, Tensor};
//!
//! #[derive(Default)]
//! struct OpLog(Mutex<Vec<String>>);
//!
//! impl Interceptor for OpLog {
//!     fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
//!         self.0.lock().unwrap().push(call.op().name().into());
//!         call.run()
//!     }
//! }
//! ```

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::ptr::addr_eq;

use crate::error::require;
use crate::op::{Op, rules};
use crate::{Device, Result, Spec, Tensor, dispatch};

/// Sees each op on the tensors that carry it, after validation and before decomposition.
///
/// An interceptor is known by its address: two `Arc`s of equal values are two interceptors.
pub trait Interceptor: Any + Send + Sync {
    /// Gives the op's results, as a rule from [`Call::run`] or [`Call::decompose`].
    ///
    /// The operands and those results carry this interceptor, so ops that you run on them come
    /// back here unless you use [`Tensor::without_interceptor`].
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>>;

    /// Is asked before the values of `tensor` are read to the host. An error is that read's.
    fn allow_read(&self, tensor: &Tensor) -> Result<()> {
        let _ = tensor;
        Ok(())
    }
}

/// An interceptor's own data on one tensor.
pub type Slot = Arc<dyn Any + Send + Sync>;

/// One op on its way to a backend.
pub struct Call<'a> {
    op: &'a Op,
    device: &'a Device,
    inputs: &'a mut [Tensor],
    outputs: &'a [Spec],
    /// The interceptors still to pass. The last is the one that holds this call.
    chain: &'a [Arc<dyn Interceptor>],
}

impl<'a> Call<'a> {
    /// The op.
    pub fn op(&self) -> &'a Op {
        self.op
    }

    /// The device on which the results will be.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// The operands, not yet broadcast. Keeping a clone of one makes an in-place update copy it.
    pub fn inputs(&self) -> &[Tensor] {
        self.inputs
    }

    /// The shape and dtype of each result.
    pub fn outputs(&self) -> &'a [Spec] {
        self.outputs
    }

    /// Whether [`run`](Self::run) would end in the op's decomposition rather than in one kernel
    /// or a view.
    pub fn is_declined(&self) -> bool {
        dispatch::is_declined(self.op, self.device, self.inputs, self.outputs)
    }

    /// Passes the op on, to the next interceptor or to the backend.
    ///
    /// The results carry this interceptor, and the slot of the first operand that has one for it.
    pub fn run(self) -> Result<Vec<Tensor>> {
        let Some((current, inner)) = self.chain.split_last() else {
            return self.enter();
        };
        let slot = self
            .inputs
            .iter()
            .find_map(|input| input.slot(&**current))
            .cloned();
        let mut results = Call {
            chain: inner,
            ..self
        }
        .enter()?;
        for result in &mut results {
            result.device.chain = result.device.chain.with(current);
            if let Some(slot) = &slot {
                result.slots = result.slots.with(current, slot.clone());
            }
        }
        Ok(results)
    }

    /// Runs the decomposition of a [composite](Op::is_composite) op in its place. This interceptor,
    /// and those that have not yet seen the op, see each step.
    pub fn decompose(self) -> Result<Vec<Tensor>> {
        let chain = Chain(Some(self.chain.into()));
        let mut device = self.device.clone();
        device.chain = chain.clone();
        let mut inputs = self.inputs.to_vec();
        for input in &mut inputs {
            input.device.chain = chain.clone();
        }
        rules::decompose(self.op, &device, &inputs, self.outputs)
    }

    /// Hands the call to the last interceptor in its chain, or with none left, to the backend.
    fn enter(self) -> Result<Vec<Tensor>> {
        let Self {
            op,
            device,
            outputs,
            ..
        } = self;
        let Some(interceptor) = self.chain.last() else {
            return Ok(dispatch::execute_lent(op, device, self.inputs, outputs)?.into_vec());
        };
        let results = interceptor.intercept(self)?;
        let valid = dispatch::results_match(&results, outputs, device);
        require!(
            valid,
            op.name(),
            "an interceptor gave {results:?} in place of {outputs:?} on {device}"
        );
        Ok(results)
    }
}

/// Sends an op through every interceptor on its device and its operands.
pub(crate) fn run(
    op: &Op,
    device: &Device,
    inputs: &mut [Tensor],
    outputs: &[Spec],
) -> Result<Vec<Tensor>> {
    let carried = inputs
        .iter()
        .flat_map(|input| input.device.chain.as_slice());
    let chain = carried.fold(device.chain.clone(), |chain, interceptor| {
        chain.with(interceptor)
    });
    Call {
        op,
        device,
        inputs,
        outputs,
        chain: chain.as_slice(),
    }
    .enter()
}

/// The interceptors on a handle. The one added last sees an op first.
#[derive(Clone, Default)]
pub(crate) struct Chain(Option<Arc<[Arc<dyn Interceptor>]>>);

impl Chain {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn as_slice(&self) -> &[Arc<dyn Interceptor>] {
        self.0.as_deref().unwrap_or_default()
    }

    pub(crate) fn with(&self, interceptor: &Arc<dyn Interceptor>) -> Self {
        if self
            .as_slice()
            .iter()
            .any(|known| Arc::ptr_eq(known, interceptor))
        {
            return self.clone();
        }
        Self(Some(
            self.as_slice()
                .iter()
                .chain([interceptor])
                .cloned()
                .collect(),
        ))
    }

    pub(crate) fn allow_read(&self, tensor: &Tensor) -> Result<()> {
        self.as_slice()
            .iter()
            .try_for_each(|known| known.allow_read(tensor))
    }

    fn without(&self, interceptor: &dyn Interceptor) -> Self {
        let others = self
            .as_slice()
            .iter()
            .filter(|known| !addr_eq(&***known, interceptor));
        Self(non_empty(others.cloned().collect()))
    }
}

/// Each entry keeps its owner alive, so that no other interceptor can take its address.
type OwnedSlot = (Arc<dyn Interceptor>, Slot);

/// The slots on a tensor handle.
#[derive(Clone, Default)]
pub(crate) struct Slots(Option<Arc<[OwnedSlot]>>);

impl Slots {
    fn iter(&self) -> impl Iterator<Item = &OwnedSlot> {
        self.0.as_deref().unwrap_or_default().iter()
    }

    fn others(&self, owner: &dyn Interceptor) -> impl Iterator<Item = OwnedSlot> {
        self.iter()
            .filter(move |(known, _)| !addr_eq(&**known, owner))
            .cloned()
    }

    fn with(&self, owner: &Arc<dyn Interceptor>, slot: Slot) -> Self {
        Self(Some(
            self.others(&**owner)
                .chain([(owner.clone(), slot)])
                .collect(),
        ))
    }
}

fn non_empty<T>(items: Vec<T>) -> Option<Arc<[T]>> {
    (!items.is_empty()).then(|| items.into())
}

/// Interceptors. These methods change a handle, never the data, and are not ops.
impl Tensor {
    /// This tensor, with `interceptor` seeing every op on it and on its results.
    #[must_use]
    pub fn with_interceptor(&self, interceptor: Arc<dyn Interceptor>) -> Self {
        let mut tensor = self.clone();
        tensor.device.chain = self.device.chain.with(&interceptor);
        tensor
    }

    /// This tensor, carrying `interceptor` and holding `slot` for it.
    #[must_use]
    pub fn with_slot(&self, interceptor: Arc<dyn Interceptor>, slot: Slot) -> Self {
        Self {
            slots: self.slots.with(&interceptor, slot),
            ..self.with_interceptor(interceptor)
        }
    }

    /// This tensor without `interceptor` and its slot.
    #[must_use]
    pub fn without_interceptor(&self, interceptor: &dyn Interceptor) -> Self {
        let mut tensor = self.clone();
        tensor.device.chain = self.device.chain.without(interceptor);
        tensor.slots = Slots(non_empty(self.slots.others(interceptor).collect()));
        tensor
    }

    /// This tensor with no interceptors and no slots.
    #[must_use]
    pub fn without_interceptors(&self) -> Self {
        Self::from_operand(self.operand.clone(), &self.device)
    }

    /// The interceptors of type `I` that this tensor carries.
    pub fn interceptors<I: Interceptor>(&self) -> impl Iterator<Item = &I> {
        self.device
            .chain
            .as_slice()
            .iter()
            .filter_map(|known| (&**known as &dyn Any).downcast_ref())
    }

    /// The data that `interceptor` keeps on this tensor.
    pub fn slot(&self, interceptor: &dyn Interceptor) -> Option<&Slot> {
        self.slots
            .iter()
            .find(|(owner, _)| addr_eq(&**owner, interceptor))
            .map(|(_, slot)| slot)
    }
}
