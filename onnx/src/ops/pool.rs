//! Pooling.

use tensorjack::{DType, PoolOptions, Result, Scalar, Tensor};

use super::Lowering::{self, Like, Many};
use super::window::{Axis, each, image_pads};
use super::{as_matrix, product, wide};
use crate::ElementType::I64;
use crate::call::{Call, counts, required, typed};
use crate::value::Value;

pub fn find(name: &str) -> Option<Lowering> {
    Some(match name {
        "MaxPool" => Many(max_pool),
        "AveragePool" => Like(0, |n| average_pool(n, &n.image(0)?)),
        "LpPool" => Like(0, |n| {
            norm(n, |x| {
                Pool::new(n, x)?.fold(x, 0.into(), |it| it.sum([-1], false))
            })
        }),
        "GlobalAveragePool" => Like(0, |n| n.image(0).and_then(|x| x.mean(image_dims(&x), true))),
        "GlobalMaxPool" => Like(0, |n| n.image(0).and_then(|x| x.amax(image_dims(&x), true))),
        "GlobalLpPool" => Like(0, |n| norm(n, |x| x.sum(image_dims(x), true))),
        "MaxUnpool" => Like(0, max_unpool),
        _ => return None,
    })
}

pub fn image_dims(x: &Tensor) -> Vec<usize> {
    (2..x.rank()).collect()
}

fn kernel(n: &Call<'_>) -> Result<Vec<usize>> {
    counts(required("kernel_shape", n.ints("kernel_shape")?)?)
}

struct Pool {
    axes: Vec<Axis>,
    ceil: bool,
}

impl Pool {
    fn new(n: &Call<'_>, x: &Tensor) -> Result<Self> {
        Ok(Self {
            axes: Axis::padded(n, &x.shape()[2..], &kernel(n)?)?,
            ceil: n.flag("ceil_mode", false)?,
        })
    }

    /// The options of our own op, if it can do this.
    fn options(&self, x: &Tensor) -> Option<PoolOptions> {
        let is_plain =
            |axis: &Axis| axis.pads[0] == axis.pads[1] && axis.pads[0] <= axis.kernel / 2;
        let axes = Some(&self.axes)
            .filter(|it| it.len() == 2 && it.iter().all(is_plain) && x.dtype().is_float())?;
        let options =
            PoolOptions::new(each(axes, |it| it.kernel)).with_stride(each(axes, |it| it.stride));
        Some(
            options
                .with_padding(each(axes, |it| it.pads[0]))
                .with_dilation(each(axes, |it| it.dilation))
                .with_ceil_mode(self.ceil),
        )
    }

    /// The windows along one dim, with a new last dim that runs through each.
    fn windows(&self, x: &Tensor, dim: usize, fill: Scalar) -> Result<Tensor> {
        let (axis, mut pads) = (self.axes[dim - 2], vec![[0; 2]; x.rank()]);
        let count = axis.windows(self.ceil);
        let reach = count.saturating_sub(1) * axis.stride + axis.span();
        pads[dim] = [axis.pads[0], reach.saturating_sub(axis.pads[0] + axis.size)];
        x.pad(pads, fill)?
            .unfold(dim, axis.span(), axis.stride)?
            .narrow(dim, 0, count)?
            .slice(-1, .., axis.dilation)
    }

    /// Reduces the windows one axis at a time.
    fn fold(
        &self,
        x: &Tensor,
        fill: Scalar,
        reduce: fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        (2..x.rank()).try_fold(x.clone(), |x, dim| reduce(&self.windows(&x, dim, fill)?))
    }
}

fn max_pool(n: &Call<'_>) -> Result<Vec<Value>> {
    let (x, kind) = (n.image(0)?, n.kind(0)?);
    let (pool, least) = (Pool::new(n, &x)?, kind.fit(f64::NEG_INFINITY.into()));
    if !n.wants(1) {
        let pooled = match pool.options(&x) {
            Some(options) => x.max_pool2d(options),
            None => pool.fold(&x, least, |it| it.amax([-1], false)),
        };
        return n.like(0, [pooled?]);
    }
    let mut order = Vec::from_iter(0..x.rank());
    if n.flag("storage_order", false)? {
        order[2..].reverse();
    }
    let places = Tensor::arange(0, x.numel(), 1, I64.carrier(n.device), n.device)?;
    let (mut places, mut x) = (
        places.reshape(x.permute(&order)?.shape())?.permute(order)?,
        x,
    );
    // From the last axis on, so that a tie goes to the first in row-major order.
    for dim in (2..x.rank()).rev() {
        let (windows, own) = (
            pool.windows(&x, dim, least)?,
            pool.windows(&places, dim, (-1).into())?,
        );
        let is_best = windows
            .eq(&windows.amax([-1], true)?)?
            .logical_and(&own.ge(0)?)?;
        let best = is_best.argmax(-1, true)?;
        (x, places) = (
            windows.amax([-1], false)?,
            own.gather(-1, &best)?.squeeze(-1)?,
        );
    }
    Ok(vec![typed(kind, &x)?, typed(I64, &places)?])
}

pub fn average_pool(n: &Call<'_>, x: &Tensor) -> Result<Tensor> {
    let (mut pool, counts_padding) = (Pool::new(n, x)?, n.flag("count_include_pad", false)?);
    if let Some(options) = pool
        .options(x)
        .filter(|_| pool.axes.iter().all(|it| it.dilation == 1))
    {
        return x.avg_pool2d(options.with_count_include_pad(counts_padding));
    }
    let sums = pool.fold(&wide(x)?, 0.into(), |it| it.sum([-1], false))?;
    if counts_padding {
        pool.axes
            .iter_mut()
            .for_each(|axis| (axis.size, axis.pads) = (axis.padded_size(), [0; 2]));
    }
    let ones = Tensor::ones(
        Vec::from_iter([1, 1].into_iter().chain(pool.axes.iter().map(|it| it.size))),
        sums.dtype(),
        n.device,
    )?;
    let counts = pool.fold(&ones, 0.into(), |it| it.sum([-1], false))?;
    sums.div(&(2..x.rank()).try_fold(counts, |counts, dim| counts.narrow(dim, 0, sums.size(dim)?))?)
}

fn norm(n: &Call<'_>, sum: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let power = n.count("p", Some(2))? as f64;
    sum(&wide(&n.image(0)?)?.abs()?.pow(power)?)?.pow(power.recip())
}

fn max_unpool(n: &Call<'_>) -> Result<Tensor> {
    let x = n.image(0)?;
    let axes = Axis::listed(n, &x.shape()[2..], &kernel(n)?)?;
    let sizes = axes.iter().map(|it| {
        (it.size.saturating_sub(1) * it.stride + it.kernel).saturating_sub(it.pads[0] + it.pads[1])
    });
    let shape = Vec::from_iter(x.shape()[..2].iter().copied().chain(sizes));
    let zeros = Tensor::zeros([1, product(&shape)], x.dtype(), n.device)?;
    let placed = zeros
        .scatter(
            1,
            &as_matrix(&n.x(1)?.cast(DType::I32)?, 0)?,
            &as_matrix(&x, 0)?,
        )?
        .reshape(&shape)?;
    let Some(asked) = n.listed("output_shape", 2)? else {
        return Ok(placed);
    };
    ensure!(
        asked.len() == shape.len(),
        "an output of {asked:?} does not suit an input of {:?}",
        x.shape()
    );
    placed.pad(
        image_pads(
            counts(&asked)?
                .into_iter()
                .zip(shape)
                .skip(2)
                .map(|(size, own)| [0, size as i64 - own as i64]),
        ),
        0,
    )
}
