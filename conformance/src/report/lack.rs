//! Why a case is unsupported.

use std::mem::{Discriminant, discriminant};

use tensorjack::{CoreError, DType};

/// What a case needed that the device or the host does not have.
#[derive(Debug)]
pub(crate) struct Lack {
    pub kind: LackKind,
    pub message: String,
}

/// Messages name ops and sizes, so cases are counted by this.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum LackKind {
    DType(DType),
    Limit(Discriminant<CoreError>),
    Feature(&'static str),
}

impl From<&CoreError> for Lack {
    fn from(error: &CoreError) -> Self {
        let kind = match *error {
            CoreError::Unsupported { dtype, .. } => LackKind::DType(dtype),
            _ => LackKind::Limit(discriminant(error)),
        };
        let message = error.to_string();
        Self { kind, message }
    }
}

impl From<&'static str> for Lack {
    fn from(reason: &'static str) -> Self {
        Self {
            kind: LackKind::Feature(reason),
            message: reason.into(),
        }
    }
}
