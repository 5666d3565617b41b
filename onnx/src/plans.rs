//! Recording a model once for each set of input shapes, and replaying it from then on.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tensorjack::{CoreError, Device, Result, Spec, Tensor};
use tensorjack_graph::{Graph, Plan};

use crate::host::HOST;
use crate::run::{Setting, run};
use crate::value::Array;

/// Plans share the weights, but each has its own masks and folded batch norms.
const KEPT: usize = 2;
/// The most elements of an input that may be a flag, a size or a scale.
const SMALL: usize = 16;

/// A model moves down this list each time that recording it would need a value.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    #[default]
    ByShapes,
    /// As for a decoder that branches on whether it has a cache.
    ByShapesAndSmallInputs,
    NodeByNode,
}

/// Each input's shape and dtype, and its bytes if the plan depends on them.
type Signature = Vec<(Spec, Option<Vec<u8>>)>;

#[derive(Default)]
pub struct Plans(Mutex<State>);

#[derive(Default)]
struct State {
    way: Way,
    /// Newest first.
    known: VecDeque<(Signature, Arc<Plan>)>,
}

impl Plans {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a plan on `device`, or else the nodes one by one.
    pub fn run(
        &self,
        setting: Setting<'_>,
        inputs: &[Array],
        device: &Device,
        by_nodes: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let (first, tensors) = (
            self.state().way,
            Vec::from_iter(inputs.iter().map(|it| &it.tensor)),
        );
        for way in [Way::ByShapes, Way::ByShapesAndSmallInputs]
            .into_iter()
            .filter(|&way| way >= first)
        {
            let Some(plan) = self.find(way, setting, inputs, device)? else {
                continue;
            };
            return match plan.run(&tensors) {
                // A plan does not know which node an op came from.
                Err(CoreError::IndexOutOfRange { .. }) => by_nodes(),
                result => result,
            };
        }
        // Had bad inputs stopped the recording, they would stop this too.
        by_nodes().inspect(|_| self.state().way = Way::NodeByNode)
    }

    fn find(
        &self,
        way: Way,
        setting: Setting<'_>,
        inputs: &[Array],
        device: &Device,
    ) -> Result<Option<Arc<Plan>>> {
        let part = |it: &Array| {
            let is_read = way == Way::ByShapesAndSmallInputs && it.tensor.numel() <= SMALL;
            Ok((
                it.tensor.spec(),
                is_read.then(|| it.kind.download(&it.tensor)).transpose()?,
            ))
        };
        let signature = inputs.iter().map(part).collect::<Result<Signature>>()?;
        if let Some((_, plan)) = self.state().known.iter().find(|it| it.0 == signature) {
            return Ok(Some(plan.clone()));
        }
        let plan = match record(setting, inputs, &signature).and_then(|graph| graph.plan(device)) {
            Ok(plan) => Arc::new(plan),
            Err(error) => {
                tracing::debug!("no plan {way:?}: {error}");
                return Ok(None);
            }
        };
        tracing::debug!("a plan {way:?}:\n{}", plan.graph());
        let mut state = self.state();
        state.way = way;
        state.known.push_front((signature, plan.clone()));
        state.known.truncate(KEPT);
        Ok(Some(plan))
    }
}

fn record(setting: Setting<'_>, inputs: &[Array], signature: &Signature) -> Result<Graph> {
    Graph::record(
        &Vec::from_iter(inputs.iter().map(|it| &it.tensor)),
        |stand_ins| {
            let arrays = inputs.iter().zip(stand_ins).zip(signature).map(
                |((input, stand_in), (spec, bytes))| {
                    let tensor = match bytes {
                        Some(bytes) => input.kind.upload(bytes.clone(), spec.shape(), &HOST)?,
                        None => stand_in.clone(),
                    };
                    Ok(Array { tensor, ..*input })
                },
            );
            run(setting, arrays.collect::<Result<_>>()?)
        },
    )
}
