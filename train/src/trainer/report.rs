//! Where a run's numbers go: the log, the bar and the caller's listener.

use tensorjack::Result;

use super::{Event, TrainerOptions, folder};
use crate::TensorBoard;

pub type Listener<'a> = Box<dyn FnMut(Event<'_>) + 'a>;

pub struct Report<'a> {
    /// Only on rank 0.
    log: Option<TensorBoard>,
    listener: Option<Listener<'a>>,
    #[cfg(feature = "progress")]
    bar: indicatif::ProgressBar,
}

impl<'a> Report<'a> {
    /// `first_step` is the first that will have any numbers.
    pub fn start(
        options: &TrainerOptions,
        first_step: usize,
        listener: Option<Listener<'a>>,
    ) -> Result<Self> {
        Ok(Self {
            log: (options.ranks.rank() == 0)
                .then(|| TensorBoard::create(options.out.join(folder::LOGS), first_step))
                .transpose()?,
            listener,
            #[cfg(feature = "progress")]
            bar: bar::new(options, first_step.saturating_sub(1)),
        })
    }

    pub fn tell(&mut self, event: Event<'_>) -> Result<()> {
        self.log.iter_mut().try_for_each(|log| record(log, event))?;
        let mut listen = || {
            self.listener
                .iter_mut()
                .for_each(|listener| listener(event))
        };
        #[cfg(feature = "progress")]
        let mut listen = || bar::show(&self.bar, event, &mut listen);
        listen();
        Ok(())
    }
}

fn record(log: &mut TensorBoard, event: Event<'_>) -> Result<()> {
    let (group, step, loss, metrics) = match event {
        Event::Step(step) => {
            log.scalar("train/learning_rate", step.number, step.rate)?;
            log.scalar(
                "train/gradient_norm",
                step.number,
                step.gradient_norm.into(),
            )?;
            ("train", step.number, step.loss, &step.metrics)
        }
        Event::Validation(it) => ("validation", it.step, it.loss, &it.metrics),
    };
    log.scalar(&format!("{group}/loss"), step, loss.into())?;
    for (name, &value) in metrics {
        log.scalar(&format!("{group}/{name}"), step, value)?;
    }
    log.flush()
}

#[cfg(feature = "progress")]
mod bar {
    use indicatif::{ProgressBar, ProgressStyle};

    use super::{Event, TrainerOptions};

    pub fn new(options: &TrainerOptions, done: usize) -> ProgressBar {
        if !options.progress || options.ranks.rank() > 0 {
            return ProgressBar::hidden();
        }
        let style = ProgressStyle::with_template("{wide_bar} step {pos}/{len} {eta} {msg}{prefix}");
        let bar = ProgressBar::new(options.steps as u64).with_position(done as u64);
        bar.reset_eta();
        bar.with_style(style.expect("the template is valid"))
    }

    /// Clears the bar while `listen` runs, since that may print.
    pub fn show(bar: &ProgressBar, event: Event<'_>, listen: impl FnOnce()) {
        match event {
            Event::Step(step) => {
                bar.set_message(format!("loss {:.4}", step.loss));
                bar.set_position(step.number as u64);
            }
            Event::Validation(it) => bar.set_prefix(format!(", validation {:.4}", it.loss)),
        }
        bar.suspend(listen);
    }
}
