//! The report as a terminal shows it.

use std::collections::BTreeMap;
use std::fmt;

use super::suspects::{ranked_failures, suspects};
use super::{Record, Report, Tally, Verdict, grouped};

/// Failures listed beyond those that were shrunk.
const MAX_LISTED: usize = 40;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} {}", self.device, self.device.description())?;
        writeln!(
            f,
            "family       passed  failed  unsupported  native ops  decomposed  mixed  worst error/bound"
        )?;
        for family in grouped(&self.records, Record::family) {
            let Tally {
                passed,
                failed,
                unsupported,
                ..
            } = Tally::of(family.iter().copied());
            let ops: Vec<_> = grouped(family.iter().copied(), |record| record.op)
                .into_iter()
                .map(|op| (op[0].op, Tally::of(op)))
                .collect();
            let [native, decomposed, mixed] = ["native", "decomposed", "mixed"].map(|route| {
                ops.iter()
                    .filter(|(_, tally)| tally.route() == Some(route))
                    .count()
            });
            write!(
                f,
                "{:<12}{passed:>7}{failed:>8}{unsupported:>13}{native:>12}{decomposed:>12}{mixed:>7}",
                family[0].family()
            )?;
            match ops
                .iter()
                .max_by(|a, b| a.1.worst_share.total_cmp(&b.1.worst_share))
            {
                Some((op, tally)) if tally.worst_share > 0.0 => {
                    writeln!(f, "  {:.2} ({op})", tally.worst_share)?
                }
                _ => writeln!(f)?,
            }
        }
        for alike in grouped(&self.records, |record| record.lack().map(|lack| lack.kind)) {
            if let Some(lack) = alike[0].lack() {
                let (count, name) = (alike.len(), &alike[0].name);
                writeln!(f, "UNSUPPORTED {count} like {name}: {}", lack.message)?;
            }
        }
        let mut known = BTreeMap::<_, Vec<_>>::new();
        for (failure, reason) in self.known_failures() {
            known.entry(reason).or_default().push(failure.name());
        }
        for (reason, names) in known {
            writeln!(
                f,
                "KNOWN {reason}: {} failed, from {}",
                names.len(),
                names[0]
            )?;
        }
        for suspect in suspects(&self.records) {
            writeln!(f, "SUSPECT {suspect}")?;
        }
        let failures = ranked_failures(&self.records).into_iter();
        let failures = failures.filter_map(|i| match &self.records[i].verdict {
            Verdict::Failed(failure) => Some(failure),
            _ => None,
        });
        let (shrunk, others): (Vec<_>, Vec<_>) =
            failures.partition(|failure| failure.is_explained());
        for failure in shrunk.iter().chain(others.iter().take(MAX_LISTED)) {
            writeln!(f, "FAIL {failure}")?;
        }
        if others.len() > MAX_LISTED {
            writeln!(f, "and {} more failures", others.len() - MAX_LISTED)?;
        }
        write!(
            f,
            "{}: {} in {:.1} s",
            self.device,
            Tally::of(&self.records),
            self.seconds()
        )
    }
}
