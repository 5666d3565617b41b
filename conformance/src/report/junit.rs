//! The report as JUnit XML.

use std::fmt;

use super::{Report, Tally, Verdict};
use crate::markup::Escaped;

pub(super) struct Suites<'a>(pub &'a [Report]);

impl fmt::Display for Suites<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = |tally: Tally| {
            format!(
                r#"tests="{}" failures="{}" errors="0" skipped="{}""#,
                tally.total(),
                tally.failed,
                tally.unsupported + tally.known
            )
        };
        writeln!(f, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
        let all = Tally::of(self.0.iter().flat_map(|report| &report.records));
        writeln!(
            f,
            r#"<testsuites name="tensorjack conformance" {}>"#,
            counts(all)
        )?;
        for report in self.0 {
            let (device, counts) = (Escaped(&report.device), counts(Tally::of(&report.records)));
            writeln!(
                f,
                r#"<testsuite name="{device}" {counts} time="{:.3}">"#,
                report.seconds()
            )?;
            for record in &report.records {
                let (op, name, seconds) =
                    (record.op, Escaped(&record.name), record.time.as_secs_f64());
                write!(
                    f,
                    r#"<testcase classname="{device}.{op}" name="{name}" time="{seconds:.4}">"#
                )?;
                match &record.verdict {
                    Verdict::Passed { .. } => {}
                    Verdict::Unsupported(lack) => {
                        write!(f, r#"<skipped message="{}"/>"#, Escaped(&lack.message))?
                    }
                    Verdict::Known { reason, .. } => write!(
                        f,
                        r#"<skipped message="known to fail: {}"/>"#,
                        Escaped(reason)
                    )?,
                    Verdict::Failed(failure) => {
                        write!(
                            f,
                            r#"<failure message="{}">{}</failure>"#,
                            Escaped(failure.message()),
                            Escaped(failure)
                        )?;
                    }
                }
                writeln!(f, "</testcase>")?;
            }
            writeln!(f, "</testsuite>")?;
        }
        writeln!(f, "</testsuites>")
    }
}
