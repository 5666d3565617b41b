//! Data parallelism.

use std::fs;
use std::time::Duration;

use tempfile::tempdir;
use tensorjack::{CoreError, Tensor};
use tensorjack_collective::run_threads;
use tensorjack_nn::{AdamW, Builder, Checkpoint, Linear, Sequential};
use tensorjack_train::{Error, History, Remainder, Score, Trainer, TrainerOptions};

use crate::trainer::{classify, options, rows, values};
use crate::{Result, assert_fails, cpu};

type Scorer<'a> = &'a (dyn Fn(usize, &Sequential, &Tensor) -> tensorjack::Result<Score> + Sync);

/// Each rank's history and weights. An epoch's last batch has one example, which leaves ranks idle.
fn train(
    size: usize,
    options: &TrainerOptions,
    score: Scorer<'_>,
) -> std::result::Result<Vec<(History, Vec<f32>)>, Error> {
    run_threads(size, Duration::from_secs(300), |ranks| {
        let (rank, mut options) = (ranks.rank(), options.clone());
        (options.ranks, options.clip) = (ranks, Some(0.5));
        // Only rank 0's start counts.
        let mut net = Sequential::new(&Builder::seeded(rank as u64, &cpu()))
            .then(|it| Linear::new(it, 3, 8, false))?
            .then(|it| Linear::new(it, 8, 3, true))?;
        let trainer = Trainer::new(&mut net, AdamW::new(), rows(11, 5).with_shuffle(2), options)?;
        let history = trainer
            .with_validation(rows(4, 3))
            .fit(|net, x| score(rank, net, x))?;
        Ok((history, values(&net)))
    })
}

const PLAIN: Scorer<'_> = &|_, net, x| classify(net, x);

fn numbers((history, weights): &(History, Vec<f32>)) -> Vec<f32> {
    let validations = history
        .validations
        .iter()
        .flat_map(|it| [it.loss, it.metrics["accuracy"] as f32]);
    history
        .losses
        .iter()
        .chain(weights)
        .copied()
        .chain(validations)
        .collect()
}

#[track_caller]
fn assert_follows(found: &[(History, Vec<f32>)], expected: &(History, Vec<f32>)) {
    let (first, expected) = (numbers(&found[0]), numbers(expected));
    assert!(
        first.len() == expected.len()
            && first
                .iter()
                .zip(&expected)
                .all(|(a, b)| (a - b).abs() < 1e-5),
        "{first:?}, not {expected:?}"
    );
    assert!(found.iter().all(|it| numbers(it) == first));
}

#[test]
fn ranks_follow_one_process() -> Result {
    for (size, accumulate, shards) in [(2, 1, false), (3, 1, true), (7, 2, false), (6, 1, true)] {
        let out = tempdir()?;
        let mut options = options(out.path(), 7);
        (options.accumulate, options.overwrite) = (accumulate, true);
        let expected = train(1, &options, PLAIN)?;
        options.shard_optimizer = shards;
        assert_follows(&train(size, &options, PLAIN)?, &expected[0]);
    }
    Ok(())
}

#[test]
fn a_run_resumes_on_other_ranks_with_or_without_sharding() -> Result {
    let (whole, parts) = (tempdir()?, tempdir()?);
    let (expected, mut last) = (train(1, &options(whole.path(), 12), PLAIN)?, Vec::new());
    for (steps, size, shards) in [(3, 2, true), (6, 3, true), (9, 1, false), (12, 2, true)] {
        let mut options = options(parts.path(), steps);
        (options.resume, options.shard_optimizer) = (true, shards);
        last = train(size, &options, PLAIN)?;
    }
    assert_follows(&last, &expected[0]);
    let names = |folder: &std::path::Path| {
        Vec::from_iter(
            Checkpoint::open(folder.join("checkpoint.safetensors"))
                .unwrap()
                .names()
                .map(String::from),
        )
    };
    assert_eq!(names(parts.path()), names(whole.path()));
    Ok(())
}

#[test]
fn a_rank_that_fails_ends_the_run_and_leaves_the_checkpoint() -> Result {
    let out = tempdir()?;
    let mut options = options(out.path(), 3);
    train(2, &options, PLAIN)?;
    let before = fs::read(out.path().join("checkpoint.safetensors"))?;
    (options.steps, options.resume) = (6, true);
    let fails: Scorer<'_> = &|rank, net, x| {
        if rank == 1 {
            Err(CoreError::oom("full"))
        } else {
            classify(net, x)
        }
    };
    assert_fails(
        train(2, &options, fails).map(drop),
        "holds step 3: out of memory: full",
    );
    assert!(fs::read(out.path().join("checkpoint.safetensors"))? == before);
    Ok(())
}

#[test]
fn a_dropped_remainder_starves_no_rank() -> Result {
    let out = tempdir()?;
    let steps = run_threads(4, Duration::from_secs(300), |ranks| {
        let mut options = options(out.path(), 3);
        options.ranks = ranks;
        let mut net =
            Sequential::new(&Builder::seeded(0, &cpu())).then(|it| Linear::new(it, 3, 3, true))?;
        let loader = rows(4, 3).with_remainder(Remainder::Drop);
        Ok::<_, Error>(
            Trainer::new(&mut net, AdamW::new(), loader, options)?
                .fit(classify)?
                .losses
                .len(),
        )
    })?;
    assert_eq!(steps, [3; 4]);
    Ok(())
}
