//! Timing kernels that give the same bits, to find the fastest on this device.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cubecl::hash::StableHasher;
use tensorjack::{DType, Result};

use super::{Array, CAN_BLOCK, Gpu, Kernel, lock};
use crate::ir::record;

/// Launches are repeated for this long, so that waiting for them counts for little.
const SAMPLE: Duration = Duration::from_millis(2);
/// One sample that takes this long is steady enough.
const LONG_SAMPLE: Duration = Duration::from_millis(50);
/// The fewest terms of each sum that are timed. With fewer, storing the results would decide.
const LEAST_DEPTH: usize = 128;
/// How much faster than a likelier kernel one must be, so that noise seldom decides.
const MARGIN: f64 = 1.05;
/// The bytes that are compared at each end of the results.
const COMPARED: usize = 1 << 18;

/// The choice for each list of kernels and bucket of sizes, by their hash.
#[derive(Default)]
pub(crate) struct Choices {
    hasher: RandomState,
    made: Mutex<HashMap<u64, usize>>,
}

fn name(kernel: &impl Kernel) -> String {
    kernel.variant().unwrap_or_default()
}

/// How many of `depth` terms fit in a long sample, if the least took `time`. A slow device would
/// otherwise spend minutes on timing a large product.
fn timed_depth(depth: usize, time: Duration) -> usize {
    let times = (LONG_SAMPLE.div_duration_f64(time) as usize).max(1);
    depth.min(times.saturating_mul(LEAST_DEPTH))
}

impl Gpu {
    /// The position of the fastest of `kernels`, which has the likeliest first. `launch` runs one on
    /// the operands at hand, over up to `depth` terms of each sum, into an array of `results`.
    ///
    /// They are timed once for each `bucket`. One that fails, or that differs from the first, is dropped.
    pub(crate) fn fastest<K: Kernel>(
        &self,
        kernels: &[K],
        bucket: [usize; 4],
        depth: usize,
        results: (usize, DType),
        launch: impl Fn(&Gpu, usize, usize, &Array) -> Result<()>,
    ) -> usize {
        if kernels.len() == 1 || !CAN_BLOCK {
            return 0;
        }
        let key = self.choices.hasher.hash_one((kernels, bucket));
        if let Some(&choice) = lock(&self.choices.made).get(&key) {
            return choice;
        }
        let file = self.choice_file(kernels, bucket);
        let saved = file
            .as_ref()
            .and_then(|file| std::fs::read_to_string(file).ok());
        let saved = saved.and_then(|saved| kernels.iter().position(|it| name(it) == saved));
        let choice = saved.map_or_else(|| self.race(kernels, depth, results, launch, file), Ok);
        // The op itself may still fit in memory, or else meets the same error. A later run tries again.
        let choice = choice.unwrap_or_else(|error| {
            tracing::debug!("could not time {}: {error}", K::NAME);
            0
        });
        *lock(&self.choices.made).entry(key).or_insert(choice)
    }

    /// The folder stands for the architecture and the driver, and the name for the code and the sizes.
    fn choice_file<K: Kernel>(&self, kernels: &[K], bucket: [usize; 4]) -> Option<PathBuf> {
        let folder = self.cache_folder.as_ref()?.join("tuning");
        let code = |kernel: &K| {
            record(K::NAME, self.variants.offered(), || kernel.write())
                .0
                .body
        };
        let codes: Vec<_> = kernels.iter().map(code).collect();
        Some(folder.join(format!("{:032x}", StableHasher::hash_one(&(codes, bucket)))))
    }

    fn race<K: Kernel>(
        &self,
        kernels: &[K],
        depth: usize,
        (count, dtype): (usize, DType),
        launch: impl Fn(&Gpu, usize, usize, &Array) -> Result<()>,
        mut file: Option<PathBuf>,
    ) -> Result<usize> {
        let gpu = self.uncounted();
        // The scratch counts as in use, so that it keeps to the memory limit.
        let scratch = self.empty(&[count], dtype)?;
        let run = |index, depth| {
            // Or a kernel that writes nothing would pass on the results of the one before.
            crate::fusion::clear(&gpu, &scratch)?;
            launch(&gpu, index, depth, &scratch)?;
            Ok((
                gpu.ends(&scratch)?,
                gpu.time(|| launch(&gpu, index, depth, &scratch))?,
            ))
        };
        let shallow = run(0, depth.min(LEAST_DEPTH))?;
        let depth = timed_depth(depth, shallow.1);
        let (expected, mut least) = match depth > LEAST_DEPTH {
            true => run(0, depth)?,
            false => shallow,
        };
        let mut choice = 0;
        for (index, kernel) in kernels.iter().enumerate().skip(1) {
            let fault = match run(index, depth) {
                Ok((ends, time)) if ends == expected => {
                    tracing::debug!(variant = name(kernel), depth, ?time, against = ?least, "timed");
                    if time.mul_f64(MARGIN) < least {
                        (choice, least) = (index, time);
                    }
                    continue;
                }
                Ok(_) => format!("its results differ from those of {}", name(&kernels[0])),
                Err::<_, tensorjack::CoreError>(error) => error.to_string(),
            };
            self.usage.drop_variant(&name(kernel), &fault);
            // A later run must meet the fault too.
            file = None;
        }
        if let Some(file) = file {
            let saved = std::fs::create_dir_all(file.with_file_name(""))
                .and_then(|()| std::fs::write(&file, name(&kernels[choice])));
            saved.unwrap_or_else(|error| {
                tracing::debug!("cannot write {}: {error}", file.display())
            });
        }
        Ok(choice)
    }

    /// The first and the last whole words, where tiles are whole and where they are not.
    fn ends(&self, array: &Array) -> Result<Vec<Vec<u8>>> {
        let bytes = array.memory.bytes() / 4 * 4;
        let len = bytes.min(COMPARED);
        let ends = [0, bytes - len].map(|start| array.memory.part(start, len));
        Ok(self
            .client
            .read(ends.into())?
            .iter()
            .map(|end| end.to_vec())
            .collect())
    }

    fn time(&self, launch: impl Fn() -> Result<()>) -> Result<Duration> {
        let sample = |launches: u32| {
            let start = Instant::now();
            (0..launches).try_for_each(|_| launch())?;
            self.client.wait().map(|()| start.elapsed() / launches)
        };
        let once = sample(1)?;
        if once >= LONG_SAMPLE {
            return Ok(once);
        }
        let launches = (SAMPLE.div_duration_f64(once).ceil() as u32).clamp(1, 100);
        Ok(sample(launches)?.min(sample(launches)?))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::timed_depth;

    #[test]
    fn only_a_slow_product_is_timed_over_a_part_of_its_terms() {
        let depth = |whole, micros| timed_depth(whole, Duration::from_micros(micros));
        assert_eq!([0, 20, 400].map(|it| depth(14_336, it)), [14_336; 3]);
        assert_eq!(depth(14_336, 9_000), 640);
        assert_eq!([depth(14_336, 2_000_000), depth(96, 2_000_000)], [128, 96]);
    }
}
