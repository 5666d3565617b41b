//! Recording and replacing the points that model code names.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use spin::mutex::SpinMutex;

use super::{
    ObservationError, ObservationRequest, ObservationSelector, ObservationSet, ObservationValue,
    TensorObservationData,
};
use crate::error::require;
use crate::intercept::{Call, Interceptor};
use crate::{DType, Result, Tensor};

/// Four numbers of eight bytes.
const SUMMARY_BYTES: usize = 32;

/// Records the points that tensors carrying it pass through.
///
/// Put it on a model's input with [`Tensor::with_interceptor`], run the model, then call
/// [`take`](Self::take). It changes no op, so results stay the same bit for bit.
///
/// A path that is passed again, as in a decoding loop, is recorded as `PATH#2`, `PATH#3` and so on.
#[derive(Debug)]
pub struct Capture {
    request: ObservationRequest,
    references: BTreeMap<String, Tensor>,
    progress: SpinMutex<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    observations: ObservationSet,
    over_budget: Vec<String>,
    spent_bytes: usize,
    /// How often each path that is requested or replaced has been passed.
    visits: BTreeMap<String, usize>,
    replaced: BTreeSet<String>,
}

impl Capture {
    /// A capture that has recorded nothing yet.
    pub fn new(request: ObservationRequest) -> Self {
        Self {
            request,
            references: BTreeMap::new(),
            progress: SpinMutex::default(),
        }
    }

    /// Makes the model go on from `reference` at `path`, so that later layers inherit no error.
    ///
    /// The point's own value is still what is recorded. The reference must have its shape, and is
    /// brought to its dtype and device. For a later pass through the point, give `PATH#2`.
    #[must_use]
    pub fn replace(mut self, path: impl Into<String>, reference: &Tensor) -> Self {
        self.references
            .insert(path.into(), reference.without_interceptors());
        self
    }

    /// Hands over what has been recorded, and starts afresh with the whole budget.
    pub fn take(&self) -> CaptureReport {
        let progress = core::mem::take(&mut *self.progress.lock());
        let idle_selectors = self
            .request
            .selectors()
            .iter()
            .filter(|selector| !progress.visits.keys().any(|path| selector.matches(path)));
        let idle_references = self
            .references
            .keys()
            .filter(|&name| !progress.replaced.contains(name));
        CaptureReport {
            unmatched: idle_selectors
                .cloned()
                .chain(idle_references.cloned().map(ObservationSelector::Exact))
                .collect(),
            observations: progress.observations,
            over_budget: progress.over_budget,
        }
    }

    fn wants(&self, path: &str) -> bool {
        let is_pass_through = |name: &String| {
            name.strip_prefix(path)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('#'))
        };
        self.request.matches(path) || self.references.keys().any(is_pass_through)
    }

    /// Gives the tensor to go on from, if it is another than `value`.
    fn visit(&self, path: &str, value: &Tensor) -> Result<Option<Tensor>> {
        if path.is_empty() {
            return Err(ObservationError::EmptyPath.into());
        }
        let visit = *self
            .progress
            .lock()
            .visits
            .entry(path.into())
            .and_modify(|visits| *visits += 1)
            .or_insert(1);
        let name = if visit == 1 {
            path.into()
        } else {
            format!("{path}#{visit}")
        };
        if self.request.matches(path) {
            self.record(&name, value)?;
        }
        let Some(reference) = self.references.get(&name) else {
            return Ok(None);
        };
        let (wanted, given) = (value.shape(), reference.shape());
        require!(
            wanted == given,
            "observe",
            "`{name}` has shape {wanted:?}, and its reference {given:?}"
        );
        let moved = reference
            .to_device(&value.device.without_interceptors())?
            .cast(value.dtype())?;
        self.progress.lock().replaced.insert(name);
        Ok(Some(Tensor {
            device: value.device.clone(),
            ..moved
        }))
    }

    /// The lock spins, so it is not held while the device is read.
    fn record(&self, name: &str, value: &Tensor) -> Result<()> {
        let bytes = if self.request.summaries {
            SUMMARY_BYTES
        } else {
            value.numel() * TensorObservationData::element_bytes(value.dtype())
        };
        let mut progress = self.progress.lock();
        let spent_bytes = progress.spent_bytes.saturating_add(bytes);
        if self
            .request
            .byte_budget
            .is_some_and(|budget| spent_bytes > budget)
        {
            progress.over_budget.push(name.into());
            return Ok(());
        }
        progress.spent_bytes = spent_bytes;
        drop(progress);

        if self.request.summaries {
            let summary = summarize(&value.without_interceptors())?.prefixed(name)?;
            self.progress.lock().observations.extend(summary)?;
        } else {
            let values = ObservationValue::Tensor(value.try_into()?);
            self.progress.lock().observations.insert(name, values)?;
        }
        Ok(())
    }
}

impl Interceptor for Capture {
    fn intercept(&self, call: Call<'_>) -> Result<Vec<Tensor>> {
        call.run()
    }
}

fn summarize(value: &Tensor) -> Result<ObservationSet> {
    /// The steps below make several copies, so a large value is taken this many elements at a time.
    const PIECE: usize = 1 << 20;
    let (len, value) = (value.numel(), value.reshape([value.numel()])?);
    let (mut min, mut max, mut sum, mut nan_count) = (f32::NAN, f32::NAN, 0.0, 0_u64);
    for start in (0..len).step_by(PIECE) {
        let piece = value
            .narrow(0, start, PIECE.min(len - start))?
            .cast(DType::F32)?;
        let nan = piece.isnan()?;
        let nans: u32 = nan.cast(DType::U32)?.sum_all()?.item()?;
        nan_count += u64::from(nans);
        let numbers = piece.numel() - nans as usize;
        if numbers > 0 {
            let filled = |value: f32| piece.masked_fill(&nan, value);
            let least = filled(f32::INFINITY)?.amin::<usize>([], false)?;
            let most = filled(f32::NEG_INFINITY)?.amax::<usize>([], false)?;
            // Dividing first keeps the sum of large values finite.
            let mean = filled(0.0)?.div(numbers)?.sum_all()?;
            let found: Vec<f32> = Tensor::stack(&[least, most, mean], 0)?.to_vec()?;
            (min, max) = (min.min(found[0]), max.max(found[1]));
            sum += f64::from(found[2]) * numbers as f64;
        }
    }
    let statistics = [min, max, (sum / (len as u64 - nan_count) as f64) as f32];
    let mut summary = ObservationSet::new();
    for (name, statistic) in ["min", "max", "mean"].into_iter().zip(statistics) {
        summary.insert(name, ObservationValue::Float(statistic.into()))?;
    }
    summary.insert("nan_count", ObservationValue::Unsigned(nan_count))?;
    Ok(summary)
}

/// What a [`Capture`] recorded, and what it was asked for and did not record.
#[derive(Debug, Clone)]
pub struct CaptureReport {
    observations: ObservationSet,
    unmatched: Vec<ObservationSelector>,
    over_budget: Vec<String>,
}

impl CaptureReport {
    /// The recorded values.
    pub fn observations(&self) -> &ObservationSet {
        &self.observations
    }

    /// The recorded values, owned.
    pub fn into_observations(self) -> ObservationSet {
        self.observations
    }

    /// The selectors that picked no point, then the paths of the references that replaced none.
    pub fn unmatched(&self) -> &[ObservationSelector] {
        &self.unmatched
    }

    /// The requested points that did not fit the byte budget, in execution order.
    pub fn over_budget(&self) -> &[String] {
        &self.over_budget
    }
}

/// Observation points.
impl Tensor {
    /// Names this value `path` for any [`Capture`] that it carries, and gives the tensor to go on
    /// from: this one, unless the capture replaces it.
    ///
    /// A point that is not requested costs a clone of the handle.
    pub fn observe(&self, path: &str) -> Result<Self> {
        let mut value = self.clone();
        for capture in self
            .interceptors::<Capture>()
            .filter(|capture| capture.wants(path))
        {
            if let Some(reference) = capture.visit(path, &value)? {
                value = reference;
            }
        }
        Ok(value)
    }

    /// Whether a [`Capture`] on this tensor wants `path`. Ask before splitting a fused kernel, or
    /// computing anything else, only to observe it.
    pub fn is_observed(&self, path: &str) -> bool {
        self.interceptors::<Capture>()
            .any(|capture| capture.wants(path))
    }
}
