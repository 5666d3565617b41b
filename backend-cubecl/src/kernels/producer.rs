//! The ops that wait, so that the elementwise ops on either side can join their kernels.

use tensorjack::{DType, Result};

use super::{Normalize, Product, Reduce, product};
use crate::device::{Array, Gpu};
use crate::fusion::{Fused, Source};

/// An op that is ready to launch, but for where its results go.
pub(crate) enum Producer {
    Product(Box<Product>),
    Reduce(Box<Reduce>),
    Normalize(Box<Normalize>),
}

impl Producer {
    /// How many results it has.
    pub(crate) fn count(&self) -> usize {
        match self {
            Producer::Product(product) => product.count(),
            Producer::Reduce(reduce) => reduce.count(),
            Producer::Normalize(normalize) => normalize.x().layout.numel(),
        }
    }

    pub(crate) fn dtype(&self) -> DType {
        match self {
            Producer::Product(product) => product.dtype(),
            Producer::Reduce(reduce) => reduce.x.dtype,
            Producer::Normalize(normalize) => normalize.x().dtype,
        }
    }

    /// How many buffers it reads.
    pub(crate) fn buffers(&self) -> usize {
        match self {
            Producer::Product(product) => product.sources().map(Source::buffers).sum(),
            Producer::Reduce(reduce) => reduce.x.buffers(),
            Producer::Normalize(normalize) => normalize.sources().map(Source::buffers).sum(),
        }
    }

    fn as_product(&self) -> Option<&Product> {
        match self {
            Producer::Product(product) => Some(product),
            _ => None,
        }
    }

    pub(crate) fn takes_epilogue(&self) -> bool {
        self.as_product().is_none_or(Product::is_ours)
    }

    /// Whether an epilogue may ask for its results in any order.
    pub(crate) fn runs_anywhere(&self, gpu: &Gpu) -> bool {
        self.as_product().is_some_and(|it| it.runs_anywhere(gpu))
    }

    /// Whether one kernel can compute both, in any order.
    pub(crate) fn joins(&self, gpu: &Gpu, other: &Producer) -> bool {
        let products = self.as_product().zip(other.as_product());
        products.is_some_and(|(ours, theirs)| ours.joins(gpu, theirs))
    }

    /// Launches one producer, or several that [join](Self::joins).
    pub(crate) fn launch_together(
        gpu: &Gpu,
        producers: &[&Producer],
        epilogue: &Fused,
    ) -> Result<()> {
        match producers {
            [Producer::Reduce(reduce)] => reduce.launch(gpu, epilogue),
            [Producer::Normalize(normalize)] => normalize.launch(gpu, epilogue),
            _ => {
                let products = producers.iter().filter_map(|it| it.as_product());
                product::launch(gpu, &products.collect::<Vec<_>>(), epilogue)
            }
        }
    }

    /// Computes the results into an array of rank 1.
    pub(crate) fn run(&self, gpu: &Gpu) -> Result<Array> {
        if let Some(result) = self.as_product().and_then(|it| it.run_on_library(gpu)) {
            return result;
        }
        let result = gpu.empty(&[self.count()], self.dtype())?;
        Producer::launch_together(gpu, &[self], &Fused::storing(&result))?;
        Ok(result)
    }
}

impl From<Product> for Producer {
    fn from(product: Product) -> Producer {
        Producer::Product(Box::new(product))
    }
}

impl From<Reduce> for Producer {
    fn from(reduce: Reduce) -> Producer {
        Producer::Reduce(Box::new(reduce))
    }
}

impl From<Normalize> for Producer {
    fn from(normalize: Normalize) -> Producer {
        Producer::Normalize(Box::new(normalize))
    }
}
