//! What joins the product or the convolution before it.

use tensorjack::op::BinaryOp::Add;
use tensorjack::op::{ElementwiseOp, Op, ProductOp, VisionOp};
use tensorjack::{Result, Tensor};

use super::term::Term;
use super::{Joined, Rewriter};
use crate::graph::Id;

/// A product with a matrix, and then a bias.
pub fn biased(new: &mut Rewriter<'_>, last: Id) -> Result<Option<Id>> {
    let found = new.term(last).either(Add, |product, bias| {
        let [x, weight] = product.unshared()?.matmul()?;
        (weight.shape().len() == 2 && bias.spans(product)).then_some([x.id, weight.id, bias.id])
    });
    let Some([x, weight, bias]) = found else {
        return Ok(None);
    };
    let weight = new.transpose(weight)?;
    new.one(ProductOp::Linear, [x, weight, bias]).map(Some)
}

/// A convolution with a bias, perhaps a sum, and then a ReLU.
pub fn rectified(last: Term<'_>) -> Option<Joined> {
    let [sum] = last.of(ElementwiseOp::Relu)?;
    let join = |image: Term<'_>, residual: Option<Id>| match image.unshared()?.call()? {
        (&Op::Vision(VisionOp::Conv2d { window, groups }), operands) if operands.len() == 3 => {
            let operands = operands.iter().map(|it| it.id).chain(residual);
            Some((
                VisionOp::Conv2dRelu { window, groups }.into(),
                operands.collect(),
            ))
        }
        _ => None,
    };
    join(sum, None).or_else(|| {
        sum.unshared()?.either(Add, |image, residual| {
            join(image, Some(residual.id))
                .filter(|_| image.shape() == residual.shape() && image.dtype() == residual.dtype())
        })
    })
}

/// A convolution, and then a batch norm, where all but the image is constant.
pub fn folded_batch_norm(new: &mut Rewriter<'_>, last: Id) -> Result<Option<Id>> {
    let find = || {
        let (&Op::Vision(VisionOp::BatchNorm { eps }), norm) = new.term(last).call()? else {
            return None;
        };
        let (op @ Op::Vision(VisionOp::Conv2d { .. } | VisionOp::Conv3d { .. }), convolution) =
            norm[0].unshared()?.call()?
        else {
            return None;
        };
        let constants = norm[1..]
            .iter()
            .chain(&convolution[1..])
            .map(|it| new.graph.constant(it.id));
        Some((
            op.clone(),
            convolution[0].id,
            eps,
            constants.collect::<Option<Vec<_>>>()?,
        ))
    };
    let Some((op, x, eps, constants)) = find() else {
        return Ok(None);
    };
    let dtype = constants[0].dtype();
    let wide = constants
        .iter()
        .map(|it| it.cast(dtype.accumulator()))
        .collect::<Result<Vec<Tensor>>>()?;
    let (mean, variance, weight, bias, filters) =
        (&wide[0], &wide[1], &wide[2], &wide[3], &wide[4]);
    let scale = weight.div(&variance.add(eps)?.sqrt()?)?;
    let shift = wide
        .get(5)
        .map_or_else(|| mean.neg(), |own| own.sub(mean))?
        .mul(&scale)?
        .add(bias)?;
    let mut along = vec![1; filters.rank()];
    along[0] = scale.numel();
    let (filters, shift) = (
        filters.mul(&scale.reshape(along)?)?.cast(dtype)?,
        shift.cast(dtype)?,
    );
    let inputs = [
        x,
        new.graph.add_constant(filters),
        new.graph.add_constant(shift),
    ];
    new.one(op, inputs).map(Some)
}
