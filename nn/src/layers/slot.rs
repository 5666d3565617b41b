//! Adapters on an embedding's table.

use tensorjack::{Result, Tensor};

use crate::{Adapter, Module};

/// The place for an adapter on an embedding, or on an output layer that is tied to one.
#[derive(Debug)]
pub(crate) struct AdapterSlot {
    path: String,
    /// The path of the embedding whose table is used.
    table: String,
    adapter: Option<Box<dyn Adapter>>,
}

impl AdapterSlot {
    pub(crate) fn embedding(path: &str) -> Self {
        Self::tied_head(path, path)
    }

    pub(crate) fn tied_head(path: &str, table: &str) -> Self {
        Self {
            path: path.into(),
            table: table.into(),
            adapter: None,
        }
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn table(&self) -> &str {
        &self.table
    }

    pub(crate) fn has_adapter(&self) -> bool {
        self.adapter.is_some()
    }

    pub(crate) fn set_adapter(&mut self, adapter: Option<Box<dyn Adapter>>) {
        self.adapter = adapter;
    }

    pub(crate) fn adapt(&self, x: &Tensor, output: Tensor) -> Result<Tensor> {
        match &self.adapter {
            Some(adapter) => adapter.adapt(x, output),
            None => Ok(output),
        }
    }
}

impl Module for AdapterSlot {
    fn children(&self) -> Vec<&dyn Module> {
        self.adapter.iter().map(|it| &**it as _).collect()
    }

    fn children_mut(&mut self) -> Vec<&mut dyn Module> {
        self.adapter.iter_mut().map(|it| &mut **it as _).collect()
    }
}
