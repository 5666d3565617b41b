//! Ops that are given all the marks at once.

use tensorjack::DType::{self, F32, U32};
use tensorjack::Tensor;
use tensorjack::op::ScatterReduction;

use super::line::{Line, is, is_near};
use super::{Check, Takes};
use crate::host;
use crate::number::Number;
use crate::oracle::random_word;

pub(super) const CHECKS: &[(&str, Takes, Check)] = &[
    ("sum", Takes::Any, |line, device| {
        is(&line.marked(device)?.sum_all()?, line.total())?;
        match line.dtype {
            F32 => is(&line.ones(U32, device)?.sum_all()?, line.length as f64),
            _ => Ok(()),
        }
    }),
    ("mean", Takes::Words, |line, device| {
        is_near(&line.ones(F32, device)?.mean_all()?, 1.0, line)
    }),
    ("prod", Takes::Any, |line, device| {
        let product: f64 = (1..=line.marks.len())
            .map(|mark| mark as f64 + 1.0)
            .product();
        let wrapped = Number::Int(product as i64).cast(line.dtype).float();
        is(&line.marked(device)?.add(1)?.prod([0], false)?, wrapped)
    }),
    ("var", Takes::Words, |line, device| {
        let y = line.marked(device)?.var([0], false, 0)?;
        is_near(&y, line.variance(), line)
    }),
    ("cumsum", Takes::Any, |line, device| {
        let seen = |i| line.marks.partition_point(|&mark| mark <= i);
        line.samples(&line.marked(device)?.cumsum(0)?, |i| {
            (seen(i) * (seen(i) + 1) / 2) as f64
        })?;
        match line.dtype {
            F32 => line.samples(&line.ones(U32, device)?.cumsum(0)?, |i| i as f64 + 1.0),
            _ => Ok(()),
        }
    }),
    ("cumprod", Takes::Words, |line, device| {
        let seen = |i| line.marks.partition_point(|&mark| mark <= i);
        line.samples(&line.marked(device)?.add(1)?.cumprod(0)?, |i| {
            (2..seen(i) + 2).product::<usize>() as f64
        })
    }),
    ("searchsorted", Takes::Countable, |line, device| {
        let (sorted, values) = (line.marked(device)?, line.values(device)?);
        let found = sorted.cumsum(0)?.searchsorted(&values.cumsum(0)?, false)?;
        line.is_places(&found)
    }),
    ("nonzero", Takes::Countable, |line, device| {
        let found = line.marked(device)?.nonzero()?;
        line.is_places(&found)
    }),
    ("masked_select", Takes::Countable, |line, device| {
        let all = line.ones(DType::Bool, device)?;
        line.sparse(&line.marked(device)?.masked_select(&all)?, |i| line.at(i))
    }),
    ("sort", Takes::Countable, |line, device| {
        let (values, positions) = line.marked(device)?.sort(0, true)?;
        line.is_descending(&values, &positions)
    }),
    ("topk", Takes::Countable, |line, device| {
        let (values, positions) = line.marked(device)?.topk(9, 0, true)?;
        line.is_descending(&values, &positions)
    }),
    ("softmax", Takes::Words, |line, device| {
        line.near_samples(&line.marked(device)?.softmax(0)?, |i| {
            line.at(i).exp() / line.exponentials()
        })
    }),
    ("log_softmax", Takes::Words, |line, device| {
        line.near_samples(&line.marked(device)?.log_softmax(0)?, |i| {
            line.at(i) - line.exponentials().ln()
        })
    }),
    ("rms_norm", Takes::Words, |line, device| {
        let root = (line.squares() / line.length as f64).sqrt();
        line.near_samples(&line.marked(device)?.rms_norm(None, 0.0)?, |i| {
            line.at(i) / root
        })
    }),
    ("layer_norm", Takes::Words, |line, device| {
        line.is_normalized(&line.marked(device)?.layer_norm(None, None, 0.0)?)
    }),
    ("group_norm", Takes::Words, |line, device| {
        let x = line.marked(device)?.reshape([1, 1, line.length])?;
        line.is_normalized(&x.group_norm(1, None, None, 0.0)?)
    }),
    ("batch_norm_training", Takes::Words, |line, device| {
        let x = line.marked(device)?.reshape([1, 1, line.length])?;
        let one = Tensor::ones([1], F32, device)?;
        let [y, _, variance] = x.batch_norm_training(&one, &one.zeros_like()?, 0.0)?;
        is_near(&variance, line.variance(), line)?;
        line.is_normalized(&y)
    }),
    ("matmul", Takes::Any, |line, device| {
        let x = line.marked(device)?;
        is(&x.matmul(&x)?, line.squares())
    }),
    ("linear", Takes::Any, |line, device| {
        let x = line.marked(device)?;
        is(&x.linear(&x.unsqueeze(0)?, None)?, line.squares())
    }),
    ("gather", Takes::Any, |line, device| {
        line.is_marks(&line.marked(device)?.gather(0, &line.index(device)?)?)
    }),
    ("index_select", Takes::Any, |line, device| {
        line.is_marks(&line.marked(device)?.index_select(0, &line.index(device)?)?)
    }),
    ("embedding", Takes::Any, |line, device| {
        let table = line.marked(device)?.unsqueeze(1)?;
        line.is_marks(&Tensor::embedding(
            &table,
            &line.index(device)?,
            line.dtype,
        )?)
    }),
    ("scatter", Takes::Any, |line, device| {
        line.writes(Tensor::scatter, device)
    }),
    ("scatter_add", Takes::Any, |line, device| {
        line.writes(Tensor::scatter_add, device)
    }),
    ("scatter_reduce", Takes::Countable, |line, device| {
        let greatest = |x: &Tensor, dim, index: &_, source: &_| {
            x.scatter_reduce(dim, index, source, ScatterReduction::Amax)
        };
        line.writes(greatest, device)
    }),
    ("index_add", Takes::Any, |line, device| {
        line.writes(Tensor::index_add, device)
    }),
    ("slice_scatter", Takes::Any, |line, device| {
        let (mut x, values) = (
            Tensor::zeros([line.length], line.dtype, device)?,
            line.values(device)?,
        );
        for (i, &mark) in line.marks.iter().enumerate() {
            x.slice_assign(&values.narrow(0, i, 1)?, 0, mark)?;
        }
        line.sparse(&x, |i| line.at(i))?;
        // The rows of a slice lie half the line apart.
        let half = line.length / 2;
        let mut rows = Tensor::zeros([2, half], line.dtype, device)?;
        rows.slice_assign(&Tensor::ones([2, 128], line.dtype, device)?, 1, half - 128)?;
        line.samples(&rows, |i| f64::from(i % half >= half - 128))?;
        is(&rows.narrow(1, half - 128, 128)?.amin([0, 1], false)?, 1.0)
    }),
    ("narrow", Takes::Any, |line, device| {
        line.samples(&line.marked(device)?, |i| line.at(i))
    }),
    ("slice", Takes::Any, |line, device| {
        let ends = line.marked(device)?.slice(0, .., line.length - 1)?;
        line.samples(&ends.add(&ends)?, |i| 2.0 * line.at(i * (line.length - 1)))
    }),
    ("cat", Takes::Any, |line, device| {
        let (x, values) = (line.marked(device)?, line.values(device)?);
        let joined = Tensor::cat(&[x, values], 0)?;
        line.sparse(&joined.narrow(0, 0, line.length)?, |i| line.at(i))?;
        line.is_marks(&joined.narrow(0, line.length, line.marks.len())?)
    }),
    ("pad", Takes::Any, |line, device| {
        let before = line.length - line.marks.len();
        let padded = line.values(device)?.pad([[before, 0]], 0)?;
        line.sparse(&padded, |i| (i + 1).saturating_sub(before) as f64)
    }),
    ("flip", Takes::Countable, |line, device| {
        let flipped = line.marked(device)?.flip([0])?;
        let mirrored = Line {
            marks: line
                .marks
                .iter()
                .rev()
                .map(|mark| line.length - 1 - mark)
                .collect(),
            ..*line
        };
        mirrored.sparse(&flipped, |i| line.at(line.length - 1 - i))
    }),
    ("tril", Takes::Countable, |line, device| {
        let last = line.marks[line.marks.len() - 2];
        let kept = line
            .ones(line.dtype, device)?
            .unsqueeze(0)?
            .tril(last as i64)?;
        line.samples(&kept, |i| f64::from(i <= last))
    }),
    ("triu", Takes::Countable, |line, device| {
        let first = line.marks[line.marks.len() - 2];
        let kept = line
            .ones(line.dtype, device)?
            .unsqueeze(0)?
            .triu(first as i64)?;
        line.samples(&kept, |i| f64::from(i >= first))
    }),
    ("full", Takes::Any, |line, device| {
        line.samples(&Tensor::full([line.length], 7, line.dtype, device)?, |_| {
            7.0
        })
    }),
    ("arange", Takes::Words, |line, device| {
        line.samples(&Tensor::arange(0, line.length, 1, U32, device)?, |i| {
            i as f64
        })
    }),
    ("eye", Takes::Any, |line, device| {
        let side = line.length.isqrt();
        line.samples(&Tensor::eye(side, line.dtype, device)?, |i| {
            f64::from(i % (side + 1) == 0)
        })
    }),
    ("rand", Takes::Words, |line, device| {
        let uniform = |i| f64::from(random_word(7, i) >> 8) / 16_777_216.0;
        line.samples(&Tensor::rand([line.length], 7, F32, device)?, uniform)
    }),
    ("to_device", Takes::Any, |line, device| {
        let x = line.marked(device)?;
        host::check_room(x.spec().byte_len())?;
        let (bytes, size) = (x.to_bytes()?, line.dtype.size());
        let found = line
            .marks
            .iter()
            .flat_map(|mark| &bytes[mark * size..][..size]);
        line.is_marks(&Tensor::from_bytes(
            Vec::from_iter(found.copied()),
            [line.marks.len()],
            line.dtype,
            device,
        )?)
    }),
];
