//! Observation files and `diff`. Shadow runs are tested beside the planted faults.

mod diff;
mod files;
mod memory;

use tensorjack::observation::{
    ObservationSet, ObservationValue, TensorObservation, TensorObservationData,
};

fn tensor(shape: &[usize], data: TensorObservationData) -> ObservationValue {
    ObservationValue::Tensor(TensorObservation::new(shape.into(), data).unwrap())
}

fn floats(shape: &[usize], values: &[f32]) -> ObservationValue {
    tensor(shape, TensorObservationData::F32(values.into()))
}

fn set<'a>(values: impl IntoIterator<Item = (&'a str, ObservationValue)>) -> ObservationSet {
    let mut set = ObservationSet::new();
    for (path, value) in values {
        set.insert(path, value).unwrap();
    }
    set
}

/// The bytes of a safetensors file.
fn safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}
