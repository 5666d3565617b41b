//! One layer's keys and values.

use tensorjack::{CoreError, Result, Tensor};

/// A window's buffer has this many spare positions, so that it is moved only once in as many steps.
const SPARE: usize = 64;

#[derive(Debug, Clone)]
pub(super) struct LayerCache {
    /// Keys and values, as `[batch, key heads, room, width]`.
    buffers: [Tensor; 2],
    window: Option<usize>,
    /// The position that the buffers begin with, and the one after the last that they hold.
    start: usize,
    end: usize,
}

impl LayerCache {
    pub(super) fn new(like: [&Tensor; 2], window: Option<usize>, capacity: usize) -> Result<Self> {
        if window == Some(0) {
            return Err(CoreError::invalid_argument("attend", "the window is 0"));
        }
        let room = window.map_or(capacity, |it| capacity.min(it.saturating_add(SPARE)));
        let buffers = both(|index| {
            let like = like[index];
            let [batch, heads, _, width] = like.sizes()?;
            Tensor::zeros([batch, heads, room, width], like.dtype(), like.device())
        })?;
        Ok(Self {
            buffers,
            window,
            start: 0,
            end: 0,
        })
    }

    pub(super) fn end(&self) -> usize {
        self.end
    }

    pub(super) fn can_continue(&self, len: usize) -> bool {
        len == 0 || self.first_seen(len) >= self.start
    }

    /// Puts `new` after `past` positions, and gives all that the new ones see.
    pub(super) fn append(
        &mut self,
        new: [&Tensor; 2],
        window: Option<usize>,
        past: usize,
        capacity: usize,
    ) -> Result<[Tensor; 2]> {
        let ([_, _, positions, _], held) = (new[0].sizes()?, &self.buffers[0]);
        let form = |it: &Tensor| (it.shape()[0], it.shape()[1], it.shape()[3], it.dtype());
        if form(held) != form(new[0]) {
            let (shape, dtype) = (held.shape(), held.dtype());
            return Err(mismatch(format!("its keys are {shape:?} of {dtype}")));
        }
        if window != self.window {
            return Err(mismatch("it has another window".into()));
        }
        if !self.can_continue(past) {
            let problem = format!(
                "the cache cannot go back to {past} positions, since its sliding window has moved on; truncate it to 0"
            );
            return Err(CoreError::invalid_argument("decode", problem));
        }
        let (first, end) = (self.first_seen(past), past + positions);
        self.start = self.start.min(past);
        if end - self.start > held.size(2)? {
            let kept = self.view(first, past)?;
            let mut moved = Self::new(new, window, capacity.max(end))?;
            let room = moved.buffers[0].size(2)?;
            if end - first > room {
                // A piece of a prompt sees more than the window that stays.
                let seen = both(|index| Tensor::cat(&[&kept[index], new[index]], 2))?;
                let last = both(|index| seen[index].narrow(2, end - first - room, room))?;
                moved.start = end - room;
                moved.write(last.each_ref(), moved.start)?;
                *self = moved;
                return Ok(seen);
            }
            moved.start = first;
            moved.write(kept.each_ref(), first)?;
            *self = moved;
        }
        self.write(new, past)?;
        self.view(first, end)
    }

    /// The earliest position that the query at `position` sees.
    fn first_seen(&self, position: usize) -> usize {
        self.window
            .map_or(0, |window| position.saturating_sub(window - 1))
    }

    fn view(&self, start: usize, end: usize) -> Result<[Tensor; 2]> {
        both(|index| self.buffers[index].narrow(2, start - self.start, end - start))
    }

    fn write(&mut self, new: [&Tensor; 2], start: usize) -> Result<()> {
        for (buffer, new) in self.buffers.iter_mut().zip(new) {
            buffer.slice_assign(new, 2, start - self.start)?;
            // A capture of one step would otherwise record every later one.
            if !tensorjack_autodiff::is_tracked(buffer) {
                *buffer = buffer.without_interceptors();
            }
        }
        self.end = start + new[0].size(2)?;
        Ok(())
    }
}

fn both(make: impl Fn(usize) -> Result<Tensor>) -> Result<[Tensor; 2]> {
    Ok([make(0)?, make(1)?])
}

pub(super) fn mismatch(detail: String) -> CoreError {
    let problem = format!("the cache was made for another model or batch size: {detail}");
    CoreError::invalid_argument("decode", problem)
}
