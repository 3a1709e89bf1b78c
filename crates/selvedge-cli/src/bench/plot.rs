//! Draws a report as SVG: latency and bandwidth by size and, after a comparison, their ratios below.

use super::report::{Report, Row, size_text};

const COLOURS: [&str; 5] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"];
const PANEL: (f64, f64) = (440.0, 270.0);
/// The left, top, right and bottom of a panel's axes.
const AXES: [f64; 4] = [58.0, 32.0, 415.0, 235.0];
const LEGEND_HEIGHT: f64 = 30.0;

/// Which figure of a row a line shows.
type Pick = fn(&Row) -> Option<f64>;

struct Panel {
    title: &'static str,
    solid: Pick,
    dashed: Pick,
    is_ratio: bool,
}

const PANELS: [Panel; 4] = [
    Panel {
        title: "Latency, µs (lower is better)",
        solid: |row| Some(row.figures.latency_us),
        dashed: |row| Some(row.against.as_ref()?.figures.latency_us),
        is_ratio: false,
    },
    Panel {
        title: "Bandwidth, MB/s (higher is better)",
        solid: |row| Some(row.figures.megabytes_per_second),
        dashed: |row| Some(row.against.as_ref()?.figures.megabytes_per_second),
        is_ratio: false,
    },
    Panel {
        title: "Latency: times as fast as the other library",
        solid: |row| Some(row.against.as_ref()?.latency_ratio),
        dashed: |_| None,
        is_ratio: true,
    },
    Panel {
        title: "Bandwidth: times as fast as the other library",
        solid: |row| Some(row.against.as_ref()?.bandwidth_ratio),
        dashed: |_| None,
        is_ratio: true,
    },
];

/// A logarithmic axis that runs between whole powers of its base.
struct Axis {
    base: f64,
    powers: (i32, i32),
    ends: (f64, f64),
}

impl Axis {
    fn new(base: f64, values: impl Iterator<Item = f64> + Clone, ends: (f64, f64)) -> Self {
        let powers = values.map(|value| value.log2() / base.log2());
        let low = powers.clone().reduce(f64::min).unwrap_or(0.0).floor() as i32;
        let high = powers.reduce(f64::max).unwrap_or(0.0).ceil() as i32;
        Self { base, powers: (low, high.max(low + 1)), ends }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value.log(self.base) - f64::from(self.powers.0))
            / f64::from(self.powers.1 - self.powers.0);
        self.ends.0 + share * (self.ends.1 - self.ends.0)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let step = (self.powers.1 - self.powers.0) as usize / 8 + 1;
        (self.powers.0..=self.powers.1).step_by(step).map(|power| self.base.powi(power))
    }
}

/// The sizes and figures that a logarithmic plot can show, by size.
fn points(rows: &[Row], pick: Pick) -> Vec<(f64, f64)> {
    let shown = rows.iter().filter(|row| row.size > 0);
    let mut points: Vec<_> = shown.filter_map(|row| Some((row.size as f64, pick(row)?))).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    points
}

fn stroke(provider: usize, dashed: bool) -> String {
    let dashes = if dashed { "5 4" } else { "none" };
    let colour = COLOURS[provider % COLOURS.len()];
    format!(r#"fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}""#)
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
}

impl Panel {
    fn draw(&self, report: &Report, svg: &mut Vec<String>) {
        let [left, top, right, bottom] = AXES;
        let all =
            [points(&report.results, self.solid), points(&report.results, self.dashed)].concat();
        let x = Axis::new(2.0, all.iter().map(|point| point.0), (left, right));
        let values = all.iter().map(|point| point.1).chain(self.is_ratio.then_some(1.0));
        let y = Axis::new(if self.is_ratio { 2.0 } else { 10.0 }, values, (bottom, top));

        svg.push(format!(
            r#"<g font-weight="bold">{}</g>"#,
            label(left, top - 12.0, "start", self.title)
        ));
        for size in x.ticks() {
            let at = x.place(size);
            svg.push(format!(r##"<path d="M{at:.1} {top}V{bottom}" stroke="#eee"/>"##));
            svg.push(label(at, bottom + 16.0, "middle", &size_text(size as usize)));
        }
        for value in y.ticks() {
            let at = y.place(value);
            let colour = if self.is_ratio && value == 1.0 { "#333" } else { "#ddd" };
            svg.push(format!(r#"<path d="M{left} {at:.1}H{right}" stroke="{colour}"/>"#));
            svg.push(label(left - 6.0, at + 4.0, "end", &(value as f32).to_string()));
        }
        for (provider, rows) in report.by_provider().enumerate() {
            for (pick, dashed) in [(self.solid, false), (self.dashed, true)] {
                let places: Vec<_> = points(rows, pick)
                    .iter()
                    .map(|point| (x.place(point.0), y.place(point.1)))
                    .collect();
                let list: Vec<_> = places.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
                svg.push(format!(
                    r#"<polyline points="{}" {}/>"#,
                    list.join(" "),
                    stroke(provider, dashed)
                ));
                let dot = |(x, y): &(f64, f64)| {
                    format!(
                        r#"<circle cx="{x:.1}" cy="{y:.1}" r="1.2" {}/>"#,
                        stroke(provider, false)
                    )
                };
                svg.extend(places.iter().map(dot));
            }
        }
    }
}

pub fn draw(report: &Report) -> String {
    let compared = report.against.is_some();
    let panels = if compared { &PANELS[..] } else { &PANELS[..2] };
    let (width, height) = (2.0 * PANEL.0, (panels.len() / 2) as f64 * PANEL.1 + LEGEND_HEIGHT);
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11">"#
        ),
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
    ];
    let mut at = AXES[0];
    for (provider, rows) in report.by_provider().enumerate() {
        for (dashed, whose) in
            [(false, ""), (true, ", other library")].into_iter().take(1 + usize::from(compared))
        {
            let text = format!("{}{whose}", rows[0].provider);
            svg.push(format!(r#"<path d="M{at} 16h24" {}/>"#, stroke(provider, dashed)));
            svg.push(label(at + 30.0, 20.0, "start", &text));
            at += 50.0 + 6.0 * text.len() as f64;
        }
    }
    for (index, panel) in panels.iter().enumerate() {
        let (x, y) = ((index % 2) as f64 * PANEL.0, (index / 2) as f64 * PANEL.1 + LEGEND_HEIGHT);
        svg.push(format!(r#"<g transform="translate({x} {y})">"#));
        panel.draw(report, &mut svg);
        svg.push("</g>".into());
    }
    svg.push("</svg>\n".into());
    svg.join("\n")
}
