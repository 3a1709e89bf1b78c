//! The results of a run, as a table or as JSON.

use std::path::PathBuf;

use console::style;
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    pub latency_us: f64,
    pub messages_per_second: f64,
    pub megabytes_per_second: f64,
}

impl Figures {
    /// From the seconds that a message takes one way, and those between the messages of a stream.
    pub fn new(size: usize, latency: f64, interval: f64) -> Self {
        Self {
            latency_us: latency * 1e6,
            messages_per_second: 1.0 / interval,
            megabytes_per_second: size as f64 / interval / 1e6,
        }
    }
}

/// The other library's figures, and its times divided by ours.
#[derive(Serialize)]
pub struct Comparison {
    #[serde(flatten)]
    pub figures: Figures,
    pub latency_ratio: f64,
    pub bandwidth_ratio: f64,
}

#[derive(Serialize)]
pub struct Row {
    pub provider: String,
    pub size: usize,
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<Comparison>,
}

impl Row {
    pub fn new(provider: String, size: usize, ours: Figures, theirs: Option<Figures>) -> Self {
        let against = theirs.map(|figures| Comparison {
            figures,
            latency_ratio: figures.latency_us / ours.latency_us,
            bandwidth_ratio: ours.messages_per_second / figures.messages_per_second,
        });
        Self { provider, size, figures: ours, against }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub library: PathBuf,
    pub against: Option<PathBuf>,
    /// The other host, if there was one.
    pub host: Option<String>,
    pub results: Vec<Row>,
}

impl Report {
    pub fn by_provider(&self) -> impl Iterator<Item = &[Row]> {
        self.results.chunk_by(|a, b| a.provider == b.provider)
    }

    pub fn table(&self) -> String {
        let mut lines = vec![format!("library  {}", self.library.display())];
        if let Some(other) = &self.against {
            lines.push(format!("other    {}", other.display()));
            lines.push("A ratio above 1 means that the first library is faster.".into());
        }
        let titles: &[&str] = match self.against {
            None => &["latency µs", "messages/s", "MB/s"],
            Some(_) => &["latency µs", "other", "ratio", "messages/s", "MB/s", "other", "ratio"],
        };
        for rows in self.by_provider() {
            let head = line(&rows[0].provider, titles);
            lines.push(format!("\n{}", style(head).bold()));
            lines.extend(rows.iter().map(|row| line(&size_text(row.size), &cells(row))));
        }
        lines.join("\n")
    }
}

fn line(first: &str, cells: &[impl AsRef<str>]) -> String {
    cells.iter().fold(format!("{first:<12}"), |line, cell| format!("{line}{:>12}", cell.as_ref()))
}

fn cells(Row { figures, against, .. }: &Row) -> Vec<String> {
    let latency = |figures: &Figures| format!("{:.2}", figures.latency_us);
    let bandwidth = |figures: &Figures| format!("{:.1}", figures.megabytes_per_second);
    let rate = format!("{:.0}", figures.messages_per_second);
    match against {
        None => vec![latency(figures), rate, bandwidth(figures)],
        Some(other) => vec![
            latency(figures),
            latency(&other.figures),
            format!("{:.2}x", other.latency_ratio),
            rate,
            bandwidth(figures),
            bandwidth(&other.figures),
            format!("{:.2}x", other.bandwidth_ratio),
        ],
    }
}

pub fn size_text(size: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.iter().find(|(shift, _)| size != 0 && size.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", size >> shift),
        None => format!("{size} B"),
    }
}
