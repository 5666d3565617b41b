//! What the methods that are made of other ops share.

use alloc::vec::Vec;

use super::Tensor;
use crate::Result;
use crate::error::require;

impl Tensor {
    /// Runs `steps`, whose errors are blamed on the method `name`.
    pub(crate) fn composed(name: &str, steps: impl FnOnce() -> Result<Self>) -> Result<Self> {
        steps().map_err(|error| error.within(name))
    }

    /// Runs `steps` on floats of one dtype, with half types widened first and rounded once.
    pub(crate) fn in_accumulator<const N: usize>(
        name: &str,
        operands: [&Self; N],
        steps: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        let dtype = operands[0].dtype();
        for other in operands.map(Self::dtype) {
            require!(
                other == dtype,
                name,
                "dtypes {dtype} and {other} differ; cast one of them"
            );
        }
        require!(
            dtype.is_float(),
            name,
            "expected a float dtype, got {dtype}"
        );
        Self::composed(name, || {
            let wide = operands.iter().map(|x| x.cast(dtype.accumulator()));
            let wide = wide.collect::<Result<Vec<_>>>()?;
            steps(core::array::from_fn(|position| &wide[position]))?.cast(dtype)
        })
    }

    /// `function` of each element but the zeros, which give `at_zero` and get no gradient.
    pub(crate) fn apart_from_zero(
        &self,
        at_zero: f64,
        function: impl FnOnce(&Self) -> Result<Self>,
    ) -> Result<Self> {
        let is_zero = self.eq(0)?;
        function(&self.masked_fill(&is_zero, 1)?)?.masked_fill(&is_zero, at_zero)
    }
}
