//! Activation checkpointing. What it saves is measured in `tensorjack-nn`.

use tensorjack::{DType, Result, Tensor};
use tensorjack_autodiff::{backward, checkpoint, grad, tracked_grad, variable};

use crate::{cpu, normal, values};

#[test]
fn gradients_are_the_same_bit_for_bit_with_masks_escapes_nesting_and_a_second_pass() -> Result<()> {
    let gradients = |wraps: bool| {
        let [x, weight] = [1, 2].map(|seed| variable(&normal(&[4, 4], seed, DType::F32)).unwrap());
        let (mut hidden, mut calls, mut escaped) = (x.clone(), 0, Vec::new());
        for _ in 0..3 {
            let mut block = |x: &Tensor| {
                calls += 1;
                let dropped = Tensor::rand([4, 4], calls, DType::F32, &cpu())?.lt(0.3)?;
                let (sorted, _) = x
                    .linear(&weight, None)?
                    .masked_fill(&dropped, 0)?
                    .sort(1, false)?;
                escaped.push(sorted.exp()?);
                let inner = |it: &Tensor| it.tanh()?.mul(&weight.cos()?);
                x + if wraps {
                    checkpoint(&sorted, inner)
                } else {
                    inner(&sorted)
                }?
            };
            hidden = if wraps {
                checkpoint(&hidden, block)
            } else {
                block(&hidden)
            }?;
        }
        let loss = hidden.mul(&escaped[1])?.sum_all()?;
        let mut all = grad(&loss, &[&x, &weight])?;
        let slope = &tracked_grad(&loss, &[&x])?[0];
        all.extend(backward(&slope.sin()?.sum_all()?, &[&weight])?);
        Ok::<_, tensorjack::CoreError>((calls, Vec::from_iter(all.iter().map(values))))
    };
    assert_eq!(gradients(true)?, gradients(false)?);
    Ok(())
}
