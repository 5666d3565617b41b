//! Attention for a tile of queries, by multiply-adds in `f32`.

use super::operands::{Kind, Operands, Score, lowest};
use crate::device::Kernel;
use crate::ir::{F32, Shared, Value, Var, float, for_range, uint};
use crate::kernels::partition::RowGroup;
use crate::kernels::tile::{Grid, SIDE, Sums, Tile, sweep};
use crate::numeric::exp;

pub(super) const QUERIES: u32 = 32;
const KEYS: u32 = 64;
/// The vectors in a row of weights, with one of padding.
const WEIGHTS_PITCH: u32 = KEYS / 4 + 1;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Attention(pub(super) Kind);

impl Kernel for Attention {
    const NAME: &'static str = "attention";

    fn variant(&self) -> Option<String> {
        Some("attention-tiles".into())
    }

    fn write(&self) {
        let (operands, columns) = (Operands::new(self.0, QUERIES), self.0.columns);
        let Operands {
            head,
            left,
            width,
            end,
            ..
        } = operands;
        let own_rows: Vec<_> = (0..QUERIES / SIDE)
            .map(|i| Grid::SQUARE.row() + i * SIDE)
            .collect();

        let [q_tile, k_tile, v_tile] = [QUERIES, KEYS, columns].map(|rows| Tile::new(F32, rows));
        let weights = Shared::new(F32, 4, QUERIES * WEIGHTS_PITCH);
        let q_feed = q_tile.feed(&operands.q, |row| operands.query_index(row));
        let v_feed = v_tile.feed(&operands.v, |column| {
            head * width + (left + column).min(width - 1)
        });
        let sums = Sums::new(F32, Grid::SQUARE, QUERIES, columns);
        let group = RowGroup {
            lanes: uint(SIDE),
            spacing: uint(1),
        };
        let for_each_row = |initial: Value| {
            own_rows
                .iter()
                .map(|_| Var::new(initial))
                .collect::<Vec<_>>()
        };
        let (peaks, totals) = (for_each_row(lowest()), for_each_row(float(0.0)));
        let scorings: Vec<_> = own_rows.iter().map(|&row| operands.scoring(row)).collect();

        for_range(operands.start, end, KEYS, |first| {
            // The keys are dealt so that each thread scores four in a row.
            let k_feed = k_tile.feed(&operands.k, |row| {
                operands.key_index(first + row % SIDE * 4 + row / SIDE)
            });
            let dots = Sums::new(F32, Grid::SQUARE, QUERIES, KEYS);
            sweep(&[&q_feed, &k_feed], uint(0), operands.q.len, |_| {
                dots.add_products(|row, quad| q_tile.load(row, quad), k_tile)
            });

            let own_key = first + Grid::SQUARE.column() * 4;
            let scores = scorings.iter().zip(&dots.0).map(|(scoring, dots)| {
                let score = |(dot, j): (&Var, u32)| scoring.score(own_key + j, dot.get());
                dots.iter().zip(0..).map(score).collect::<Vec<_>>()
            });
            let scores: Vec<_> = scores.collect();
            let highest = |(row, peak): (&Vec<Score>, &Var)| {
                Var::new(
                    row.iter()
                        .fold(peak.get(), |peak, score| peak.max(score.value)),
                )
            };
            let new_peaks: Vec<_> = scores.iter().zip(&peaks).map(highest).collect();
            group.combine(&new_peaks, |ours, theirs| {
                ours.iter().zip(theirs).map(|(a, &b)| a.max(b)).collect()
            });

            for (i, &offset) in own_rows.iter().enumerate() {
                let peak = new_peaks[i].get();
                let rescale = exp(peaks[i].get() - peak);
                let row: Vec<_> = scores[i].iter().map(|score| score.weight(peak)).collect();
                weights.store(offset * WEIGHTS_PITCH + Grid::SQUARE.column(), &row);
                totals[i].set(
                    row.into_iter()
                        .fold(totals[i].get() * rescale, |total, weight| total + weight),
                );
                sums.0[i]
                    .iter()
                    .for_each(|sum| sum.set(sum.get() * rescale));
                peaks[i].set(peak);
            }
            sweep(&[&v_feed], first, (first + KEYS).min(end), |key| {
                sums.add_products(
                    |row, quad| weights.load(row * WEIGHTS_PITCH + (key - first) / 4 + quad),
                    v_tile,
                );
            });
        });
        group.add_up(&totals);

        for (i, &offset) in own_rows.iter().enumerate() {
            let (column, total) = (Grid::SQUARE.column(), totals[i].get());
            let sums = sums.0[i].iter().zip(0..);
            operands.store(
                offset,
                total,
                sums.map(|(sum, j)| (column + j * SIDE, sum.get())),
            );
            operands.store_statistics(offset, column.eq(0), [peaks[i].get(), total]);
        }
    }
}
