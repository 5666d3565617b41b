//! Seeded property tests of layouts and of shape inference.

use tensorjack::{AttentionOptions, ConvOptions, DType, PoolOptions, Result, Tensor};
use tensorjack_cpu::device;

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    /// Mostly small, sometimes extreme.
    fn integer(&mut self) -> i64 {
        [-2, -1, 0, 0, 1, 1, 1, 2, 2, 3, i64::MIN, i64::MAX][self.below(12)]
    }

    fn size(&mut self) -> usize {
        self.integer().unsigned_abs() as usize
    }

    fn pair(&mut self) -> [usize; 2] {
        [self.size(), self.size()]
    }

    fn tensor(&mut self, dtype: DType) -> Tensor {
        let shape: Vec<_> = (0..self.below(5))
            .map(|_| [0, 1, 1, 2, 2, 2, 2, 3][self.below(8)])
            .collect();
        Tensor::ones(shape, dtype, &device().unwrap()).unwrap()
    }
}

#[test]
fn reshaping_any_view_keeps_its_elements_in_order() -> Result<()> {
    let (mut dice, mut without_copy) = (Dice(1), 0);
    let numbers = Tensor::arange(0, 720, 1, DType::I32, &device()?)?;
    for _ in 0..3000 {
        let mut view = numbers.reshape([6, 4, 5, 6])?;
        for _ in 0..dice.below(4) {
            let dim = dice.below(view.rank());
            view = match dice.below(3) {
                0 => view.transpose(dim, dice.below(view.rank()))?,
                1 => view.slice(dim, dice.below(view.size(dim)?) as i64.., 1 + dice.below(2))?,
                _ => view.unsqueeze(0)?.expand([&[2], view.shape()].concat())?,
            };
        }
        let (mut shape, mut left) = (vec![], view.numel());
        while left > 1 && shape.len() < 5 {
            let divisors: Vec<_> = (1..=left.min(30))
                .filter(|&size| left.is_multiple_of(size))
                .collect();
            shape.push(divisors[dice.below(divisors.len())]);
            left /= shape[shape.len() - 1];
        }
        shape.push(left);
        let reshaped = view.reshape(&shape)?;
        assert_eq!(
            reshaped.to_vec::<i32>()?,
            view.to_vec::<i32>()?,
            "{:?} as {shape:?}",
            view.layout()
        );
        without_copy += usize::from(!reshaped.layout().is_contiguous());
    }
    assert!(
        without_copy > 50,
        "only {without_copy} strided views were reshaped without a copy"
    );
    Ok(())
}

#[test]
fn any_arguments_give_a_readable_tensor_or_a_refusal() {
    let (mut dice, mut accepted) = (Dice(2), 0);
    for round in 0..60_000 {
        let d = &mut dice;
        let dtype = [DType::F32, DType::F32, DType::F64, DType::I32][d.below(4)];
        let (x, y, z, index, dim) = (
            d.tensor(dtype),
            d.tensor(dtype),
            d.tensor(dtype),
            d.tensor(DType::I64),
            d.integer(),
        );
        let conv = ConvOptions::new()
            .with_stride(d.pair())
            .with_padding(d.pair())
            .with_dilation(d.pair())
            .with_groups(d.size());
        let pool = PoolOptions::new(d.pair())
            .with_stride(d.pair())
            .with_padding(d.pair())
            .with_ceil_mode(d.below(2) == 0);
        let result = match round % 30 {
            0 => x.reshape([d.integer(), d.integer()]),
            1 => x.expand([d.integer(), d.integer(), d.integer()]),
            2 => x.narrow(dim, d.integer(), d.size()),
            3 => x.slice(dim, d.integer()..=d.integer(), d.size()),
            4 => x.unfold(dim, d.size(), d.size()),
            5 => x.as_strided(d.pair(), d.pair(), d.size()),
            6 => x.repeat(d.pair()),
            7 => x.pad([[d.integer(), d.integer()], [d.integer(), d.integer()]], 1),
            8 => x.tril(d.integer()),
            9 => x.slice_scatter(&y, dim, d.integer()),
            10 => Tensor::cat(&[x, y], dim),
            11 => x.var([dim, d.integer()], false, d.size()),
            12 => x.topk(d.size(), dim, true).map(|(values, _)| values),
            13 => x.gather(dim, &index),
            14 => x.scatter_add(dim, &index, &y),
            15 => x.index_add(dim, &index, &y),
            16 => x.matmul(&y),
            17 => x.linear(&y, None),
            18 => x.rope(&y, &z, d.below(2) == 0),
            19 => x.attention(&y, &y, AttentionOptions::new().with_causal(true)),
            20 => x.cross_entropy(&index, Some(d.integer())),
            21 => x.conv2d(&y, None, conv),
            22 => x.conv_transpose2d(&y, None, conv, d.pair()),
            23 => x.max_pool2d(pool),
            24 => x.avg_pool2d(pool),
            25 => Tensor::arange(d.integer(), d.integer(), d.integer(), dtype, x.device()),
            26 => x.logsumexp([dim], true),
            27 => x.flip([dim, d.integer()]),
            28 => x.layer_norm(Some(&y), None, 1e-5),
            _ => x.log_softmax(dim),
        };
        match result {
            Ok(result) => {
                assert_eq!(
                    result.to_bytes().unwrap().len(),
                    result.spec().byte_len(),
                    "round {round}"
                );
                accepted += 1;
            }
            Err(error) => assert!(
                !matches!(error, tensorjack::CoreError::Kernel { .. }),
                "round {round}: {error}"
            ),
        }
    }
    assert!(accepted > 5000, "only {accepted} calls were valid");
}
