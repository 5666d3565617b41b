//! From a file to a [`Program`] and its parameters.

mod compile;
mod file;
mod order;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use compile::Compiler;
use file::Files;
use tensorjack::{CoreError, Device, Result};
use tensorjack_files::malformed;
use tensorjack_nn::Parameter;

use crate::ops::Lowering;
use crate::program::{Attribute, Block, Program, Slot, Source};
use crate::{ElementType, Port};

/// Of graphs within nodes, and of calls to functions. The parser itself stops near this.
const MAX_DEPTH: usize = 30;

fn too_deep() -> String {
    format!("its graphs or functions nest deeper than the limit of {MAX_DEPTH}")
}

pub struct Loaded {
    pub program: Program,
    pub parameters: Vec<Parameter>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub opset: i64,
    pub files: Vec<PathBuf>,
}

pub fn load(path: &Path, device: &Device) -> Result<Loaded> {
    let (mut files, model) = Files::open(path)?;
    let graph = model
        .graph
        .as_ref()
        .filter(|graph| !graph.outputs.is_empty());
    let graph = graph.ok_or_else(|| {
        malformed(
            path,
            "it is not an ONNX model: it has no graph with outputs",
        )
    })?;
    let mut compiler = Compiler::new(&model, &mut files, device)?;
    let (mut main, opset) = (compiler.graph(graph)?, compiler.opset());
    let Compiler {
        mut slots,
        stored,
        mut unsupported,
        ..
    } = compiler;

    let fed = BTreeSet::from_iter(main.inputs.iter().map(|&id| &slots[id].name));
    let mut port = |info| {
        Port::read(info)
            .map_err(|what| *unsupported.entry(what).or_default() += 1)
            .ok()
    };
    let inputs = graph
        .inputs
        .iter()
        .filter(|it| fed.contains(&it.name))
        .filter_map(&mut port)
        .collect();
    let outputs = graph.outputs.iter().filter_map(port).collect();
    if !unsupported.is_empty() {
        let counted = unsupported
            .iter()
            .map(|(what, count)| format!("{what} ({count})"));
        return Err(CoreError::not_implemented(format!(
            "{} needs {}",
            path.display(),
            Vec::from_iter(counted).join(", ")
        )));
    }

    let (mut uses, mut is_random) = (vec![Use::None; slots.len()], false);
    note_uses(&main, &mut uses);
    main.visit(&mut |node| is_random |= node.operator.is_random(node));
    let (mut parameters, mut names) = (Vec::new(), BTreeSet::new());
    for stored in stored.iter().filter(|it| uses[it.id] != Use::None) {
        let is_float = ElementType::from_code(stored.tensor.element_type.into())
            .is_ok_and(ElementType::is_float);
        let is_weight = stored.is_initializer
            && is_float
            && !stored.tensor.dims.is_empty()
            && uses[stored.id] == Use::Operand;
        let (array, slot) = (
            files.array(&stored.tensor, device, !is_weight)?,
            &mut slots[stored.id],
        );
        slot.is_constant = true;
        if !is_weight {
            slot.source = Source::Constant(array);
            continue;
        }
        slot.source = Source::Parameter(parameters.len(), array.kind);
        // Two bodies may each have one of a name.
        let suffix = if names.insert(slot.name.clone()) {
            String::new()
        } else {
            format!("#{}", parameters.len())
        };
        parameters.push(Parameter::new(slot.name.clone() + &suffix, array.tensor));
    }
    mark_constants(&mut main, &mut slots);
    let files = [files.path]
        .into_iter()
        .chain(files.external.into_keys())
        .collect();
    Ok(Loaded {
        program: Program {
            main,
            slots,
            is_random,
        },
        parameters,
        inputs,
        outputs,
        opset,
        files,
    })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    None,
    Operand,
    /// As something that is not learned, such as a scale or a statistic.
    Setting,
}

fn note_uses(block: &Block, uses: &mut [Use]) {
    block
        .outputs
        .iter()
        .for_each(|&id| uses[id] = uses[id].max(Use::Operand));
    for node in &block.nodes {
        for (place, id) in node
            .inputs
            .iter()
            .enumerate()
            .filter_map(|(place, id)| Some((place, (*id)?)))
        {
            uses[id] = uses[id].max(if place < node.operator.learned {
                Use::Operand
            } else {
                Use::Setting
            });
        }
        node.bodies().for_each(|body| note_uses(body, uses));
    }
}

fn mark_constants(block: &mut Block, slots: &mut [Slot]) {
    for node in &mut block.nodes {
        let is_plain = !node.operator.is_random(node)
            && !matches!(node.operator.lowering, Lowering::Control(_));
        node.is_constant = is_plain
            && node
                .inputs
                .iter()
                .flatten()
                .all(|&id| slots[id].is_constant);
        node.outputs
            .iter()
            .flatten()
            .for_each(|&id| slots[id].is_constant = node.is_constant);
        for (_, attribute) in &mut node.attributes {
            if let Attribute::Graph(body) = attribute {
                mark_constants(body, slots);
            }
        }
    }
}
