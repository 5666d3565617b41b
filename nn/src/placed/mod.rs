//! Matrices that are not wholly on their device.

mod in_file;
mod split;

use std::sync::Arc;

pub(crate) use in_file::InFile;
pub(crate) use split::{Shard, Split, share};
use tensorjack::{CoreError, Result, Tensor, Weight};

use crate::ParameterValue;

/// A matrix that stays in its file, or whose rows are split over ranks. It multiplies as a whole one does.
#[derive(Debug, Clone)]
pub struct Placed(Arc<Place>);

#[derive(Debug)]
enum Place {
    InFile(InFile),
    Shard(Shard),
}

impl From<InFile> for ParameterValue {
    fn from(matrix: InFile) -> Self {
        Self::Placed(Placed(Arc::new(Place::InFile(matrix))))
    }
}

impl From<Shard> for ParameterValue {
    fn from(matrix: Shard) -> Self {
        Self::Placed(Placed(Arc::new(Place::Shard(matrix))))
    }
}

impl Placed {
    pub(crate) fn shape(&self) -> [usize; 2] {
        match &*self.0 {
            Place::InFile(matrix) => matrix.shape(),
            Place::Shard(matrix) => matrix.shape,
        }
    }

    pub(crate) fn storage(&self) -> Vec<&Tensor> {
        match &*self.0 {
            Place::InFile(matrix) => vec![&matrix.stand_in],
            Place::Shard(matrix) => matrix.own.storage(),
        }
    }

    pub(crate) fn weight(&self) -> &dyn Weight {
        match &*self.0 {
            Place::InFile(matrix) => matrix,
            Place::Shard(matrix) => matrix,
        }
    }

    pub(crate) fn whole(&self) -> Result<ParameterValue> {
        match &*self.0 {
            Place::InFile(matrix) => matrix.value(),
            Place::Shard(_) => Err(CoreError::not_implemented(
                "saving or moving a matrix that is split over ranks",
            )),
        }
    }
}

impl ParameterValue {
    pub(crate) fn in_file(&self) -> Option<&InFile> {
        match self {
            Self::Placed(Placed(place)) if let Place::InFile(matrix) = &**place => Some(matrix),
            _ => None,
        }
    }

    pub(crate) fn shard(&self) -> Option<&Shard> {
        match self {
            Self::Placed(Placed(place)) if let Place::Shard(matrix) = &**place => Some(matrix),
            _ => None,
        }
    }

    /// This rank's rows, on the device.
    pub(crate) fn local(&self) -> Result<Self> {
        match self.in_file() {
            Some(matrix) => matrix.value(),
            None => Ok(self.shard().map_or(self, |it| &it.own).clone()),
        }
    }
}
