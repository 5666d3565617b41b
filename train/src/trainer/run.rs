//! Steps, validations and saves, and the order in which they come.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use tensorjack::Tensor;
use tensorjack_collective::Communicator;
use tensorjack_files::failed;
use tensorjack_nn::{Gradients, Module, ParameterValue, eval_mode, train_mode};

use super::checkpoint::has_a_best;
use super::ranks::{broadcast, gather};
use super::report::Report;
use super::score::{Score, Tally, Totals, read};
use super::{Event, Step, Trainer, Validation, folder};
use crate::error::ensure;
use crate::{Batches, Error};

type Result<T = ()> = std::result::Result<T, Error>;
type Scorer<'a, M, B> = &'a dyn Fn(&M, &B) -> tensorjack::Result<Score>;

/// A step whose numbers are still on the device.
struct Unread {
    tallies: Vec<Tally>,
    gradient_norm: Tensor,
    rate: f64,
    time: Duration,
}

impl<M: Module, B: Send + 'static> Trainer<'_, M, B> {
    pub(super) fn run(&mut self, score: Scorer<'_, M, B>) -> Result {
        let (options, first) = (self.options.clone(), self.steps_read());
        let is_new = self.saved_step.is_none();
        let mut report = Report::start(
            &options,
            if is_new { 0 } else { first + 1 },
            self.listener.take(),
        )?;
        let ranks = &options.ranks;
        let mut batches = self
            .loader
            .shares(first.saturating_mul(options.accumulate)..usize::MAX, ranks)?;
        let epoch = self.loader.batches_per_epoch().div_ceil(options.accumulate);
        let validate_every = options.validate_every.unwrap_or(epoch);
        if is_new {
            self.validate(score, &mut report)?;
        } else {
            // The last run may have been killed between its checkpoint and these.
            self.export_models()?;
        }

        let (mut unread, mut is_save_due, mut factor) = (Vec::new(), false, self.plateau_factor());
        for step in first..options.steps {
            if self.is_out_of_patience() {
                break;
            }
            let (start, statistics) = (Instant::now(), self.statistics());
            train_mode(
                self.model,
                options.seed.wrapping_add((ranks.rank() as u64) << 32),
                step as u64,
            );
            let (tallies, mut gradients) = self.gradients(step, &mut batches, score)?;
            let gradient_norm = gradients
                .clip_on_device(options.clip.unwrap_or(f64::INFINITY))?
                .reshape([1])?;
            let mut time = start.elapsed();
            if is_save_due {
                // Only now is the last step's model known to give a finite loss.
                self.check_finite(
                    "the loss at step",
                    step + 1,
                    total(&tallies)?.across(ranks)?.loss(),
                )?;
                time = start.elapsed();
                let newer = self.replace_statistics(statistics)?;
                self.save()?;
                self.replace_statistics(newer)?;
            }
            let (start, rate) = (Instant::now(), options.schedule.rate(step) * factor);
            self.optimizer.step(self.model, &gradients, rate)?;
            drop(gradients);
            unread.push(Unread {
                tallies,
                gradient_norm,
                rate,
                time: time + start.elapsed(),
            });

            let comes =
                |every: usize| (step + 1).is_multiple_of(every) || step + 1 == options.steps;
            let validates = self.validation.is_some() && comes(validate_every);
            is_save_due = comes(options.save_every) && !validates;
            if validates || is_save_due || comes(options.log_every) {
                self.read_steps(std::mem::take(&mut unread), &mut report)?;
            }
            if validates {
                self.validate(score, &mut report)?;
                self.save()?;
                factor = self.plateau_factor();
            }
        }
        if is_save_due {
            eval_mode(self.model);
            let tally = self.tally(&next(&mut batches)?, score)?;
            self.check_finite(
                "the loss after step",
                options.steps,
                total(&[tally])?.across(ranks)?.loss(),
            )?;
            self.save()?;
        }
        Ok(())
    }

    fn steps_read(&self) -> usize {
        self.progress.history.losses.len()
    }

    /// The gradients of the mean loss over a step's batches.
    fn gradients(
        &mut self,
        step: usize,
        batches: &mut Batches<B>,
        score: Scorer<'_, M, B>,
    ) -> Result<(Vec<Tally>, Gradients)> {
        let mut gradients = match self.options.allow_unused {
            true => Gradients::allowing_unused(),
            false => Gradients::new(),
        };
        let (ranks, first) = (
            &self.options.ranks,
            step.saturating_mul(self.options.accumulate),
        );
        let numbers = first..first.saturating_add(self.options.accumulate);
        let own = numbers
            .filter(|&it| self.loader.has_share(it, ranks))
            .count();
        let (mut tallies, mut total, unit) = (Vec::new(), 0, &mut self.unit);
        let mut weighed = |model: &M, batch: Option<B>| {
            let score = batch.map(|it| score(model, &it)).transpose()?;
            score.iter().try_for_each(Score::check)?;
            let count = score.as_ref().map_or(0, |it| it.count);
            // The total count is not known until the last batch, so the run's first stands in for it.
            let unit = match *unit {
                Some(known) => known,
                None => *unit.insert(
                    gather(ranks, &count)?
                        .into_iter()
                        .fold(1, usize::max)
                        .next_power_of_two() as f64,
                ),
            };
            let loss = score
                .as_ref()
                .map(|it| it.loss.mul(count as f64 / unit))
                .transpose();
            total += count;
            tallies.extend(score.map(Score::into_tally).transpose()?);
            loss
        };
        for _ in 1..own {
            let batch = next(batches)?;
            gradients.accumulate_and_reduce(self.model, &Communicator::default(), |model| {
                weighed(model, Some(batch))
            })?;
        }
        let last = (own > 0).then(|| next(batches)).transpose()?;
        gradients.accumulate_and_reduce(self.model, ranks, |model| weighed(model, last))?;
        let factor =
            self.unit.unwrap_or(1.0) / gather(ranks, &total)?.into_iter().sum::<usize>() as f64;
        if factor != 1.0 {
            gradients.scale(factor)?;
        }
        Ok((tallies, gradients))
    }

    fn read_steps(&mut self, unread: Vec<Unread>, report: &mut Report<'_>) -> Result {
        let start = Instant::now();
        let vectors = unread.iter().flat_map(|it| {
            it.tallies
                .iter()
                .map(|it| &it.numbers)
                .chain([&it.gradient_norm])
        });
        let mut numbers = read(&vectors.collect::<Vec<_>>())?;
        self.device.synchronize()?;
        let time = start.elapsed() + unread.iter().map(|it| it.time).sum();
        for it in &unread {
            let mut totals = Totals::default();
            totals.add(&it.tallies, &mut numbers);
            let totals = totals.across(&self.options.ranks)?;
            let step = Step {
                number: self.steps_read() + 1,
                loss: totals.loss(),
                metrics: totals.metrics(),
                rate: it.rate,
                gradient_norm: numbers.next().unwrap_or(f32::NAN),
                seconds: time.as_secs_f64() / unread.len() as f64,
            };
            self.check_finite("the loss at step", step.number, step.loss)?;
            self.check_finite(
                "the norm of the gradients at step",
                step.number,
                step.gradient_norm,
            )?;
            self.progress.history.losses.push(step.loss);
            report.tell(Event::Step(&step))?;
        }
        Ok(())
    }

    fn tally(&self, batch: &B, score: Scorer<'_, M, B>) -> Result<Tally> {
        let score = score(self.model, batch)?;
        score.check()?;
        Ok(score.into_tally()?)
    }

    /// Does nothing without validation data.
    fn validate(&mut self, score: Scorer<'_, M, B>, report: &mut Report<'_>) -> Result {
        let Some(loader) = &self.validation else {
            return Ok(());
        };
        eval_mode(self.model);
        let ranks = &self.options.ranks;
        broadcast(ranks, self.model, |it| it.is_statistic().then_some(0))?;
        let (mut batches, mut totals) = (
            loader
                .shares(0..loader.batches_per_epoch(), ranks)?
                .peekable(),
            Totals::default(),
        );
        while batches.peek().is_some() {
            let some = batches.by_ref().take(self.options.log_every.max(64));
            let tallies = some.map(|batch| self.tally(&batch?, score));
            add_up(&mut totals, &tallies.collect::<Result<Vec<_>>>()?)?;
        }
        let (step, options, totals) = (self.steps_read(), &self.options, totals.across(ranks)?);
        let (monitor, names) = (&options.monitor, Vec::from_iter(totals.names()));
        ensure!(
            names.contains(&&**monitor),
            "there is no metric {monitor:?} to monitor, only {names:?}"
        );
        self.check_finite("the validation loss after step", step, totals.loss())?;

        let validation = Validation {
            step,
            loss: totals.loss(),
            metrics: totals.metrics(),
        };
        let history = &mut self.progress.history;
        let best = history
            .trials()
            .filter_map(|it| options.cost(it))
            .reduce(f64::min);
        if step > 0
            && options
                .cost(&validation)
                .is_some_and(|cost| best.is_none_or(|best| cost < best))
        {
            history.best_step = Some(step);
        }
        report.tell(Event::Validation(&validation))?;
        history.validations.push(validation);
        Ok(())
    }

    fn is_out_of_patience(&self) -> bool {
        self.options
            .patience
            .is_some_and(|patience| self.progress.history.trials_since_best() >= patience)
    }

    /// Replays the validations, so that a checkpoint needs nothing more.
    fn plateau_factor(&self) -> f64 {
        self.options.plateau.clone().map_or(1.0, |mut plateau| {
            for validation in self.progress.history.trials() {
                plateau.record(self.options.cost(validation).unwrap_or(f64::NAN));
            }
            plateau.rate()
        })
    }

    fn statistics(&mut self) -> Vec<ParameterValue> {
        let statistics = self
            .model
            .parameters_mut()
            .into_iter()
            .filter(|it| it.is_statistic());
        statistics.map(|it| it.value().clone()).collect()
    }

    fn replace_statistics(&mut self, values: Vec<ParameterValue>) -> Result<Vec<ParameterValue>> {
        let old = self.statistics();
        let statistics = self
            .model
            .parameters_mut()
            .into_iter()
            .filter(|it| it.is_statistic());
        statistics
            .zip(values)
            .try_for_each(|(statistic, value)| statistic.assign(value))?;
        Ok(old)
    }

    /// The checkpoint goes first, since the models can be made again from it.
    fn save(&mut self) -> Result {
        let [path, best] =
            [folder::CHECKPOINT, folder::BEST].map(|name| self.options.out.join(name));
        let state = self.optimizer.state()?;
        if self.options.ranks.rank() == 0 {
            // A run that this one replaces would leave a best model that seems to be ours.
            if self.saved_step.is_none() && has_a_best(&path) && best.is_dir() {
                fs::remove_dir_all(&best).map_err(|error| failed("remove", &best, error))?;
            }
            self.progress.save(&path, self.model, state, &self.device)?;
        }
        self.saved_step = Some(self.steps_read());
        self.export_models()
    }

    fn export_models(&mut self) -> Result {
        if self.options.ranks.rank() > 0 {
            return Ok(());
        }
        let out = self.options.out.clone();
        self.export_to(&out)?;
        match self.progress.history.best_step == self.saved_step {
            true => self.export_to(&out.join(folder::BEST)),
            false => Ok(()),
        }
    }

    fn export_to(&mut self, folder: &Path) -> Result {
        fs::create_dir_all(folder).map_err(|error| failed("create", folder, error))?;
        Ok(match &mut self.export {
            Some(export) => export(self.model, folder),
            None => self.model.save(&folder.join(folder::MODEL)),
        }?)
    }

    fn check_finite(&self, what: &str, step: usize, value: f32) -> Result {
        let prefix = self.options.name_prefix;
        let advice = if prefix.is_empty() {
            "learning rate"
        } else {
            "lr"
        };
        ensure!(
            value.is_finite(),
            "{what} {step} is {value}, which is not finite; try a lower {prefix}{advice}"
        );
        Ok(())
    }
}

fn next<B>(batches: &mut Batches<B>) -> Result<B> {
    Ok(batches
        .next()
        .ok_or_else(|| Error::new("the run has too many batches to count"))??)
}

fn add_up(totals: &mut Totals, tallies: &[Tally]) -> Result {
    let vectors: Vec<_> = tallies.iter().map(|it| &it.numbers).collect();
    totals.add(tallies, &mut read(&vectors)?);
    Ok(())
}

fn total(tallies: &[Tally]) -> Result<Totals> {
    let mut totals = Totals::default();
    add_up(&mut totals, tallies).map(|()| totals)
}
