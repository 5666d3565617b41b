//! Calls that repeat their shapes, which a cache with too short a key takes for one another.

use std::sync::Arc;

use tensorjack::{DType, Device, Result, Tensor};

use super::Layout;
use super::catalog::grown::grown_first;
use super::catalog::variation::{self, Variants};
use super::catalog::{self, Entry, Form};
use super::judge::{self, Answers, Fault};
use super::plan::{Kind, Plan, Trial};
use super::probe::Probe;
use crate::array::Array;
use crate::case::Script;
use crate::case::invariants::copy;
use crate::case::run::attempt;
use crate::oracle;
use crate::report::{Failure, Verdict};

/// A backend may cache only what it has seen twice, and addresses come round after a few frees.
const ROUNDS: usize = 5;

/// The ops whose sizes change with each token or request, and that backends specialize for them.
const EVICTED: [&str; 10] = [
    "contiguous",
    "add",
    "sum",
    "argmax",
    "matmul",
    "linear",
    "softmax",
    "rms_norm",
    "attention",
    "conv2d",
];
const SIZES: usize = 530;
const AGAIN: &str = "all as at first";

#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// Other attributes, each followed by the first call again.
    Attributes,
    /// The same, with shapes that have the first's elements, result or all but one size.
    Shapes,
    /// More sizes than a cache keeps, and then the first ones again.
    Return,
    /// New values in new buffers, which a pool puts where the old ones were.
    Contents,
    /// New values in the same buffers, by each op that updates.
    InPlace,
    /// New values further along the same buffers.
    Offsets,
}

/// Words on what is new in a call, and the call.
type Call = (String, Script);

pub(super) struct History {
    op: &'static str,
    dtype: DType,
    form: Form,
    change: Change,
    /// For new attributes or shapes, the calls that differ from `form`.
    others: Variants,
}

pub(super) fn plans() -> Vec<Plan> {
    let mut plans = Vec::new();
    let mut add = |history: History| {
        let change = match history.change {
            Change::Attributes => "attributes",
            Change::Shapes => "shapes",
            Change::Return => "sizes-and-back",
            Change::Contents => "contents",
            Change::InPlace => "in-place",
            Change::Offsets => "offsets",
        };
        let detail = format!("new-{change}-{}", history.form.label);
        let (op, dtype, layout) = (history.op, history.dtype, history.form.plain_layout());
        plans.push(Plan::new(
            "history",
            op,
            dtype,
            layout,
            &detail,
            Kind::History(Arc::new(history)),
        ));
    };
    let weighted = ("models", catalog::models::weighted());
    for (family, entries) in catalog::all_families().chain([weighted]) {
        for Entry { op, dtypes, forms } in entries {
            let dtype = dtypes[0];
            let mut add = |form: &Form, change, others| {
                let form = form.clone();
                add(History {
                    op,
                    dtype,
                    form,
                    change,
                    others,
                });
            };
            let mut firsts = vec![forms[0].clone()];
            if family != "models" {
                firsts.extend(grown_first(family, op, dtype, &forms).into_iter().take(1));
            }
            if forms[0].has_operands() {
                for form in &firsts {
                    for change in [Change::Contents, Change::InPlace, Change::Offsets] {
                        add(form, change, Vec::new());
                    }
                }
            }
            if family == "models" {
                continue;
            }
            if EVICTED.contains(&op) {
                add(&forms[0], Change::Return, Vec::new());
            }
            // With a number for an operand, an op is another op.
            let applied = forms.iter().find(|form| form.is_applied());
            firsts.extend(applied.filter(|_| !forms[0].is_applied()).cloned());
            let attributes = firsts.iter().map(|form| {
                (
                    form,
                    Change::Attributes,
                    variation::of_attributes(op, dtype, form, &forms),
                )
            });
            let shapes = (
                &forms[0],
                Change::Shapes,
                variation::of_shapes(op, dtype, &forms[0]),
            );
            for (form, change, others) in attributes.chain([shapes]).filter(|it| !it.2.is_empty()) {
                add(form, change, others);
            }
        }
    }
    plans
}

impl History {
    pub fn prepare(self: Arc<Self>, name: &str) -> Trial {
        let calls = self.calls(name);
        let first = oracle::evaluate(&calls[0].1);
        let answer = |(round, (words, case)): (usize, &Call)| match &words[..] {
            _ if round == 0 => Some(first.clone()),
            AGAIN => Some(first.clone()),
            // Most sizes are there only to fill a cache.
            _ if self.change == Change::Return && round < SIZES && !round.is_multiple_of(13) => {
                None
            }
            _ => Some(oracle::evaluate(case)),
        };
        let answers = calls.iter().enumerate().map(answer).collect();
        Box::new(move |name, probe| self.judge(name, &calls, answers, probe))
    }

    /// A call with no answers has only to succeed.
    fn judge(
        &self,
        name: &str,
        calls: &[Call],
        answers: Vec<Answers>,
        probe: &Probe,
    ) -> Result<Verdict, Box<Failure>> {
        let mut buffers = Vec::new();
        for (round, ((words, case), answers)) in calls.iter().zip(answers).enumerate() {
            let run = |buffers: &mut Vec<Tensor>| {
                let inputs = self.inputs(calls, round, buffers, &probe.device)?;
                case.launch(&inputs, &probe.device)
            };
            let outputs = attempt(|| run(&mut buffers));
            let read = |outputs: &Vec<Tensor>| attempt(|| outputs[0].to_bytes()).is_ok();
            if answers.is_none() && outputs.as_ref().is_ok_and(read) {
                continue;
            }
            let judged = judge::judge_outputs(case, outputs, answers, probe);
            let Fault { message, .. } = match judged {
                Ok(Verdict::Passed { .. }) => continue,
                Ok(unsupported) => return Ok(unsupported),
                Err(fault) => fault,
            };
            let message = match round {
                0 => message,
                _ => format!("after {round} like calls, one with {words}: {message}"),
            };
            let mut failure = Failure::new(name, &message);
            // A case file uploads each input anew.
            if !matches!(self.change, Change::InPlace | Change::Offsets) {
                let earlier = calls[..round].iter().map(|call| call.1.clone());
                failure.attach_history(earlier.collect(), judge::with_answers(case.clone()));
            }
            return Err(Box::new(failure));
        }
        Ok(Verdict::passed())
    }

    fn calls(&self, name: &str) -> Vec<Call> {
        let case = |form: &Form, seed: usize| {
            form.case(
                &format!("{name}#{seed}"),
                self.op,
                self.dtype,
                Layout::Contiguous,
            )
        };
        let words = match self.change {
            Change::Attributes | Change::Shapes => {
                let first = (AGAIN.into(), case(&self.form, 0));
                let others = self
                    .others
                    .iter()
                    .map(|(words, form)| (words.clone(), case(form, 0)));
                let others = others.flat_map(|other| [other, first.clone()]);
                return [first.clone(), first.clone()]
                    .into_iter()
                    .chain(others)
                    .collect();
            }
            Change::Return => {
                let sized = |step| case(&self.form.lengthened(self.op, step), step);
                let first = (0..SIZES).map(|step| ("a new size".into(), sized(step)));
                let again = (0..SIZES)
                    .step_by(13)
                    .map(|step| ("a size seen long before".into(), sized(step)));
                return first.chain(again).collect();
            }
            Change::Contents => {
                let seeds = [0].into_iter().chain(0..ROUNDS);
                let mut calls: Vec<_> = seeds
                    .map(|seed| ("new contents".into(), case(&self.form, seed)))
                    .collect();
                // A cache may know a buffer by a hash of some of it.
                let mut almost = calls[ROUNDS].1.clone();
                for input in almost
                    .inputs
                    .values_mut()
                    .filter(|it| it.array.dtype != DType::U8)
                {
                    let (array, at) = (&mut input.array, |array: &Array| array.len() * 2 / 3);
                    array.set(at(array), array.get(0));
                }
                calls.push(("one element changed".into(), almost));
                return calls;
            }
            Change::InPlace => "contents updated in place",
            Change::Offsets => "another part of the same buffers",
        };
        // The first is made twice, to fill a cache that waits for a second use.
        let seeds = [0].into_iter().chain(0..ROUNDS);
        seeds
            .map(|seed| (words.into(), case(&self.form, seed)))
            .collect()
    }

    /// The buffers for one of the calls. `kept` has those that last from one call to the next.
    fn inputs(
        &self,
        calls: &[Call],
        round: usize,
        kept: &mut Vec<Tensor>,
        device: &Device,
    ) -> Result<Vec<Tensor>> {
        let upload = || calls[round].1.upload(device);
        match (self.change, round) {
            (Change::Attributes, 1..) | (Change::Contents | Change::InPlace, 1) => {}
            (Change::Attributes | Change::Shapes | Change::Return | Change::Contents, _) => {
                kept.clear();
                *kept = upload()?;
            }
            (Change::InPlace, 0) => *kept = upload()?.iter().map(copy).collect::<Result<_>>()?,
            (Change::InPlace, _) => {
                let mut old = calls[round - 1]
                    .1
                    .inputs
                    .values()
                    .flat_map(|it| it.array.iter());
                // Zero times NaN is not zero.
                let by_arithmetic = round.is_multiple_of(2) && old.all(|it| it.float().is_finite());
                for (buffer, new) in kept.iter_mut().zip(upload()?) {
                    update(buffer, &new, by_arithmetic)?;
                }
            }
            (Change::Offsets, _) => {
                if round == 0 {
                    let all = calls.iter().map(|call| call.1.upload(device));
                    let all = all.collect::<Result<Vec<_>>>()?;
                    let joined = |i| Tensor::cat(&Vec::from_iter(all.iter().map(|it| &it[i])), 0);
                    *kept = (0..all[0].len()).map(joined).collect::<Result<_>>()?;
                }
                let part = |whole: &Tensor| {
                    let length = whole.numel() / calls.len();
                    whole.narrow(0, round * length, length)
                };
                return kept.iter().map(part).collect();
            }
        }
        Ok(kept.clone())
    }
}

/// Gives `buffer` the values of `new`, as an append to a cache or an optimizer's step would.
fn update(buffer: &mut Tensor, new: &Tensor, by_arithmetic: bool) -> Result<()> {
    if by_arithmetic && buffer.dtype() == DType::F32 {
        buffer.mul_assign(&new.zeros_like()?)?;
        return buffer.add_assign(new);
    }
    let half = buffer.numel() / 2;
    buffer.slice_assign(&new.narrow(0, 0, half)?, 0, 0)?;
    buffer.slice_assign(&new.narrow(0, half, new.numel() - half)?, 0, half)
}
