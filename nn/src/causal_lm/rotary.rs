//! Rotary position embeddings.

use std::sync::Arc;

use tensorjack::{CoreError, DType, Device, Result, Tensor};

/// The angles of rotary position embeddings. [`KvCache::rotary`](crate::KvCache::rotary) gives their tables.
#[derive(Debug, Clone, PartialEq)]
pub struct Rotary {
    frequencies: Arc<[f32]>,
    magnitude: f64,
    /// The angles of every position in a text that is longer than this.
    long: Option<(usize, Arc<Self>)>,
}

impl Rotary {
    /// The usual angles: pair `i` of a head's elements turns `theta^(-2i / head_dim)` radians a position.
    pub fn new(head_dim: usize, theta: f64) -> Self {
        let frequency = |pair| theta.powf(-2.0 * pair as f64 / head_dim as f64);
        Self::from_frequencies((0..head_dim / 2).map(frequency), 1.0)
    }

    /// Any radians a position, one for each pair. The cosines and sines are multiplied by `magnitude`.
    pub fn from_frequencies(frequencies: impl IntoIterator<Item = f64>, magnitude: f64) -> Self {
        Self {
            // Models are trained with angles that are rounded to f32, so they are rounded here too.
            frequencies: frequencies.into_iter().map(|each| each as f32).collect(),
            magnitude,
            long: None,
        }
    }

    /// LongRoPE: a text of more than `threshold` positions has the angles of `long`.
    pub(crate) fn with_long(self, threshold: usize, long: Self) -> Self {
        Self {
            long: Some((threshold, long.into())),
            ..self
        }
    }

    pub(super) fn threshold(&self) -> Option<usize> {
        self.long.as_ref().map(|&(threshold, _)| threshold)
    }

    pub(super) fn for_length(&self, len: usize) -> &Self {
        match &self.long {
            Some((threshold, long)) if len > *threshold => long,
            _ => self,
        }
    }

    /// Cosines and sines, as `[positions, pairs]`.
    pub(super) fn tables(
        &self,
        positions: usize,
        dtype: DType,
        device: &Device,
    ) -> Result<[Tensor; 2]> {
        let frequencies = &self.frequencies;
        let table = |function: fn(f64) -> f64| {
            let angles =
                (0..positions).flat_map(|at| frequencies.iter().map(move |each| at as f32 * each));
            let mut values = Vec::new();
            values
                .try_reserve_exact(positions.saturating_mul(frequencies.len()))
                .map_err(|error| {
                    CoreError::oom(format!("no room for the angles of {positions} positions"))
                        .with_source(error)
                })?;
            values.extend(angles.map(|angle| (function(angle.into()) * self.magnitude) as f32));
            Tensor::from_vec(values, [positions, frequencies.len()], device)?.cast(dtype)
        };
        Ok([table(f64::cos)?, table(f64::sin)?])
    }
}
