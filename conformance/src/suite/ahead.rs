//! Preparing cases ahead of the device. Their values and answers take longer than it does.

use std::iter::repeat_n;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use crate::host;

const CASES_AHEAD: usize = 32;
const MOST_THREADS: usize = 4;

/// Gives `run` what `prepare` makes of each item, in their order. It may stop early.
pub(super) fn prepare_ahead<T, U: Send>(
    items: impl Iterator<Item = T> + Send,
    prepare: impl Fn(T) -> U + Sync,
    run: impl FnOnce(&mut dyn Iterator<Item = U>),
) {
    if !host::HAS_THREADS {
        return run(&mut items.map(prepare));
    }
    let (queue, places) = mpsc::sync_channel(CASES_AHEAD);
    // An item and its place in the queue are taken under one lock, which keeps the order.
    let source = Arc::new(Mutex::new((items.fuse(), queue)));
    let threads = thread::available_parallelism().map_or(1, |it| it.get().min(MOST_THREADS));
    thread::scope(|scope| {
        for source in repeat_n(source, threads) {
            let take = move || {
                let (items, queue) = &mut *source.lock().ok()?;
                let (item, (sender, place)) = (items.next()?, mpsc::channel());
                queue.send(place).ok().map(|()| (item, sender))
            };
            let prepare = &prepare;
            scope.spawn(move || {
                std::iter::from_fn(take).try_for_each(|(item, to)| to.send(prepare(item)).ok())
            });
        }
        run(&mut places.into_iter().map_while(|place| place.recv().ok()));
    });
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_slow_item_keeps_its_place_and_an_early_stop_ends_the_threads() {
        let prepare = |item: u64| {
            thread::sleep(Duration::from_millis(if item == 1 { 50 } else { 0 }));
            2 * item
        };
        let mut all = Vec::new();
        prepare_ahead(0.., prepare, |items| all.extend(items.take(100)));
        assert_eq!(all, Vec::from_iter((0..200).step_by(2)));
    }
}
