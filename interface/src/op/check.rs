//! The checks that shape rules share.

use alloc::format;

use crate::backend::Operand;
use crate::error::require;
use crate::one_or_more::OneOrMore;
use crate::{CoreError, DType, Result, Spec};

pub(crate) type Specs = OneOrMore<Spec>;

pub(super) fn one(spec: Spec) -> Specs {
    Specs::One(spec)
}

/// Values, and the `u32` positions that they came from.
pub(super) fn with_positions(shape: &[usize], dtype: DType) -> Specs {
    Specs::More(alloc::vec![
        Spec::new(shape, dtype),
        Spec::new(shape, DType::U32)
    ])
}

/// The dtypes that an op takes.
#[derive(Clone, Copy)]
pub(super) enum Takes {
    Any,
    Floats,
    Numbers,
    Integers,
    IntegersOrBool,
    Bool,
}

impl Takes {
    #[inline]
    pub(super) fn allows(self, dtype: DType) -> bool {
        match self {
            Self::Any => true,
            Self::Floats => dtype.is_float(),
            Self::Numbers => dtype != DType::Bool,
            Self::Integers => dtype.is_integer(),
            Self::IntegersOrBool => !dtype.is_float(),
            Self::Bool => dtype == DType::Bool,
        }
    }

    pub(super) fn in_words(self) -> &'static str {
        match self {
            Self::Any => "any dtype",
            Self::Floats => "a float dtype",
            Self::Numbers => "a float or integer dtype",
            Self::Integers => "an integer dtype",
            Self::IntegersOrBool => "an integer dtype or bool",
            Self::Bool => "bool",
        }
    }
}

/// A call being checked, with the checks that many ops share.
#[derive(Clone, Copy)]
pub(super) struct Check<'a> {
    pub(super) op: &'a str,
    pub(super) inputs: &'a [Operand],
}

impl<'a> Check<'a> {
    #[inline]
    pub(super) fn operands<const N: usize>(self) -> Result<&'a [Operand; N]> {
        self.inputs.try_into().map_err(|_| self.wrong_count(N))
    }

    /// `N` operands, and one more that may be left out.
    pub(super) fn operands_and_option<const N: usize>(
        self,
    ) -> Result<(&'a [Operand; N], Option<&'a Operand>)> {
        match self.inputs.split_first_chunk() {
            Some((required, rest)) if rest.len() <= 1 => Ok((required, rest.first())),
            _ => Err(self.wrong_count(N)),
        }
    }

    #[cold]
    pub(super) fn wrong_count(self, expected: usize) -> CoreError {
        CoreError::invalid_argument(
            self.op,
            format!("expected {expected} operands, got {}", self.inputs.len()),
        )
    }

    #[inline]
    pub(super) fn dtype(self, dtype: DType, takes: Takes) -> Result<DType> {
        require!(
            takes.allows(dtype),
            self.op,
            "expected {}, got {dtype}",
            takes.in_words()
        );
        Ok(dtype)
    }

    /// The one dtype of `first` and `others`.
    #[inline]
    pub(super) fn same_dtype<'t>(
        self,
        first: &Operand,
        others: impl IntoIterator<Item = &'t Operand>,
        takes: Takes,
    ) -> Result<DType> {
        let dtype = first.dtype();
        for other in others.into_iter().map(Operand::dtype) {
            require!(
                other == dtype,
                self.op,
                "dtypes {dtype} and {other} differ; cast one of them"
            );
        }
        self.dtype(dtype, takes)
    }

    /// The size of `dim`.
    pub(super) fn size(self, x: &Operand, dim: usize) -> Result<usize> {
        require!(
            dim < x.rank(),
            self.op,
            "dim {dim} is out of range for rank {}",
            x.rank()
        );
        Ok(x.shape()[dim])
    }

    pub(super) fn ascending_dims(self, x: &Operand, dims: &[usize]) -> Result<()> {
        require!(
            dims.is_sorted_by(|a, b| a < b),
            self.op,
            "dims {dims:?} repeat or are out of order"
        );
        dims.iter().try_for_each(|&dim| self.size(x, dim).map(drop))
    }

    /// The shape of the operand called `role`, which must have rank `N`.
    pub(super) fn ranked<const N: usize>(self, role: &str, x: &Operand) -> Result<[usize; N]> {
        x.shape().try_into().map_err(|_| {
            CoreError::invalid_argument(
                self.op,
                format!("{role} must have rank {N}, got shape {:?}", x.shape()),
            )
        })
    }

    pub(super) fn shaped(self, role: &str, x: &Operand, shape: &[usize]) -> Result<()> {
        require!(
            x.shape() == shape,
            self.op,
            "{role} must have shape {shape:?}, got {:?}",
            x.shape()
        );
        Ok(())
    }

    pub(super) fn last_size(self, x: &Operand) -> Result<usize> {
        require!(
            x.rank() > 0,
            self.op,
            "expected at least one dim, got shape []"
        );
        Ok(x.shape()[x.rank() - 1])
    }

    /// Checks `index` as positions in a dim of `size`. Its values are the backend's to check.
    pub(super) fn index(self, index: &Operand, size: usize) -> Result<()> {
        let dtype = index.dtype();
        let known = matches!(dtype, DType::U32 | DType::I32 | DType::I64);
        require!(
            known,
            self.op,
            "indices must be u32, i32 or i64, got {dtype}"
        );
        if size == 0 && index.numel() > 0 {
            return Err(CoreError::index_out_of_range(self.op, None, 0));
        }
        Ok(())
    }

    /// Checks that positions up to `size` fit the `u32` that ops return them in.
    pub(super) fn countable(self, size: usize) -> Result<()> {
        require!(
            u32::try_from(size).is_ok(),
            self.op,
            "a size of {size} is more than u32 can count"
        );
        Ok(())
    }

    pub(super) fn eps(self, eps: f64) -> Result<()> {
        require!(
            eps.is_finite() && eps >= 0.0,
            self.op,
            "eps must be finite and not negative, got {eps}"
        );
        Ok(())
    }
}
