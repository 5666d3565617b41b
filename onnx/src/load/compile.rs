//! Resolving names and operators, and inlining functions.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::mem::replace;

use tensorjack::{CoreError, Device, Result};
use tensorjack_files::malformed;

use super::file::Files;
use super::{MAX_DEPTH, order, too_deep};
use crate::program::{Attribute, Block, Id, Node, Slot};
use crate::proto::{self, kind};
use crate::{ElementType, Port, ops};

const NEWEST_OPSET: i64 = 27;
/// Functions that call functions can multiply a small file.
const MAX_PARTS: usize = 1 << 21;

/// An initializer, or the value of a `Constant` node.
pub struct Stored<'a> {
    pub id: Id,
    pub tensor: Cow<'a, proto::Tensor>,
    pub is_initializer: bool,
}

/// What the nodes of a model, or of one call to a function, can see.
#[derive(Default)]
struct Context<'a> {
    /// Innermost last. A function's operand that is left out has no value.
    scopes: Vec<HashMap<&'a str, Option<Id>>>,
    arguments: HashMap<&'a str, &'a proto::Attribute>,
    opset: i64,
    /// Keeps the names within a call apart from all others.
    prefix: String,
}

pub struct Compiler<'a, 'b> {
    functions: HashMap<[&'a str; 3], &'a proto::Function>,
    files: &'b mut Files,
    device: &'b Device,
    context: Context<'a>,
    depth: usize,
    /// Nodes, values, operands and attributes so far.
    parts: usize,
    pub slots: Vec<Slot>,
    pub stored: Vec<Stored<'a>>,
    /// How often each is needed.
    pub unsupported: BTreeMap<String, usize>,
}

fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

fn opset(imports: &[proto::Opset]) -> Option<i64> {
    imports
        .iter()
        .find(|it| domain(&it.domain).is_empty())
        .map(|it| it.version)
}

impl<'a, 'b> Compiler<'a, 'b> {
    pub fn new(model: &'a proto::Model, files: &'b mut Files, device: &'b Device) -> Result<Self> {
        if model.opsets.is_empty() {
            return Err(malformed(
                &files.path,
                "it names no opset; it may be cut off",
            ));
        }
        let functions = model
            .functions
            .iter()
            .map(|it| ([domain(&it.domain), &*it.name, &*it.overload], it));
        Ok(Self {
            functions: functions.collect(),
            files,
            device,
            context: Context {
                opset: opset(&model.opsets).unwrap_or(NEWEST_OPSET),
                ..Context::default()
            },
            depth: 0,
            parts: 0,
            slots: Vec::new(),
            stored: Vec::new(),
            unsupported: BTreeMap::new(),
        })
    }

    pub fn opset(&self) -> i64 {
        self.context.opset
    }

    fn damaged(&self, problem: impl Display) -> CoreError {
        malformed(&self.files.path, problem)
    }

    fn lack(&mut self, what: impl Into<String>) {
        *self.unsupported.entry(what.into()).or_default() += 1;
    }

    fn spend(&mut self, parts: usize) -> Result<()> {
        self.parts += parts;
        match self.parts > MAX_PARTS {
            true => Err(self.damaged(format_args!("with functions inlined, it is over the limit of {MAX_PARTS} nodes, values and attributes"))),
            false => Ok(()),
        }
    }

    fn deeper<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(self.damaged(too_deep()));
        }
        work(self).inspect(|_| self.depth -= 1)
    }

    fn scope(&mut self) -> &mut HashMap<&'a str, Option<Id>> {
        self.context
            .scopes
            .last_mut()
            .expect("a graph or a call has opened one")
    }

    fn declare(&mut self, name: &'a str) -> Result<Id> {
        let (id, full) = (self.slots.len(), format!("{}{name}", self.context.prefix));
        self.spend(1 + full.len() / 256)?;
        self.slots.push(Slot {
            name: full,
            ..Slot::default()
        });
        match self.scope().insert(name, Some(id)) {
            Some(_) => Err(self.damaged(format_args!("two values are called {name:?}"))),
            None => Ok(id),
        }
    }

    fn find(&self, name: &str) -> Result<Option<Id>> {
        let found = self
            .context
            .scopes
            .iter()
            .rev()
            .find_map(|scope| scope.get(name).copied());
        found
            .or(name.is_empty().then_some(None))
            .ok_or_else(|| self.damaged(format_args!("nothing makes the value {name:?}")))
    }

    fn store(&mut self, id: Id, tensor: Cow<'a, proto::Tensor>, is_initializer: bool) {
        match ElementType::from_code(tensor.element_type.into()) {
            Ok(_) => self.stored.push(Stored {
                id,
                tensor,
                is_initializer,
            }),
            Err(what) => self.lack(what),
        }
    }

    pub fn graph(&mut self, graph: &'a proto::Graph) -> Result<Block> {
        let first = self.slots.len();
        self.context.scopes.push(HashMap::new());
        if !graph.sparse_initializers.is_empty() {
            return Err(CoreError::not_implemented(format!(
                "{} needs sparse initializers",
                self.files.path.display()
            )));
        }
        for tensor in &graph.initializers {
            let id = self.declare(&tensor.name)?;
            self.store(id, Cow::Borrowed(tensor), true);
        }
        // Older files list their weights among their inputs.
        let fed = Vec::from_iter(
            graph
                .inputs
                .iter()
                .filter(|it| !self.scope().contains_key(&*it.name)),
        );
        let inputs = fed
            .into_iter()
            .map(|it| self.declare(&it.name))
            .collect::<Result<Vec<_>>>()?;
        let mut nodes = Vec::new();
        self.nodes(&graph.nodes, &[], &mut nodes)?;
        let output = |it: &proto::ValueInfo| {
            self.find(&it.name)?
                .ok_or_else(|| self.damaged("an output has no name"))
        };
        let outputs = graph
            .outputs
            .iter()
            .map(output)
            .collect::<Result<Vec<_>>>()?;
        self.context.scopes.pop();
        let declared = graph.outputs.iter().map(|it| Port::read(it).ok()).collect();
        let block = Block {
            inputs,
            nodes,
            outputs,
            declared,
            captures: Vec::new(),
        };
        order::arrange(block, first)
            .map_err(|name| self.damaged(format_args!("node {name:?} depends on itself")))
    }

    /// `bound` are the results that have their values already, as a function's outputs do.
    fn nodes(
        &mut self,
        nodes: &'a [proto::Node],
        bound: &[&str],
        out: &mut Vec<Node>,
    ) -> Result<()> {
        // Tools leave nodes out of order, so every name comes before any use.
        for name in nodes.iter().flat_map(|node| &node.outputs) {
            if !name.is_empty() && !bound.contains(&&**name) {
                self.declare(name)?;
            }
        }
        nodes.iter().try_for_each(|node| self.node(node, out))
    }

    fn node(&mut self, node: &'a proto::Node, out: &mut Vec<Node>) -> Result<()> {
        self.spend(1 + node.inputs.len() + node.attributes.len())?;
        let (number, op_type, domain, opset) = (
            self.parts,
            &*node.op_type,
            domain(&node.domain),
            self.context.opset,
        );
        let [inputs, outputs] = [&node.inputs, &node.outputs].map(|names| {
            names
                .iter()
                .map(|name| self.find(name))
                .collect::<Result<Vec<_>>>()
        });
        let (inputs, outputs) = (inputs?, outputs?);
        let given = node
            .attributes
            .iter()
            .filter_map(|it| match &*it.reference {
                "" => Some((&*it.name, it)),
                name => Some((&*it.name, *self.context.arguments.get(name)?)),
            });
        let given = Vec::from_iter(given);
        let name = match (&*node.name, outputs.iter().flatten().next()) {
            ("", Some(&id)) => self.slots[id].name.clone(),
            (name, _) => format!("{}{name}", self.context.prefix),
        };
        if let Some(function) = self
            .functions
            .get(&[domain, op_type, &node.overload])
            .copied()
        {
            return self
                .deeper(|this| this.inline(function, &name, [&inputs, &outputs], given, out));
        }
        if domain.is_empty() && opset > NEWEST_OPSET {
            self.lack(format!(
                "opset {opset}, where {NEWEST_OPSET} is the newest known"
            ));
        }
        if let ("", "Constant", &[(form, value)], &[Some(id)]) =
            (domain, op_type, &*given, &*outputs)
        {
            match constant(form, value) {
                Some(tensor) => self.store(id, tensor, false),
                None => self.lack(format!("Constant with {form}")),
            }
            return Ok(());
        }
        let attributes = given
            .iter()
            .map(|&(name, it)| Ok((name.to_owned(), self.attribute(name, it)?)));
        let attributes = attributes.collect::<Result<Vec<_>>>()?;
        let is_outdated = opset < 7 && given.iter().any(|it| it.0 == "broadcast")
            || (op_type == "Scan" && opset < 9);
        match ops::find(domain, op_type) {
            None if domain.is_empty() => self.lack(op_type),
            None => self.lack(format!("{domain}.{op_type}")),
            Some(_) if is_outdated => self.lack(format!("{op_type} of opset {opset}")),
            Some(operator) => {
                let (op_type, frees) = (op_type.into(), Vec::new());
                out.push(Node {
                    number,
                    name,
                    op_type,
                    operator,
                    opset,
                    inputs,
                    outputs,
                    attributes,
                    frees,
                    is_constant: false,
                });
            }
        }
        Ok(())
    }

    fn inline(
        &mut self,
        function: &'a proto::Function,
        name: &str,
        [inputs, outputs]: [&[Option<Id>]; 2],
        given: Vec<(&'a str, &'a proto::Attribute)>,
        out: &mut Vec<Node>,
    ) -> Result<()> {
        self.spend(
            function.inputs.len() + function.outputs.len().pow(2) + function.defaults.len(),
        )?;
        if inputs.len() > function.inputs.len() || outputs.len() > function.outputs.len() {
            return Err(self.damaged(format_args!(
                "node {name:?} has more operands or results than its function"
            )));
        }
        let operands = function
            .inputs
            .iter()
            .map(|it| &**it)
            .zip(inputs.iter().copied().chain(std::iter::repeat(None)));
        let results = function
            .outputs
            .iter()
            .map(|it| &**it)
            .zip(outputs.iter().copied());
        let results = Vec::from_iter(results.filter(|it| it.1.is_some()));
        let context = Context {
            scopes: vec![operands.chain(results.clone()).collect()],
            arguments: function
                .defaults
                .iter()
                .map(|it| (&*it.name, it))
                .chain(given)
                .collect(),
            opset: opset(&function.opsets).unwrap_or(self.context.opset),
            prefix: format!("{name}/"),
        };
        let outer = replace(&mut self.context, context);
        self.nodes(
            &function.nodes,
            &Vec::from_iter(results.iter().map(|it| it.0)),
            out,
        )?;
        self.context = outer;
        Ok(())
    }

    fn attribute(&mut self, name: &str, it: &'a proto::Attribute) -> Result<Attribute> {
        self.spend((it.ints.len() + it.floats.len() + it.text.len()) / 32 + it.texts.len())?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        if let ("to", Err(what)) = (name, ElementType::from_code(it.int)) {
            self.lack(what);
        }
        Ok(match (it.kind, &it.tensor, &it.graph) {
            (kind::FLOAT, ..) => Attribute::Float(it.float.into()),
            (kind::INT, ..) => Attribute::Int(it.int),
            (kind::TEXT, ..) => Attribute::Text(text(&it.text)),
            (kind::FLOATS, ..) => {
                Attribute::Floats(it.floats.iter().copied().map(f64::from).collect())
            }
            (kind::INTS, ..) => Attribute::Ints(it.ints.clone()),
            (kind::TEXTS, ..) => Attribute::Texts(it.texts.iter().map(|it| text(it)).collect()),
            (_, Some(tensor), _) if tensor.dims.iter().all(|&size| size == 1) => {
                Attribute::Tensor(self.files.array(tensor, self.device, true)?)
            }
            (_, _, Some(graph)) => Attribute::Graph(self.deeper(|this| this.graph(graph))?),
            _ => Attribute::Other,
        })
    }
}

fn constant<'a>(form: &str, value: &'a proto::Attribute) -> Option<Cow<'a, proto::Tensor>> {
    let floats = |all: &[f32]| {
        (
            1,
            all.len(),
            Vec::from_iter(all.iter().flat_map(|it| it.to_le_bytes())),
        )
    };
    let ints = |all: &[i64]| {
        (
            7,
            all.len(),
            Vec::from_iter(all.iter().flat_map(|it| it.to_le_bytes())),
        )
    };
    let (element_type, len, raw) = match form {
        "value" => return value.tensor.as_deref().map(Cow::Borrowed),
        "value_float" => floats(&[value.float]),
        "value_floats" => floats(&value.floats),
        "value_int" => ints(&[value.int]),
        "value_ints" => ints(&value.ints),
        _ => return None,
    };
    let dims = Vec::from_iter(form.ends_with('s').then_some(len as i64));
    Some(Cow::Owned(proto::Tensor {
        dims,
        element_type,
        raw: raw.into(),
        ..Default::default()
    }))
}
