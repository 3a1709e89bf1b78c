//! `selvedge bench`.

mod hosts;
mod plot;
mod report;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use report::{Figures, Report, Row, size_text};

use crate::worker::{MAX_SIZE, Pair, Pattern, Work};
use crate::{library, say};

/// Measure latency, message rate and bandwidth by message size
///
/// It starts two processes on this host. To measure between hosts, run `selvedge bench --listen` on one
/// and `selvedge bench --connect HOST` on the other. Latency is half a round trip; rate and bandwidth come
/// from a stream of tagged messages. Each figure is a median.
#[derive(clap::Args)]
pub struct Arguments {
    /// Providers to measure [default: shm,tcp; between hosts selvedge, or tcp with --against]
    #[arg(short, long, value_name = "LIST", value_delimiter = ',')]
    provider: Vec<String>,
    /// Message sizes in bytes, with K, M or G for powers of 1024
    #[arg(
        short,
        long,
        value_name = "LIST",
        value_delimiter = ',',
        value_parser = size,
        default_value = "8,64,512,4K,16K,64K,256K,1M,4M"
    )]
    sizes: Vec<usize>,
    /// Time to spend on each figure
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    time: u32,
    /// Do the same work on another libfabric.so.1, in turns, and print the ratios
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Draw the results
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    /// Be the other side for one run from another host, on [ADDRESS:]PORT
    #[arg(long, value_name = "WHERE", num_args = 0..=1, default_missing_value = crate::control::PORT, conflicts_with_all = ["connect", "plot", "json", "node"])]
    listen: Option<String>,
    /// Measure with a listening host
    #[arg(long, value_name = "HOST[:PORT]")]
    connect: Option<String>,
    /// The local address for endpoints [default: 127.0.0.1, or the one that reaches the other host]
    #[arg(long, value_name = "ADDRESS")]
    node: Option<String>,
    /// Where the two processes run, as indexes into the CPUs that they may use
    #[arg(long, value_name = "A,B", default_value = "0,1", value_parser = cpus)]
    cpus: [usize; 2],
}

fn size(text: &str) -> Result<usize, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match text[digits.len()..].to_lowercase().as_str() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let bytes =
        shift.and_then(|shift| digits.trim().parse::<usize>().ok()?.checked_mul(1 << shift));
    let bytes = bytes.filter(|&bytes| bytes <= MAX_SIZE);
    bytes.ok_or("expected a size such as 8, 64K or 1M, up to 1G".into())
}

fn cpus(text: &str) -> Result<[usize; 2], &'static str> {
    let pair = text.split_once(',').and_then(|(a, b)| Some([a.parse().ok()?, b.parse().ok()?]));
    pair.ok_or("expected two numbers, such as 0,1")
}

pub fn run(arguments: Arguments, library: &Path) -> Result<()> {
    let Arguments { sizes, time, against, plot, json, listen, connect, node, cpus, .. } = arguments;
    let against = against.as_deref().map(library::named).transpose()?;
    let libraries: Vec<&Path> = [library].into_iter().chain(against.as_deref()).collect();
    if let Some(place) = listen {
        return hosts::listen(&place, &libraries);
    }
    let mut pairs = match &connect {
        Some(host) => hosts::connect(host, &libraries, node)?,
        None => {
            let node = node.or(Some("127.0.0.1".into()));
            let pairs = libraries.iter().map(|library| Pair::local(library, node.clone()));
            pairs.collect::<Result<_>>()?
        }
    };
    pairs.iter_mut().try_for_each(|pair| pair.pin(cpus))?;
    let providers = match (&connect, &against) {
        _ if !arguments.provider.is_empty() => arguments.provider,
        (None, _) => vec!["shm".into(), "tcp".into()],
        (Some(_), None) => vec!["selvedge".into()],
        (Some(_), Some(_)) => vec!["tcp".into()],
    };

    // The bar draws nothing unless standard error is a terminal.
    let bar = ProgressBar::new((providers.len() * sizes.len()) as u64)
        .with_style(ProgressStyle::with_template("{bar:40} {pos}/{len} {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let mut rows = Vec::new();
    for provider in providers {
        for (pair, library) in pairs.iter_mut().zip(&libraries) {
            pair.open(&provider, false, sizes.iter().copied().max().unwrap_or(0))
                .with_context(|| format!("cannot open {provider} in {}", library.display()))?;
        }
        for &size in &sizes {
            let title = format!("{provider} {}", size_text(size));
            bar.set_message(title.clone());
            let mut measure = |pattern| {
                seconds_per_message(&mut pairs, Work { pattern, size }, f64::from(time) / 1e3)
                    .context(title.clone())
            };
            let (latency, interval) = (measure(Pattern::PingPong)?, measure(Pattern::Stream)?);
            let figures =
                |side: usize| Some(Figures::new(size, *latency.get(side)?, interval[side]));
            rows.extend(figures(0).map(|ours| Row::new(provider.clone(), size, ours, figures(1))));
            bar.inc(1);
        }
    }
    drop(bar);

    let report = Report { library: library.to_owned(), against, host: connect, results: rows };
    say!("{}", if json { serde_json::to_string_pretty(&report)? } else { report.table() });
    if let Some(file) = plot {
        std::fs::write(&file, plot::draw(&report)?)
            .with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

/// The median for each pair. They take turns, so that a change in the machine's load hits all alike.
fn seconds_per_message(pairs: &mut [Pair], work: Work, budget: f64) -> Result<Vec<f64>> {
    const WARM_UPS: usize = 3;
    const SLICES: usize = 7;
    let slice = budget / (WARM_UPS + SLICES) as f64;
    let mut runs = vec![(1, Vec::new()); pairs.len()];
    for turn in 0..WARM_UPS + SLICES {
        for (pair, (rounds, samples)) in pairs.iter_mut().zip(&mut runs) {
            let per_round = pair.time(work, *rounds)? / *rounds as f64;
            *rounds = ((slice / per_round) as u64).clamp(2, *rounds * 100);
            if turn >= WARM_UPS {
                samples.push(per_round / work.messages_in_round() as f64);
            }
        }
    }
    runs.iter_mut().for_each(|(_, samples)| samples.sort_by(f64::total_cmp));
    Ok(runs.iter().map(|(_, samples)| samples[SLICES / 2]).collect())
}
