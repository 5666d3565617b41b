//! A graph as a safetensors file: the constants as tensors, and the rest as JSON in a note.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tensorjack::op::Op;
use tensorjack::{CoreError, DType, Device, Result, Spec};
use tensorjack_files::malformed;
use tensorjack_nn::{Checkpoint, save_safetensors};

use crate::graph::{Graph, Id, Node};

const NOTE: &str = "tensorjack.graph";
const VERSION: u64 = 1;
/// A safetensors header holds 100 MB.
const MAX_NOTE_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

/// Values are numbered, the inputs first. A constant is the tensor whose name is its number.
#[derive(Serialize, Deserialize)]
struct Note {
    version: u64,
    inputs: Vec<(Vec<usize>, DType)>,
    nodes: Vec<Node>,
    outputs: Vec<Id>,
}

impl Graph {
    /// Writes the graph and its constants to one file, atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let note = Note {
            version: VERSION,
            inputs: self
                .inputs()
                .map(|it| (it.shape().into(), it.dtype()))
                .collect(),
            nodes: self.nodes.clone(),
            outputs: self.outputs.clone(),
        };
        let unfit =
            |problem| CoreError::invalid_config(format!("cannot save the graph: {problem}"));
        let text = serde_json::to_string(&note).map_err(|error| unfit(error.to_string()))?;
        if text.len() > MAX_NOTE_BYTES {
            return Err(unfit(format!(
                "its ops take more than {MAX_NOTE_BYTES} bytes"
            )));
        }
        // JSON would hold such a number as null.
        serde_json::from_str::<Note>(&text)
            .map_err(|_| unfit("an op has a setting that is not finite".into()))?;
        let constants = self
            .constants()
            .map(|(id, tensor)| (id.to_string(), tensor));
        save_safetensors(path, constants, &BTreeMap::from([(NOTE.into(), text)]))
    }

    /// Reads what [`save`](Self::save) wrote, with the constants on `device`, and checks every op.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let (path, file) = (path.as_ref(), Checkpoint::open(&path)?);
        let text = file
            .metadata()
            .get(NOTE)
            .ok_or_else(|| malformed(path, "it is not a recorded graph"))?;
        let unreadable = |error| {
            malformed(
                path,
                format_args!("its graph is damaged, or has an op of a later release: {error}"),
            )
        };
        let Versioned { version } = serde_json::from_str(text).map_err(unreadable)?;
        if version != VERSION {
            return Err(malformed(
                path,
                format_args!("it has version {version}, and this release reads version {VERSION}"),
            ));
        }
        let note: Note = serde_json::from_str(text).map_err(unreadable)?;
        let inputs = Vec::from_iter(
            note.inputs
                .iter()
                .map(|(shape, dtype)| Spec::new(shape, *dtype)),
        );
        for input in &inputs {
            Op::ToDevice
                .infer(std::slice::from_ref(input))
                .map_err(|error| malformed(path, error))?;
        }

        let mut graph = Self::new(inputs);
        let mut ids: HashMap<Id, Id> = (0..graph.inputs).map(|id| (id, id)).collect();
        for name in file.names() {
            let id = name.parse().ok().filter(|id| !ids.contains_key(id));
            let id = id.ok_or_else(|| {
                malformed(
                    path,
                    format_args!("tensor {name} is no constant of the graph"),
                )
            })?;
            ids.insert(id, graph.add_constant(file.tensor(name, device)?));
        }
        let find = |ids: &HashMap<Id, Id>, wanted: &[Id]| -> Result<Vec<Id>> {
            let missing =
                |id| malformed(path, format_args!("value {id} is used before it is made"));
            wanted
                .iter()
                .map(|id| ids.get(id).copied().ok_or_else(|| missing(*id)))
                .collect()
        };
        for (place, node) in note.nodes.into_iter().enumerate() {
            let made = graph.add_node(node.op, find(&ids, &node.inputs)?);
            let made =
                made.map_err(|error| malformed(path, format_args!("op {place}: {error}")))?;
            let is_new = |(&old, &new)| ids.insert(old, new).is_none();
            if made.len() != node.outputs.len() || !node.outputs.iter().zip(&made).all(is_new) {
                return Err(malformed(
                    path,
                    format_args!("op {place} does not make the values {:?}", node.outputs),
                ));
            }
        }
        graph.outputs = find(&ids, &note.outputs)?;
        Ok(graph.pruned())
    }
}
