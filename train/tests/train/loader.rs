use std::collections::BTreeSet;
use std::sync::mpsc::channel;
use std::time::Duration;

use tensorjack::CoreError;
use tensorjack_train::{Dataset, Loader, Remainder};

use crate::{Result, assert_fails};

fn loader(examples: usize, batch_size: usize) -> Loader<(Vec<usize>, u64)> {
    Loader::new(Vec::from_iter(0..examples), batch_size, |batch, seed| {
        Ok((batch, seed))
    })
    .unwrap()
}

fn examples(
    batches: impl Iterator<Item = tensorjack::Result<(Vec<usize>, u64)>>,
) -> Vec<Vec<usize>> {
    batches.map(|batch| batch.unwrap().0).collect()
}

#[test]
fn an_epoch_ends_as_its_remainder_says() -> Result {
    let four = |remainder| {
        examples(
            loader(5, 2)
                .with_remainder(remainder)
                .batches(0..4)
                .unwrap(),
        )
    };
    assert_eq!(four(Remainder::Keep), [&[0, 1][..], &[2, 3], &[4], &[0, 1]]);
    assert_eq!(four(Remainder::Drop), [[0, 1], [2, 3], [0, 1], [2, 3]]);
    assert_eq!(four(Remainder::Carry), [[0, 1], [2, 3], [4, 0], [1, 2]]);
    assert_eq!(examples(loader(2, 3).epoch(7)?), [[0, 1]]);
    assert_fails(
        loader(2, 3).with_remainder(Remainder::Drop).epoch(0),
        "2 examples do not fill a batch of 3",
    );
    assert_fails(Loader::new(vec![0; 0], 1, |_, _| Ok(())), "from 0 examples");
    Ok(())
}

#[test]
fn each_epoch_has_every_example_in_an_order_of_its_own() -> Result {
    let order =
        |seed, epoch| examples(loader(23, 4).with_shuffle(seed).epoch(epoch).unwrap()).concat();
    let orders = BTreeSet::from([order(0, 0), order(0, 1), order(1, 0), (0..23).collect()]);
    assert_eq!(orders.len(), 4);
    for mut order in orders {
        order.sort_unstable();
        assert_eq!(order, Vec::from_iter(0..23));
    }
    Ok(())
}

#[test]
fn batches_depend_on_neither_the_threads_nor_the_start() -> Result {
    for remainder in [Remainder::Keep, Remainder::Drop, Remainder::Carry] {
        let from = |threads, start| -> tensorjack::Result<Vec<_>> {
            let loader = loader(23, 4).with_shuffle(3).with_remainder(remainder);
            loader.with_threads(threads).batches(start..20)?.collect()
        };
        let whole = from(0, 0)?;
        assert_eq!(
            BTreeSet::from_iter(whole.iter().map(|batch| batch.1)).len(),
            20
        );
        for (threads, start) in [(1, 0), (3, 0), (3, 8), (0, 5), (9, 19)] {
            assert_eq!(from(threads, start)?, whole[start..]);
        }
    }
    Ok(())
}

#[test]
fn threads_work_a_bounded_way_ahead() -> Result {
    let (sender, made) = channel();
    let loader =
        Loader::new(vec![0; 99], 1, move |_, _| Ok(sender.send(()).is_ok()))?.with_threads(2);
    let batches = loader.epoch(0)?;
    for _ in 0..4 {
        made.recv_timeout(Duration::from_secs(60))?;
    }
    drop((batches, loader));
    assert_eq!(made.iter().count(), 0);
    Ok(())
}

#[test]
fn a_failure_comes_in_its_turn_and_names_its_example() -> Result {
    let data = vec!["1", "2", "x", "4"].map(|text| Ok(text.parse::<u8>()?));
    let mut batches = Loader::new(data, 1, |batch, _| Ok(batch[0]))?
        .with_threads(2)
        .batches(1..4)?;
    assert_eq!(batches.next().transpose()?, Some(2));
    assert_fails(batches.next().unwrap(), "example 2: invalid digit");
    assert_eq!(batches.next().transpose()?, Some(4));
    Ok(())
}

#[test]
#[should_panic = "in the caller's code"]
fn a_panic_on_a_thread_reaches_the_caller() {
    let loader = Loader::new(vec![0], 1, |_, _| -> std::result::Result<(), CoreError> {
        panic!("in the caller's code")
    });
    loader.unwrap().epoch(0).unwrap().next();
}

#[test]
fn holding_out_loses_and_repeats_nothing() -> Result {
    let parts = |seed| {
        let parts = Vec::from_iter(0..20).hold_out(6, seed).unwrap();
        parts.map(|part| {
            assert_eq!(
                part.place(3),
                format!("example {}", part.example(3).unwrap())
            );
            Vec::from_iter((0..part.len()).map(|index| part.example(index).unwrap()))
        })
    };
    let mut all = parts(0).concat();
    all.sort_unstable();
    assert_eq!((all, parts(0)[1].len()), (Vec::from_iter(0..20), 6));
    assert_ne!(parts(0), parts(1));
    assert_fails(vec![0; 3].hold_out(3, 0), "cannot hold out 3 of 3");
    assert_fails(vec![0; 3].example(3), "3");
    Ok(())
}
