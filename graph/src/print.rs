//! A graph as text, and for Graphviz.

use std::fmt::{self, Display, Write};

use serde_json::Value;
use tensorjack::op::Op;

use crate::graph::{Graph, Id};

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// Each setting as `name=value`.
fn attributes(op: &Op) -> Vec<String> {
    // The family and then the variant each wrap the fields.
    let unwrap = |value: Value| value.as_object()?.values().next().cloned();
    let fields = serde_json::to_value(op)
        .ok()
        .and_then(unwrap)
        .and_then(unwrap);
    let fields = fields.iter().filter_map(Value::as_object).flatten();
    let is_news = |(name, value): &(&String, &Value)| {
        *name != "origin" && *value != op.name() && **value != false
    };
    fields
        .filter(is_news)
        .map(|(name, value)| format!("{name}={value}").replace('"', ""))
        .collect()
}

impl Graph {
    fn typed(&self, id: Id) -> String {
        let spec = self.spec(id);
        format!("%{id}: {}{:?}", spec.dtype(), spec.shape())
    }

    /// The graph in Graphviz's language, for `dot -Tsvg`.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph {\n  node [shape=box];\n");
        let mut line =
            |text: fmt::Arguments<'_>| writeln!(dot, "  {text};").expect("a string takes any text");
        for id in 0..self.inputs {
            line(format_args!(
                "v{id} [shape=ellipse, label={:?}]",
                self.typed(id)
            ));
        }
        for (id, _) in self.constants() {
            line(format_args!(
                "v{id} [shape=plain, label={:?}]",
                self.typed(id)
            ));
        }
        // An op goes by its first result.
        let maker = |id: Id| self.node_of(id).map_or(id, |node| node.outputs[0]);
        for node in &self.nodes {
            let results = node.outputs.iter().map(|&id| self.typed(id));
            let lines = [node.op.name().into()]
                .into_iter()
                .chain(attributes(&node.op))
                .chain(results);
            line(format_args!(
                "v{} [label={:?}]",
                node.outputs[0],
                Vec::from_iter(lines).join("\n")
            ));
            for &id in &node.inputs {
                line(format_args!(
                    "v{} -> v{} [label=\"%{id}\"]",
                    maker(id),
                    node.outputs[0]
                ));
            }
        }
        for (place, &id) in self.outputs.iter().enumerate() {
            line(format_args!("output{place} [shape=ellipse]"));
            line(format_args!(
                "v{} -> output{place} [label=\"%{id}\"]",
                maker(id)
            ));
        }
        dot + "}\n"
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| format!("%{id}")));
        (0..self.inputs).try_for_each(|id| writeln!(f, "{} = input", self.typed(id)))?;
        self.constants()
            .try_for_each(|(id, _)| writeln!(f, "{} = constant", self.typed(id)))?;
        for node in &self.nodes {
            let results = list(node.outputs.iter().map(|&id| self.typed(id)));
            let arguments = list(names(&node.inputs).into_iter().chain(attributes(&node.op)));
            writeln!(f, "{results} = {}({arguments})", node.op.name())?;
        }
        write!(f, "return {}", list(names(&self.outputs)))
    }
}
