//! The report as one page: a matrix of op, dtype and device.

use std::collections::BTreeSet;
use std::fmt;

use tensorjack::DType;

use super::suspects::suspects;
use super::{Record, Report, Tally, Verdict};
use crate::markup::Escaped;

const KEY: &str = r#"<p>Each number is the worst error as a share of its bound: 0 is correctly rounded, and over 1 fails.
Hover over a cell for its counts. A blank cell has no cases: the op does not take that dtype, or a filter left it out.</p>
<p><span class="key native">native</span> <span class="key decomposed">decomposed</span>
<span class="key mixed">some of each</span> <span class="key passed">no kernel needed</span>
<span class="key unsupported">n/a: unsupported</span>
<span class="key failed">failed</span></p>"#;

pub(super) struct Page<'a>(pub &'a [Report]);

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            r#"<!doctype html><html lang="en"><head><meta charset="utf-8">"#
        )?;
        writeln!(
            f,
            r#"<meta name="viewport" content="width=device-width"><title>tensorjack conformance</title>"#
        )?;
        writeln!(
            f,
            "<style>{}</style></head><body><h1>tensorjack conformance</h1><ul>",
            include_str!("page.css")
        )?;
        for report in self.0 {
            let (device, description) = (
                Escaped(&report.device),
                Escaped(report.device.description()),
            );
            writeln!(
                f,
                "<li><b>{device}</b> {description}: {}</li>",
                Tally::of(&report.records)
            )?;
        }
        writeln!(f, "</ul>{KEY}")?;
        self.matrix(f)?;
        for (device, report) in self
            .0
            .iter()
            .enumerate()
            .filter(|(_, report)| report.failures().next().is_some())
        {
            writeln!(f, "<h2>Failures on {}</h2>", Escaped(&report.device))?;
            for suspect in suspects(&report.records) {
                writeln!(f, "<p>Suspect {}</p>", Escaped(suspect))?;
            }
            for failure in report.failures() {
                writeln!(
                    f,
                    r#"<pre id="{device}/{}">{}</pre>"#,
                    Escaped(failure.name()),
                    Escaped(failure)
                )?;
            }
        }
        for report in self.0 {
            for (failure, reason) in report.known_failures() {
                let (device, reason) = (Escaped(&report.device), Escaped(reason));
                writeln!(
                    f,
                    "<pre>Known on {device}: {reason}\n{}</pre>",
                    Escaped(failure)
                )?;
            }
        }
        writeln!(f, "</body></html>")
    }
}

impl Page<'_> {
    fn matrix(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = DType::ALL.len();
        write!(f, r#"<table><thead><tr><th rowspan="2"></th>"#)?;
        for report in self.0 {
            write!(
                f,
                r#"<th colspan="{columns}">{}</th>"#,
                Escaped(&report.device)
            )?;
        }
        let dtypes: String = DType::ALL
            .iter()
            .map(|dtype| format!("<th>{dtype}</th>"))
            .collect();
        writeln!(
            f,
            "</tr><tr>{}</tr></thead><tbody>",
            dtypes.repeat(self.0.len())
        )?;
        // Runs that stopped early, or had different filters, do not have the same ops.
        let mut seen = BTreeSet::new();
        let by_op: Vec<_> = self.0.iter().map(Report::ops).collect();
        let ops = by_op.iter().flatten();
        let firsts = ops.map(|records| records[0]);
        let mut family = "";
        for first in firsts.filter(|first| seen.insert(first.op)) {
            if first.family() != family {
                family = first.family();
                writeln!(f, r#"<tr><th class="family">{family}</th></tr>"#)?;
            }
            write!(f, "<tr><th>{}</th>", first.op)?;
            for (device, ops) in by_op.iter().enumerate() {
                let records = ops.iter().find(|records| records[0].op == first.op);
                let records = records.map_or(&[][..], Vec::as_slice);
                match first.dtype {
                    Some(_) => DType::ALL
                        .iter()
                        .try_for_each(|&dtype| cell(f, device, records, Some(dtype)))?,
                    None => cell(f, device, records, None)?,
                }
            }
            writeln!(f, "</tr>")?;
        }
        writeln!(f, "</tbody></table>")
    }
}

/// With no dtype, the cell is a contract's, and spans the device's columns.
fn cell(
    f: &mut fmt::Formatter<'_>,
    device: usize,
    records: &[&Record],
    dtype: Option<DType>,
) -> fmt::Result {
    let tally = Tally::of_dtype(records, dtype);
    let failed = records
        .iter()
        .find(|record| record.dtype == dtype && matches!(record.verdict, Verdict::Failed(_)));
    let (class, text) = match failed {
        Some(record) => (
            "failed",
            format!(
                r##"<a href="#{device}/{}">&#10007; {}</a>"##,
                Escaped(&record.name),
                tally.failed
            ),
        ),
        None if tally.total() == 0 => ("", String::new()),
        None if tally.known > 0 => ("failed", format!("known {}", tally.known)),
        None if tally.passed == 0 => ("unsupported", "n/a".into()),
        None if dtype.is_none() => ("passed", "kept".into()),
        None if tally.worst_share == 0.0 => (tally.route().unwrap_or("passed"), "0".into()),
        None => (
            tally.route().unwrap_or("passed"),
            format!("{:.2}", tally.worst_share),
        ),
    };
    let first = if dtype.is_none_or(|dtype| dtype == DType::ALL[0]) {
        " first"
    } else {
        ""
    };
    let span = if dtype.is_none() { DType::ALL.len() } else { 1 };
    write!(
        f,
        r#"<td class="{class}{first}" colspan="{span}" title="{tally}">{text}</td>"#
    )
}
