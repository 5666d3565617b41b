//! Work that is issued while a device is still busy, where an asynchronous backend has its races.

use std::thread;
use std::time::Duration;

use tensorjack::{AttentionOptions, DType, Device, Result, Tensor};
use web_time::Instant;

use super::checks::{Breach, KERNELS, every_op, expect, expect_right, needs_threads, vector};
use super::errors::{bad_lookup, expect_error, is_bad_index};
use super::threads::joined;
use crate::array::Array;
use crate::case::invariants::copy;
use crate::case::run::attempt;
use crate::case::{CaseTensor, Script, Step};
use crate::suite::values::{Fill, Rng};

/// Products that keep a device busy for a while.
pub(super) struct SlowWork {
    matrix: Tensor,
    products: u32,
}

impl SlowWork {
    /// The time decides only how much is queued, and no verdict.
    pub const TIME: Duration = Duration::from_millis(40);

    pub fn new(device: &Device) -> Result<Self> {
        // Launches alone would not get ahead of a quick device, so the matrix grows first.
        let mut sizes = [128, 256, 512, 1024, 2048]
            .map(|side| (side, 4))
            .into_iter()
            .chain((3..10).map(|doublings| (2048, 1 << doublings)));
        let (mut side, mut products) = (64, 4);
        loop {
            let matrix = Tensor::eye(side, DType::F32, device)?;
            // The first may compile a kernel.
            matrix.matmul(&matrix)?.to_bytes()?;
            let (mut work, start) = (Self { matrix, products }, Instant::now());
            work.one()?.to_bytes()?;
            let share = start.elapsed().div_duration_f64(Self::TIME);
            match sizes.next().filter(|_| share < 0.125) {
                Some(next) => (side, products) = next,
                None => {
                    work.products = (f64::from(products) / share.max(0.125)).ceil() as u32;
                    return Ok(work);
                }
            }
        }
    }

    /// Queues the work, and gives its result, which is the identity.
    pub fn start(&self) -> Result<Tensor> {
        (0..self.products).try_fold(self.matrix.clone(), |x, _| x.matmul(&self.matrix))
    }

    /// Queues the work, and gives a vector of one 1 that waits for it.
    pub fn one(&self) -> Result<Tensor> {
        self.start()?.reshape([-1])?.narrow(0, 0, 1)
    }
}

/// Upload, use and drop, often enough to go round a ring of staging memory or of arguments.
pub(super) fn uploads_behind_slow_work(device: &Device) -> Result<(), Breach> {
    let slow = SlowWork::new(device)?;
    for (length, rounds) in [
        (1, 1200),
        (67, 300),
        (16_411, 150),
        (300_007, 60),
        (2_100_001, 12),
    ] {
        let busy = slow.one()?;
        let mut results = Vec::new();
        for round in 0..rounds {
            let values = (0..length).map(|i| (i % 1009 + round) as f32).collect();
            let x = Tensor::from_vec(values, [length], device)?;
            // The upload and an intermediate are freed here, with their readers still queued.
            results.push(x.add(&x)?.add(round)?);
        }
        for (round, result) in results.iter().enumerate() {
            let what =
                format!("round {round} of uploading {length} values, using and dropping them");
            expect(&what, result, |i| 2 * (i % 1009) + 3 * round)?;
        }
        expect("the slow work", &busy, |_| 1)?;

        // These land in memory that queued kernels have yet to read, and are read with no op between.
        let upload = |round: usize| Tensor::from_vec(vec![round as f32; length], [length], device);
        for round in 1..=3 {
            let (freed, _busy) = (upload(0)?, slow.start()?);
            let _reader = freed.abs()?;
            drop(freed);
            expect(
                &format!("an upload of {length} values behind slow work"),
                &upload(round)?,
                |_| round,
            )?;
        }
    }
    Ok(())
}

/// A tensor that is long since ready gets readers and writers by turns, all still queued.
pub(super) fn updates_behind_slow_work(device: &Device) -> Result<(), Breach> {
    let slow = SlowWork::new(device)?;
    for length in [2, 67, 70_001, 1_100_003] {
        // All but the first element, so that the write cannot be a swap of buffers.
        let tail = |round: usize| {
            let values = (1..length).map(|i| (i % 1009 + round) as f32);
            Tensor::from_vec(values.collect(), [length - 1], device)
        };
        let after = |round: usize| move |i: usize| if i == 0 { 0 } else { i % 1009 + round };
        let (mut x, mut y) = (
            vector(length, after(0), device)?,
            vector(length, after(0), device)?,
        );
        let (ready, ones) = (copy(&tail(1)?)?, vector(length, |_| 1, device)?);
        let (busy, mut earlier) = (slow.one()?, Vec::new());
        for (round, source) in [Some(ready), None, None].into_iter().enumerate() {
            earlier.push([x.abs()?, y.mul(&busy)?]);
            x.slice_assign(&source.map_or_else(|| tail(round + 1), Ok)?, 0, 1)?;
            y.add_assign(&ones)?;
        }
        expect("a tensor read while its add_assign is queued", &y, |i| {
            i % 1009 + 3
        })?;
        for (round, [x, y]) in earlier.iter().enumerate() {
            expect(
                "a result queued before a slice_assign of its operand",
                x,
                after(round),
            )?;
            expect(
                "a result queued before an add_assign of its operand",
                y,
                |i| i % 1009 + round,
            )?;
        }
        x.slice_assign(&slow.one()?.expand([length - 1])?, 0, 1)?;
        expect("a tensor read while its slice_assign is queued", &x, |i| {
            i.min(1)
        })?;
    }
    Ok(())
}

/// More is freed than a pool would keep, while the kernels that read it are still queued.
pub(super) fn frees_behind_slow_work(device: &Device) -> Result<(), Breach> {
    let slow = SlowWork::new(device)?;
    let filled = |i: usize| Tensor::full([4_100_000 - 50_021 * i], i + 1, DType::F32, device);
    let operands = (0..48).map(filled).collect::<Result<Vec<_>>>()?;
    // An update gives a lazy backend's constant its memory.
    let resident = |mut x: Tensor| x.slice_assign(&x.narrow(0, 0, 1)?.abs()?, 0, 1).map(|()| x);
    let operands = operands
        .into_iter()
        .map(resident)
        .collect::<Result<Vec<_>>>()?;
    device.synchronize()?;
    let _busy = [slow.start()?, slow.start()?];
    let least = operands.into_iter().map(|x| x.amin([0], true));
    let least = Tensor::cat(&least.collect::<Result<Vec<_>>>()?, 0)?;
    expect("the least of each of many freed tensors", &least, |i| i + 1)
}

/// A wait that outlasts a driver's timeout must go on.
pub(super) fn long_waits_end_with_the_work(device: &Device) -> Result<(), Breach> {
    const TIME: Duration = Duration::from_millis(2500);
    needs_threads()?;
    let mut slow = SlowWork::new(device)?;
    let (table, start) = (vector(9, |i| i, device)?, Instant::now());
    let first = slow.one()?;
    // A backend that has done the work by now has nothing to wait for.
    if start.elapsed() < SlowWork::TIME / 4 {
        slow.products *= TIME.div_duration_f64(SlowWork::TIME) as u32;
    }
    expect("slow work", &first, |_| 1)?;
    drop(super::checks::resident(2, 300_007, 7.0, device)?);
    let one = slow.one()?;
    let results = [one.add(&one)?, one.expand([300_007])?.add(1)?];
    let bad = bad_lookup(&table);
    thread::scope(|scope| {
        let readers = results
            .each_ref()
            .map(|y| scope.spawn(|| expect("a read after a long wait", y, |_| 2)));
        let waited = bad.and_then(|_held| device.synchronize());
        expect_error(
            "synchronizing after a long wait and a failed lookup",
            waited,
            is_bad_index,
        )?;
        readers.into_iter().try_for_each(joined)
    })
}

/// Each kind of kernel reads an operand that is not yet computed, and is read at once.
pub(super) fn reads_wait_for_results(device: &Device) -> Result<(), Breach> {
    let slow = SlowWork::new(device)?;
    let more: &[(_, super::checks::Work)] = &[
        ("bitcast", |x| x.bitcast(DType::U32)?.bitcast(DType::F32)),
        ("a view", |x| x.narrow(0, 1, 5)),
        ("a sort's positions", |x| x.sort(0, true)?.1.narrow(0, 1, 1)),
        ("one element", |x| x.amax([0], false)),
    ];
    for (op, work) in KERNELS.iter().chain(more) {
        // What a read that does not wait would find.
        drop(super::checks::resident(4, 67, 7.0, device)?);
        let ones = slow.one()?.add(&Tensor::zeros([67], DType::F32, device)?)?;
        expect(&format!("{op} of a queued result"), &work(&ones)?, |_| 1)?;
    }
    later_results_wait(&slow, device)
}

/// Of an op with several results, any may be the first to be read, or to be used.
fn later_results_wait(slow: &SlowWork, device: &Device) -> Result<(), Breach> {
    for (position, is_used) in [(1, false), (1, true), (2, false)] {
        let cases = every_op(&format!("result {position}, used: {is_used}"));
        for case in cases.iter().filter(|case| position < case.outputs.len()) {
            let uploads = case.upload(device)?;
            let _busy = slow.start()?;
            let outputs = case.launch(&uploads, device)?;
            let result = &outputs[position];
            let early = if is_used {
                copy(result)?
            } else {
                result.clone()
            }
            .to_bytes()?;
            device.synchronize()?;
            if early != result.to_bytes()? {
                return Err(Breach::Broken(format!(
                    "{}: it was read before it was written",
                    case.name
                )));
            }
        }
    }
    Ok(())
}

/// Every op twice over, on operands that queued kernels make and that are dropped at once.
pub(super) fn ops_behind_slow_work(device: &Device) -> Result<(), Breach> {
    let slow = SlowWork::new(device)?;
    let [first, second] = [every_op("first"), every_op("second")];
    for (first, second) in first.chunks(16).zip(second.chunks(16)) {
        let cases: Vec<_> = first.iter().zip(second).flat_map(<[_; 2]>::from).collect();
        let _busy = slow.start()?;
        let queue = |case: &&Script| {
            let uploads = case.upload(device)?;
            let computed = uploads.iter().map(|x| x.maximum(x));
            case.launch(&computed.collect::<Result<Vec<_>>>()?, device)
        };
        let queued: Vec<_> = cases.iter().map(|case| attempt(|| queue(case))).collect();
        for (case, outputs) in cases.iter().zip(queued) {
            expect_right(case, outputs, device)?;
        }
    }
    Ok(())
}

/// Thousands of launches with no read between them.
pub(super) fn long_queues_keep_order(device: &Device) -> Result<(), Breach> {
    const STEPS: usize = 2500;
    let (mut x, step) = (vector(67, |i| i, device)?, vector(67, |_| 1, device)?);
    let _busy = SlowWork::new(device)?.start()?;
    for _ in 0..STEPS {
        x.add_assign(&step)?;
        x = x.flip([0])?;
    }
    expect("a long chain of updates", &x, |i| i + STEPS)
}

/// A decoder's loop: append to a cache, and attend to all of it. It then goes back, as for a new prompt.
pub(super) fn decoding_reads_a_growing_cache(device: &Device) -> Result<(), Breach> {
    const SHAPE: [usize; 4] = [1, 2, 288, 16];
    let rng = &mut Rng::from_name("decoding");
    let mut random =
        |heads| Fill::Between(-1.5, 1.5).array(DType::F32, &[1, heads, 1, SHAPE[3]], rng);
    let upload = |x: &Array| Tensor::from_bytes(x.to_bytes(), &x.shape[..], x.dtype, device);
    // What is not yet written must not be read.
    let empty = || Tensor::full(SHAPE, f32::NAN, DType::F32, device);
    let mut caches = [empty()?, empty()?];
    let mut held = [(); 2].map(|()| Array::from_fn(DType::F32, &SHAPE, |_| false.into()));
    for position in (0..270).chain(30..40) {
        for (cache, held) in caches.iter_mut().zip(&mut held) {
            let new = random(SHAPE[1]);
            cache.slice_assign(&upload(&new)?, 2, position)?;
            for (i, value) in new.iter().enumerate() {
                held.set(
                    held.position(&[0, i / SHAPE[3], position, i % SHAPE[3]]),
                    value,
                );
            }
        }
        let query = random(2 * SHAPE[1]);
        let [keys, values] = caches
            .each_ref()
            .map(|cache| cache.narrow(2, 0, position + 1));
        let y = upload(&query)?.attention(
            &keys?,
            &values?,
            AttentionOptions::new().with_causal(true),
        )?;

        let mut case = Script::named(&format!("attention at position {position}"));
        let [keys, values] = held.each_ref().map(|held| held.take(2, 0, position + 1, 1));
        let inputs = [("k", keys), ("q", query), ("v", values)];
        case.inputs
            .extend(inputs.map(|(name, x)| (name.into(), CaseTensor::contiguous(x))));
        case.outputs = vec!["y".into()];
        case.steps.push(Step {
            op: "attention".into(),
            args: ["q", "k", "v"].map(String::from).into(),
            out: case.outputs.clone(),
            attributes: Default::default(),
        });
        expect_right(&case, Ok(vec![y]), device)?;
    }
    Ok(())
}
