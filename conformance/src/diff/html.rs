//! A diff as one page: a plot of error by layer, and a row for each path.

use std::fmt;

use super::{Comparison, DiffReport};
use crate::markup::Escaped;

// The plot's frame, in the units of its view box.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 980.0;
const TOP: f64 = 30.0;
const BOTTOM: f64 = 310.0;

/// The powers of ten at the ends of the axis. Errors beyond them are drawn on them.
const LOWEST: i32 = -9;
const HIGHEST: i32 = 1;

pub(super) struct Page<'a>(pub &'a DiffReport);

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let [expected, actual] = report.names.each_ref().map(Escaped);
        let style = concat!(include_str!("../report/page.css"), include_str!("page.css"));
        writeln!(
            f,
            r#"<!doctype html><html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width"><title>tensorjack diff</title>
<style>{style}</style></head><body><h1>tensorjack diff</h1>
<p>Expected: <b>{expected}</b><br>Actual: <b>{actual}</b></p><pre>{}</pre>"#,
            Escaped(report.verdict())
        )?;
        if !report.comparisons.is_empty() {
            self.plot(f)?;
            self.table(f)?;
        }
        for (name, paths) in report.unshared() {
            let paths = Escaped(paths.join("\n"));
            writeln!(f, "<h2>Only in {}</h2><pre>{paths}</pre>", Escaped(name))?;
        }
        writeln!(f, "</body></html>")
    }
}

impl Page<'_> {
    fn plot(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let points = &self.0.comparisons;
        let x = |place: usize| LEFT + (RIGHT - LEFT) * (place as f64 + 0.5) / points.len() as f64;
        writeln!(
            f,
            r#"<h2>Relative error by layer</h2><p>Blue dots are within tolerance, and red squares diverge. Hover for a path, or click for its row.</p>
<svg viewBox="0 0 1000 355" role="img" aria-label="Relative error at each path">"#
        )?;
        self.axes(f, x)?;
        write!(f, r#"<polyline class="trace" points=""#)?;
        for (place, point) in points.iter().enumerate() {
            write!(f, "{:.1},{:.1} ", x(place), height_of(point))?;
        }
        writeln!(f, r#""/>"#)?;
        if let Some(place) = points.iter().position(Comparison::diverges) {
            let (x, path) = (x(place), Escaped(points[place].path()));
            let anchor = if x < 500.0 { "start" } else { "end" };
            writeln!(
                f,
                r#"<path class="marker" d="M{x:.1} 20V{BOTTOM}"/><text class="diverges" x="{x:.1}" y="14" text-anchor="{anchor}">first divergence: {path}</text>"#
            )?;
        }
        for (place, point) in points.iter().enumerate() {
            let (x, y) = (x(place) - 2.5, height_of(point) - 2.5);
            let rounding = if point.diverges() { 0 } else { 3 };
            writeln!(
                f,
                r##"<a href="#{place}"><rect class="{}" x="{x:.1}" y="{y:.1}" width="5" height="5" rx="{rounding}"><title>{}</title></rect></a>"##,
                class_of(point),
                Escaped(point)
            )?;
        }
        writeln!(f, "</svg>")
    }

    fn axes(&self, f: &mut fmt::Formatter<'_>, x: impl Fn(usize) -> f64) -> fmt::Result {
        for power in LOWEST..=HIGHEST {
            let y = height(power.into());
            let bound = match power {
                LOWEST => "≤ ",
                HIGHEST => "≥ ",
                _ => "",
            };
            writeln!(
                f,
                r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/><text x="{}" y="{y:.1}" dy="4" text-anchor="end">{bound}1e{power}</text>"#,
                LEFT - 8.0
            )?;
        }
        let count = self.0.comparisons.len();
        let power = 10_usize.pow((count / 2).max(1).ilog10());
        let step = if count / power > 10 { 2 * power } else { power };
        for place in (0..count).step_by(step) {
            let (x, y) = (x(place), BOTTOM + 20.0);
            writeln!(
                f,
                r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{place}</text>"#
            )?;
        }
        let order = if self.0.in_execution_order {
            "execution order"
        } else {
            "order of name"
        };
        writeln!(
            f,
            r#"<text x="525" y="350" text-anchor="middle">paths, in {order}</text>"#
        )
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "<h2>Paths</h2><table><thead><tr><th>#</th><th>Path</th><th>Relative error</th>\
             <th>Cosine</th><th>Wrong</th><th>Worst element</th></tr></thead><tbody>"
        )?;
        for (place, row) in self.0.comparisons.iter().enumerate() {
            let (class, path) = (class_of(row), Escaped(row.path()));
            write!(
                f,
                r#"<tr id="{place}" class="{class}"><td>{place}</td><th>{path}</th>"#
            )?;
            let remark = match &row.measures {
                Some(found) => {
                    let (error, cosine) = (found.relative_error.float(), found.cosine);
                    write!(f, "<td>{error:.2e}</td><td>{cosine:.7}</td>")?;
                    write!(f, "<td>{} of {}</td>", found.wrong, found.elements)?;
                    found.worst.as_ref().map(ToString::to_string)
                }
                None => {
                    write!(f, r#"<td colspan="3"></td>"#)?;
                    row.mismatch.clone()
                }
            };
            let remark = Escaped(remark.as_deref().unwrap_or("equal"));
            writeln!(f, "<td>{remark}</td></tr>")?;
        }
        writeln!(f, "</tbody></table>")
    }
}

fn class_of(point: &Comparison) -> &'static str {
    if point.diverges() {
        "diverges"
    } else {
        "within"
    }
}

/// A divergence that has no size, such as a wrong shape or a NaN, goes at the top.
fn height_of(point: &Comparison) -> f64 {
    match point.relative_error() {
        Some(error) if error > 0.0 => height(error.log10()),
        _ if point.diverges() => TOP,
        _ => BOTTOM,
    }
}

fn height(power: f64) -> f64 {
    let (lowest, highest) = (f64::from(LOWEST), f64::from(HIGHEST));
    BOTTOM - (BOTTOM - TOP) * (power.clamp(lowest, highest) - lowest) / (highest - lowest)
}
