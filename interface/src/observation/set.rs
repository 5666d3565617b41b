//! Observations by path.

use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{ObservationError, ObservationValue};

/// Values by path, which also remembers the order that they came in.
///
/// It serializes as `{"values": {path: value}}` in path order. If execution order differs, a list
/// of the paths follows as `"order"`; without one, the order in the file is execution order.
///
/// Two sets are equal when their paths and values are, in whatever order they came.
#[derive(Debug, Clone, Default)]
pub struct ObservationSet {
    values: BTreeMap<String, ObservationValue>,
    /// Each key of `values`, once.
    order: Vec<String>,
}

impl ObservationSet {
    /// A set with no values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value, last in execution order. The path must be new and not empty.
    pub fn insert(
        &mut self,
        path: impl Into<String>,
        value: ObservationValue,
    ) -> Result<(), ObservationError> {
        match self.values.entry(path.into()) {
            Entry::Occupied(taken) => Err(ObservationError::DuplicatePath(taken.key().clone())),
            Entry::Vacant(free) if free.key().is_empty() => Err(ObservationError::EmptyPath),
            Entry::Vacant(free) => {
                self.order.push(free.key().clone());
                free.insert(value);
                Ok(())
            }
        }
    }

    /// The value at `path`.
    pub fn get(&self, path: &str) -> Option<&ObservationValue> {
        self.values.get(path)
    }

    /// The paths and values, in path order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &ObservationValue)> {
        self.values
            .iter()
            .map(|(path, value)| (path.as_str(), value))
    }

    /// The paths and values, in the order that they were added.
    pub fn iter_in_execution_order(&self) -> impl Iterator<Item = (&str, &ObservationValue)> {
        self.order
            .iter()
            .map(|path| (path.as_str(), &self.values[path]))
    }

    /// The number of paths.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Whether there are no paths.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// The same values, with `prefix` and a dot before each path. The prefix must not be empty.
    pub fn prefixed(self, prefix: &str) -> Result<Self, ObservationError> {
        if prefix.is_empty() {
            return Err(ObservationError::EmptyPath);
        }
        let nest = |path| format!("{prefix}.{path}");
        Ok(Self {
            values: self
                .values
                .into_iter()
                .map(|(path, value)| (nest(path), value))
                .collect(),
            order: self.order.into_iter().map(nest).collect(),
        })
    }

    /// Adds the values of `other` after these. If a path is in both, nothing changes.
    pub fn extend(&mut self, other: Self) -> Result<(), ObservationError> {
        if let Some(shared) = other
            .values
            .keys()
            .find(|&path| self.values.contains_key(path))
        {
            return Err(ObservationError::DuplicatePath(shared.clone()));
        }
        self.values.extend(other.values);
        self.order.extend(other.order);
        Ok(())
    }
}

impl PartialEq for ObservationSet {
    fn eq(&self, other: &Self) -> bool {
        self.values == other.values
    }
}

impl Serialize for ObservationSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let reordered = !self.order.is_sorted();
        let mut fields =
            serializer.serialize_struct("ObservationSet", 1 + usize::from(reordered))?;
        fields.serialize_field("values", &self.values)?;
        if reordered {
            fields.serialize_field("order", &self.order)?;
        }
        fields.end()
    }
}

impl<'de> Deserialize<'de> for ObservationSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename = "ObservationSet")]
        struct Fields {
            #[serde(deserialize_with = "read_values")]
            values: ObservationSet,
            order: Option<Vec<String>>,
        }
        let Fields {
            values: mut set,
            order,
        } = Fields::deserialize(deserializer)?;
        if let Some(order) = order {
            let mut unlisted: BTreeSet<_> = set.values.keys().collect();
            let surplus = order.iter().find(|path| !unlisted.remove(path));
            if let Some(path) = surplus.or(unlisted.first().copied()) {
                let message = format!("`{path}` must be once in `values` and once in `order`");
                return Err(de::Error::custom(message));
            }
            set.order = order;
        }
        Ok(set)
    }
}

/// Reads a map through `insert`, since a derived reader would let a duplicate win silently.
fn read_values<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObservationSet, D::Error> {
    struct Values;

    impl<'de> de::Visitor<'de> for Values {
        type Value = ObservationSet;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map from paths to observations")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<ObservationSet, A::Error> {
            let mut set = ObservationSet::new();
            while let Some(path) = map.next_key::<String>()? {
                let value = map
                    .next_value()
                    .map_err(|error| de::Error::custom(format!("`{path}`: {error}")))?;
                set.insert(path, value).map_err(de::Error::custom)?;
            }
            Ok(set)
        }
    }

    deserializer.deserialize_map(Values)
}
