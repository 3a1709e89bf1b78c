//! Draws a report as SVG: latency and bandwidth by size and, after a comparison, their ratios below.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::report::{Report, Row, size_text};

/// Colours that people with any colour vision can tell apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];
const PANEL: (u32, u32) = (440, 290);

/// Which figure of a row a line shows.
type Pick = fn(&Row) -> Option<f64>;

struct Panel {
    title: &'static str,
    solid: Pick,
    /// The other library's figure. A panel without one shows a ratio.
    dashed: Option<Pick>,
}

const PANELS: [Panel; 4] = [
    Panel {
        title: "Latency, µs (lower is better)",
        solid: |row| Some(row.figures.latency_us),
        dashed: Some(|row| Some(row.against.as_ref()?.figures.latency_us)),
    },
    Panel {
        title: "Bandwidth, MB/s (higher is better)",
        solid: |row| Some(row.figures.megabytes_per_second),
        dashed: Some(|row| Some(row.against.as_ref()?.figures.megabytes_per_second)),
    },
    Panel {
        title: "Latency: times as fast as the other library",
        solid: |row| Some(row.against.as_ref()?.latency_ratio),
        dashed: None,
    },
    Panel {
        title: "Bandwidth: times as fast as the other library",
        solid: |row| Some(row.against.as_ref()?.bandwidth_ratio),
        dashed: None,
    },
];

/// A logarithmic axis that runs between whole powers of `base`, and holds all of `values`.
fn axis(base: f64, values: impl Iterator<Item = f64> + Clone) -> LogCoord<f64> {
    let powers = values.map(|value| value.log2() / base.log2());
    let low = powers.clone().reduce(f64::min).unwrap_or(0.0).floor();
    let high = powers.reduce(f64::max).unwrap_or(0.0).ceil().max(low + 1.0);
    (base.powf(low)..base.powf(high)).log_scale().base(base).into()
}

/// The sizes and figures that a logarithmic plot can show, by size.
fn points(rows: &[Row], pick: Pick) -> Vec<(f64, f64)> {
    let shown = rows.iter().filter(|row| row.size > 0);
    let mut points: Vec<_> = shown.filter_map(|row| Some((row.size as f64, pick(row)?))).collect();
    points.sort_by(|a, b| a.0.total_cmp(&b.0));
    points
}

impl Panel {
    fn draw(&self, report: &Report, area: &DrawingArea<SVGBackend, Shift>) -> Result<()> {
        let (is_ratio, dashed) = (self.dashed.is_none(), self.dashed.unwrap_or(|_| None));
        let all = [self.solid, dashed].map(|pick| points(&report.results, pick)).concat();
        let sizes = axis(2.0, all.iter().map(|point| point.0));
        let values = all.iter().map(|point| point.1).chain(is_ratio.then_some(1.0));
        let values = axis(if is_ratio { 2.0 } else { 10.0 }, values);
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, ("sans-serif", 15))
            .margin_right(25)
            .x_label_area_size(35)
            .y_label_area_size(55)
            .build_cartesian_2d(sizes, values)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(8)
            .x_label_formatter(&|size| size_text(size.round() as usize))
            .y_label_formatter(&|value| (*value as f32).to_string())
            .draw()?;
        for (rows, colour) in report.by_provider().zip(COLOURS.iter().cycle()) {
            let stroke = colour.stroke_width(2);
            chart.draw_series(DashedLineSeries::new(points(rows, dashed), 5, 4, stroke))?;
            chart
                .draw_series(LineSeries::new(points(rows, self.solid), stroke).point_size(1))?
                .label(&rows[0].provider)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], stroke));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8));
        Ok(legend.draw()?)
    }
}

pub fn draw(report: &Report) -> Result<String> {
    let (rows, mut svg) = (1 + usize::from(report.against.is_some()), String::new());
    let size = (2 * PANEL.0, rows as u32 * PANEL.1 + 20);
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    let key = if report.against.is_some() { "Dashed lines are the other library's" } else { "" };
    let areas = page.titled(key, ("sans-serif", 13))?.split_evenly((rows, 2));
    PANELS.iter().zip(areas).try_for_each(|(panel, area)| panel.draw(report, &area))?;
    page.present()?;
    drop(page);
    Ok(svg)
}
