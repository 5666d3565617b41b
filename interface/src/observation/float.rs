//! Floats that survive JSON, which has no numbers for NaN and infinity.

use alloc::format;
use alloc::vec::Vec;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Scalar;

/// One `f64`.
pub(super) mod wide {
    use super::*;

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        Scalar::Float(*value).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        match Scalar::deserialize(deserializer)? {
            Scalar::Bool(flag) => Err(de::Error::invalid_type(
                de::Unexpected::Bool(flag),
                &"a number",
            )),
            number => Ok(number.to_f64()),
        }
    }
}

/// A list of `f32`.
pub(super) mod singles {
    use super::*;

    pub fn serialize<S: Serializer>(values: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(values.iter().copied().map(Single))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f32>, D::Error> {
        let values = Vec::<Single>::deserialize(deserializer)?;
        Ok(values.into_iter().map(|Single(value)| value).collect())
    }
}

struct Single(f32);

impl Serialize for Single {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.0.is_finite() {
            serializer.serialize_f32(self.0)
        } else {
            wide::serialize(&self.0.into(), serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Single {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wide = wide::deserialize(deserializer)?;
        let single = wide as f32;
        if single.is_infinite() && wide.is_finite() {
            return Err(de::Error::custom(format!("{wide:e} is too large for f32")));
        }
        Ok(Self(single))
    }
}
