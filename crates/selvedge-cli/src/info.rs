//! `selvedge info`.

use std::path::Path;

use anyhow::Result;
use console::style;
use selvedge_ffi::names::{CAPABILITIES, value_of};
use selvedge_ffi::{ENDPOINT_TYPES, Names};

use crate::doctor::nearest;
use crate::fabric::{Library, Offer, Query};
use crate::say;

/// List the providers and what they can do
///
/// Entries come best first, as programs see them. When nothing matches, the status is 1 and each
/// provider says why it declined.
#[derive(clap::Args)]
pub struct Arguments {
    /// Only this provider, such as selvedge, shm or tcp
    #[arg(short, long, value_name = "NAME")]
    provider: Option<String>,
    /// Only entries with all of these capabilities, such as FI_TAGGED,FI_RMA
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', value_parser = capabilities)]
    caps: Vec<u64>,
    /// Only this type of endpoint: rdm, msg or dgram
    #[arg(short = 't', long, value_name = "TYPE", value_parser = endpoint_type)]
    endpoint: Option<u32>,
    /// Only this domain, which is usually an interface's name
    #[arg(short, long, value_name = "NAME")]
    domain: Option<String>,
    /// Only entries on this local address
    #[arg(short, long, value_name = "ADDRESS")]
    node: Option<String>,
    /// Print every entry as JSON
    #[arg(long)]
    json: bool,
}

/// Reads a constant's name in either case, with or without its prefix.
fn constant<T: Copy>(table: Names<T>, prefix: &str, word: &str) -> Result<T, String> {
    let word = word.trim().to_uppercase();
    let name = if word.starts_with(prefix) { word } else { format!("{prefix}{word}") };
    value_of(table, &name).ok_or_else(|| {
        let known: Vec<_> = table.iter().map(|(name, _)| *name).collect();
        match nearest(&name, known.iter().copied()) {
            Some(near) => format!("did you mean {near}?"),
            None => format!("expected one of {}", known.join(", ")),
        }
    })
}

/// `fi_info` joins capabilities with `|`.
fn capabilities(words: &str) -> Result<u64, String> {
    words.split('|').try_fold(0, |all, word| Ok(all | constant(CAPABILITIES, "FI_", word)?))
}

fn endpoint_type(word: &str) -> Result<u32, String> {
    constant(ENDPOINT_TYPES, "FI_EP_", word)
}

pub fn run(arguments: Arguments, library: &Path) -> Result<()> {
    let Arguments { provider, caps, endpoint, domain, node, json } = arguments;
    let capabilities = caps.iter().fold(0, |all, one| all | one);
    let endpoint = endpoint.unwrap_or(0);
    let query = Query { provider, domain, node, capabilities, endpoint, as_mpi: false };
    let offers = Library::load(library)?.offers(&query);
    if json {
        // A script gets a list even when it is empty; the reasons go to standard error.
        say!("{}", serde_json::to_string_pretty(offers.as_deref().unwrap_or_default())?);
        return offers.map(drop);
    }

    let mut groups: Vec<Vec<Offer>> = Vec::new();
    for offer in offers? {
        let alike = |other: &Offer| {
            (&other.provider, other.endpoint, &other.caps)
                == (&offer.provider, offer.endpoint, &offer.caps)
        };
        match groups.iter_mut().find(|group| alike(&group[0])) {
            Some(group) => group.push(offer),
            None => groups.push(vec![offer]),
        }
    }
    for (index, group) in groups.iter().enumerate() {
        let first = &group[0];
        let gap = if index == 0 { "" } else { "\n" };
        say!("{gap}{}  {}", style(&first.provider).bold(), first.endpoint);
        say!("  {:9}{}", "from", first.library);
        let domains = group.iter().map(|offer| match &offer.address {
            Some(address) => format!("{} ({address})", offer.domain),
            None => offer.domain.clone(),
        });
        field("domains", &Vec::from_iter(domains), ",")?;
        if !first.rails.is_empty() {
            field("rails", &first.rails, ",")?;
        }
        field("caps", &first.caps, "")?;
        let Offer { inject_size: inject, iov_limit, cq_data_size: data, .. } = first;
        say!("  {:9}inject {inject} B, {iov_limit} iovecs, {data} B of CQ data", "limits");
    }
    Ok(())
}

/// Prints a title and a list, wrapped.
fn field(mut title: &str, items: &[impl AsRef<str>], separator: &str) -> Result<()> {
    let (mut line, count) = (String::new(), items.len());
    for (index, item) in items.iter().map(AsRef::as_ref).enumerate() {
        if !line.is_empty() && line.len() + item.len() > 86 {
            say!("  {:9}{}", std::mem::take(&mut title), std::mem::take(&mut line).trim_end());
        }
        line += &format!("{item}{} ", if index + 1 < count { separator } else { "" });
    }
    say!("  {title:9}{}", line.trim_end());
    Ok(())
}
