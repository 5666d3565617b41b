//! One dim so long that a position or a count along it needs more than 15, 16, 24, 31 or 32 bits.
//!
//! An input is zero but for a few marks, so each result is known without the oracle. A long result
//! is checked by samples, and by a checksum where it is sparse.

mod axes;
mod decided;
mod line;
mod marked;

use std::sync::Arc;

use tensorjack::DType::{self, F32, U8};
use tensorjack::Device;

use self::line::Line;
use super::Layout;
use super::contracts::Breach;
use super::plan::{Kind, Plan};

/// At 26 bits an `f32` lies past 256 MiB, where a binding may end. At 30, its address in bytes
/// passes 31 and 32 bits.
const WIDTHS: [(u32, DType); 8] = [
    (15, F32),
    (16, F32),
    (24, F32),
    (26, F32),
    (30, F32),
    (31, F32),
    (31, U8),
    (32, U8),
];

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    /// Any dtype and length.
    Any,
    /// Any dtype, and a length that a `u32` can count.
    Countable,
    /// `f32`. The op counts in it or in `u32`.
    Words,
    /// `f32`, along an axis of an image. Past 24 bits, images are many and not long.
    Axis,
    /// The same, for an op that takes an axis of at most 2²⁴.
    ShortAxis,
}

type Check = fn(&Line, &Device) -> Result<(), Breach>;

pub(super) fn plans() -> Vec<Plan> {
    let mut plans = Vec::new();
    let decided = decided::CHECKS.iter().map(|check| (check, true));
    let others = marked::CHECKS.iter().chain(axes::CHECKS);
    for (&(op, takes, check), decided) in decided.chain(others.map(|check| (check, false))) {
        let most_bits = match op {
            // Few backends sort millions quickly.
            "sort" | "topk" => 16,
            // Nor are these quick where they are decomposed.
            "cumprod" | "scatter_reduce" | "nonzero" | "masked_select" => 16,
            _ if matches!(takes, Takes::Axis | Takes::ShortAxis) => 16,
            "gather" | "scatter" | "slice_scatter" | "narrow" | "sum" | "full" => 26,
            _ => 24,
        };
        for (bits, dtype) in WIDTHS {
            let most = match takes {
                Takes::Words if dtype != F32 => continue,
                Takes::Axis | Takes::ShortAxis if bits > 24 => continue,
                Takes::ShortAxis => 1 << 24,
                Takes::Any => u64::MAX,
                _ => u32::MAX.into(),
            };
            let Some(line) = Line::new(bits, dtype, most) else {
                continue;
            };
            let only = |place: &'static str, mark: usize| {
                let marks = vec![line.marks[mark]];
                (place, Line { marks, ..line })
            };
            let last = line.marks.len() - 1;
            let lines = match decided {
                true => vec![
                    only("-first", 0),
                    only("-between", last - 1),
                    only("-last", last),
                ],
                false => vec![("", line)],
            };
            plans.extend(lines.into_iter().map(|(place, line)| {
                let kind = Kind::Program(Arc::new(move |device| check(&line, device)));
                let detail = format!("position-of-{bits}-bits{place}");
                Plan {
                    thorough: bits > most_bits,
                    vast: bits > 24,
                    ..Plan::new("limits", op, dtype, Layout::Contiguous, &detail, kind)
                }
            }));
        }
    }
    plans
}
