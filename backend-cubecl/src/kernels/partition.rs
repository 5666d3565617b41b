//! Sharing the rows of a reduction among threads.
//!
//! Each row gets some lanes of one workgroup, which then combine what they found. Where rows are
//! few and long, each is also split among workgroups, and a second launch combines the parts.

use crate::device::{Arguments, Gpu, Variant};
use crate::ir::{
    GROUP_SIZE, Shared, Value, Var, barrier, for_range, group_index, parameters, target,
    thread_in_group, uint, uses, when, while_true,
};

const GROUP: usize = GROUP_SIZE as usize;
/// The most items that one thread adds up in a split row, which bounds the rounding error.
const MAX_SERIAL: usize = 256;
/// Threads whose loads a GPU merges when they are neighbours in memory.
const COALESCED: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct RowPartition {
    rows: usize,
    items: usize,
    lanes: usize,
    /// The distance between the threads of one row.
    spacing: usize,
    pub(super) splits: usize,
}

impl RowPartition {
    /// For `rows` rows of `items` loads, which are neighbours in memory if `is_contiguous`.
    pub(super) fn new(gpu: &Gpu, rows: usize, items: usize, is_contiguous: bool) -> RowPartition {
        let wanted = (gpu.busy_groups() * GROUP).div_ceil(rows);
        let fewest = if is_contiguous && !gpu.variants.offered().is_software {
            COALESCED
        } else {
            1
        };
        let most = if is_contiguous {
            GROUP
        } else {
            GROUP / rows.next_power_of_two().min(COALESCED)
        };
        let lanes = wanted
            .max(fewest)
            .max(2 * items / MAX_SERIAL)
            .min(items.div_ceil(2))
            .next_power_of_two()
            .min(most);
        let splits = items
            .div_ceil(lanes * MAX_SERIAL)
            .max((wanted / lanes).min(items / (16 * lanes)));
        RowPartition {
            rows,
            items,
            lanes,
            spacing: if is_contiguous { 1 } else { GROUP / lanes },
            splits,
        }
    }

    pub(super) fn unsplit(self) -> RowPartition {
        RowPartition { splits: 1, ..self }
    }

    /// The same sharing of each row, for another number of them.
    pub(super) fn for_rows(self, rows: usize) -> RowPartition {
        RowPartition { rows, ..self }
    }

    /// Adds what [`RowThread::in_every_row_group`] declares.
    pub(super) fn add_row_group_to(self, arguments: &mut Arguments<'_>) {
        arguments.sizes([self.items, self.lanes]);
    }

    /// Starts the arguments of a kernel that starts with [`RowThread::new`].
    pub(super) fn arguments<'a>(self) -> Arguments<'a> {
        let mut arguments = Arguments::for_threads(self.rows * self.splits * self.lanes);
        arguments.sizes([self.rows, self.items, self.lanes, self.spacing, self.splits]);
        arguments
    }
}

/// One thread's share of [`RowPartition`].
pub(super) struct RowThread {
    pub(super) row: Value,
    pub(super) split: Value,
    /// Where this part's result goes, in an array of `[splits, rows]`.
    pub(super) job: Value,
    /// Whether this is the one thread that stores the result.
    pub(super) leads: Value,
    first: Value,
    end: Value,
    group: RowGroup,
}

impl RowThread {
    pub(super) fn new() -> RowThread {
        let [rows, items, lanes, spacing, splits] = parameters();
        let thread = thread_in_group();
        let lane = thread / spacing % lanes;
        let job = group_index() * (uint(GROUP_SIZE) / lanes)
            + thread / (spacing * lanes) * spacing
            + thread % spacing;
        let (split, share) = (job / rows, items.div_ceil(splits));
        // Spare threads get no items, and stay for the barriers.
        let has_job = split.lt(splits);
        RowThread {
            row: job % rows,
            split,
            job,
            leads: has_job & lane.eq(0),
            first: split.min(splits) * share + lane,
            end: has_job.select(((split + 1) * share).min(items), 0),
            group: RowGroup { lanes, spacing },
        }
    }

    /// For a contiguous row that each row group goes through by itself, in the order in
    /// which [`RowThread::new`] would.
    pub(super) fn in_every_row_group() -> RowThread {
        let ([items, lanes], zero) = (parameters(), uint(0));
        let lane = thread_in_group() % lanes;
        RowThread {
            row: zero,
            split: zero,
            job: zero,
            leads: lane.eq(0),
            first: lane,
            end: items,
            group: RowGroup {
                lanes,
                spacing: uint(1),
            },
        }
    }

    pub(super) fn for_each_item(&self, body: impl FnOnce(Value)) {
        for_range(self.first, self.end, self.group.lanes, body);
    }

    pub(super) fn combine(&self, state: &[Var], merge: impl Fn(&[Value], &[Value]) -> Vec<Value>) {
        self.group.combine(state, merge);
    }

    pub(super) fn add_up(&self, sums: &[Var]) {
        self.group.add_up(sums);
    }
}

/// A power of two of threads, evenly spaced in their workgroup.
pub(super) struct RowGroup {
    pub(super) lanes: Value,
    pub(super) spacing: Value,
}

impl RowGroup {
    /// Leaves each thread with the merged state of its row group. The whole workgroup must call it.
    ///
    /// Planes or not, the same pairs meet in the same order, so the results are the same.
    pub(super) fn combine(&self, state: &[Var], merge: impl Fn(&[Value], &[Value]) -> Vec<Value>) {
        let current = || state.iter().map(|part| part.get()).collect::<Vec<_>>();
        let absorb = |other: Vec<Value>| {
            state
                .iter()
                .zip(merge(&current(), &other))
                .for_each(|(part, merged)| part.set(merged));
        };
        let span = self.spacing * self.lanes;
        let plane = if uses(Variant::Planes) {
            target().plane_size
        } else {
            1
        };
        for mask in (0..plane.ilog2()).map(|bit| 1 << bit) {
            when(self.spacing.le(mask) & span.gt(mask), || {
                absorb(
                    current()
                        .into_iter()
                        .map(|part| part.shuffle_xor(mask))
                        .collect(),
                );
            });
        }

        let boards: Vec<_> = current()
            .iter()
            .map(|part| Shared::new(part.ty(), 1, GROUP_SIZE))
            .collect();
        let (thread, mask) = (thread_in_group(), Var::new(self.spacing.max(plane)));
        while_true(
            || mask.get().lt(span),
            || {
                boards
                    .iter()
                    .zip(current())
                    .for_each(|(board, part)| board.store(thread, &[part]));
                barrier();
                absorb(
                    boards
                        .iter()
                        .map(|board| board.load(thread ^ mask.get())[0])
                        .collect(),
                );
                barrier();
                mask.set(mask.get() * 2);
            },
        );
    }

    pub(super) fn add_up(&self, sums: &[Var]) {
        self.combine(sums, |ours, theirs| {
            ours.iter().zip(theirs).map(|(&a, &b)| a + b).collect()
        });
    }
}
