//! The checks that every transport must pass.

use tensorjack::{CoreError, DType, Device, Result, Tensor};
use tensorjack_autodiff::{grad, variable};

use crate::Communicator;

/// Checks each collective in each dtype of `device`, their gradients, and ranks that disagree.
///
/// Call it on every rank of a group of 2 to 16. The error names the first case that fails on this one.
pub fn check(ranks: &Communicator, device: &Device) -> Result<()> {
    if !(2..=16).contains(&ranks.size()) {
        return Err(CoreError::invalid_config(format!(
            "the suite takes 2 to 16 ranks, got {}",
            ranks.size()
        )));
    }
    let suite = Suite { ranks, device };
    for &dtype in DType::ALL.iter().filter(|&&it| device.supports_dtype(it)) {
        suite.values(&[3, 5], dtype)?;
    }
    for shape in [&[][..], &[0], &[2, 0, 3], &[70_001]] {
        suite.values(shape, DType::F32)?;
    }
    suite.rounding()?;
    suite.gradients()?;
    suite.disagreements()?;
    let message = |rank: usize| vec![rank as u8; rank * 40_000];
    let gathered = ranks.all_gather_bytes(&message(ranks.rank()))?;
    require(
        "all_gather_bytes",
        gathered == Vec::from_iter((0..ranks.size()).map(message)),
    )?;
    ranks.barrier()
}

fn require(case: &str, passes: bool) -> Result<()> {
    passes
        .then_some(())
        .ok_or_else(|| CoreError::kernel(format!("the group fails {case}")))
}

/// Small enough that sums are exact in every dtype, and different by rank and by place.
fn number(rank: usize, place: usize) -> f32 {
    ((place * 7 + rank * 3 + place * rank + 1) % 13) as f32
}

struct Suite<'a> {
    ranks: &'a Communicator,
    device: &'a Device,
}

impl Suite<'_> {
    fn tensor(
        &self,
        shape: &[usize],
        dtype: DType,
        value: impl Fn(usize) -> f32,
    ) -> Result<Tensor> {
        let values = (0..shape.iter().product()).map(value).collect();
        Tensor::from_vec(values, shape, self.device)?.cast(dtype)
    }

    fn expect(
        &self,
        op: &str,
        found: &Tensor,
        shape: &[usize],
        dtype: DType,
        value: impl Fn(usize) -> f32,
    ) -> Result<()> {
        let expected = self.tensor(shape, dtype, value)?;
        let is_alike = found.spec() == expected.spec() && found.device() == self.device;
        require(
            &format!("{op} to {dtype} {shape:?}"),
            is_alike && found.to_bytes()? == expected.to_bytes()?,
        )
    }

    fn sum(&self, place: usize) -> f32 {
        (0..self.ranks.size()).map(|rank| number(rank, place)).sum()
    }

    fn values(&self, shape: &[usize], dtype: DType) -> Result<()> {
        let (ranks, len) = (self.ranks, shape.iter().product::<usize>());
        let (rank, size) = (ranks.rank(), ranks.size());
        let stacked = [&[size], shape].concat();
        let rows = self.tensor(&stacked, dtype, |at| number(rank, at % len))?;
        // A view with an offset, which for a matrix is not contiguous either.
        let mut x = rows.narrow(0, 1, 1)?.squeeze(0)?;
        if shape.len() == 2 {
            x = x.transpose(0, 1)?.contiguous()?.transpose(0, 1)?;
        }
        self.expect(
            "all_gather",
            &ranks.all_gather(&x)?,
            &stacked,
            dtype,
            |at| number(at / len, at % len),
        )?;
        for root in [0, size - 1] {
            self.expect(
                "broadcast",
                &ranks.broadcast(&x, root)?,
                shape,
                dtype,
                |at| number(root, at),
            )?;
        }
        for (from, to) in [(0, size - 1), (1, 0)] {
            if rank == from {
                self.expect("send", &ranks.send(&x, to)?, shape, dtype, |at| {
                    number(from, at)
                })?;
            } else if rank == to {
                self.expect("receive", &ranks.receive(&x, from)?, shape, dtype, |at| {
                    number(from, at)
                })?;
            }
        }
        if dtype == DType::Bool {
            return require(
                "the refusal of a sum of bool",
                ranks.all_reduce(&x).is_err(),
            );
        }
        self.expect("all_reduce", &ranks.all_reduce(&x)?, shape, dtype, |at| {
            self.sum(at)
        })?;
        let all = self.tensor(&stacked, dtype, |at| number(rank, at))?;
        self.expect(
            "reduce_scatter",
            &ranks.reduce_scatter(&all)?,
            shape,
            dtype,
            |at| self.sum(rank * len + at),
        )?;
        self.expect("keeping its operand", &x, shape, dtype, |at| {
            number(rank, at)
        })
    }

    /// Replicas that got sums in different orders would drift apart.
    fn rounding(&self) -> Result<()> {
        let x = Tensor::randn([1000], self.ranks.rank() as u64, DType::F32, self.device)?;
        let sums = self
            .ranks
            .all_gather_bytes(&self.ranks.all_reduce(&x)?.to_bytes()?)?;
        require(
            "giving each rank the same sum",
            sums.iter().all(|it| *it == sums[0]),
        )
    }

    fn gradients(&self) -> Result<()> {
        let (ranks, f32) = (self.ranks, DType::F32);
        let (rank, size) = (ranks.rank(), ranks.size());
        let through =
            |op: &str, call: &dyn Fn(&Tensor) -> Result<Tensor>, value: &dyn Fn(usize) -> f32| {
                let x = variable(&self.tensor(&[size, 2], f32, |_| 1.0)?)?;
                let y = call(&x)?;
                let loss = y
                    .mul(&self.tensor(y.shape(), f32, |at| number(rank, at))?)?
                    .sum_all()?;
                self.expect(
                    &format!("the gradient of {op}"),
                    &grad(&loss, &[&x])?[0],
                    &[size, 2],
                    f32,
                    value,
                )
            };
        through("all_reduce", &|x| ranks.all_reduce(x), &|at| self.sum(at))?;
        through("all_gather", &|x| ranks.all_gather(x), &|at| {
            self.sum(rank * size * 2 + at)
        })?;
        through("reduce_scatter", &|x| ranks.reduce_scatter(x), &|at| {
            number(at / 2, at % 2)
        })?;
        through("broadcast", &|x| ranks.broadcast(x, 1), &|at| {
            if rank == 1 { self.sum(at) } else { 0.0 }
        })?;
        match rank {
            0 => through("send", &|x| ranks.send(x, 1), &|at| {
                number(0, at) + number(1, at)
            }),
            1 => through("receive", &|x| ranks.receive(x, 0), &|_| 0.0),
            _ => Ok(()),
        }
    }

    fn disagreements(&self) -> Result<()> {
        let (ranks, is_odd_one) = (self.ranks, self.ranks.rank() == 1);
        let usual = self.tensor(&[2, 3], DType::F32, |_| 1.0)?;
        let refused = |case: &str, result: Result<Tensor>| {
            require(
                &format!("ranks that differ in {case}"),
                result.is_err_and(|it| it.to_string().contains("disagree")),
            )
        };
        for (case, odd) in [
            ("shape", usual.transpose(0, 1)?),
            ("being empty", usual.narrow(0, 0, 0)?),
            ("dtype", usual.cast(DType::I32)?),
        ] {
            let x = if is_odd_one { &odd } else { &usual };
            refused(case, ranks.all_reduce(x))?;
            match ranks.rank() {
                0 => refused(case, ranks.send(x, 1))?,
                1 => refused(case, ranks.receive(x, 0))?,
                _ => {}
            }
        }
        refused(
            "op",
            if is_odd_one {
                ranks.all_gather(&usual)
            } else {
                ranks.all_reduce(&usual)
            },
        )?;
        refused("root", ranks.broadcast(&usual, usize::from(is_odd_one)))?;
        match ranks.rank() {
            own @ (0 | 1) => refused("who sends", ranks.send(&usual, 1 - own)),
            _ => Ok(()),
        }
    }
}
