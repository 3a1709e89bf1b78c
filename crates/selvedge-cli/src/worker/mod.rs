//! Transfers between two processes, for `bench` and `doctor`.
//!
//! Each side is a worker: this command started again, with one library loaded, which takes a request and
//! gives a reply as lines of JSON. A [`Pair`] drives two of them, through a socket to each.

mod pair;
mod work;

use std::io::{stdin, stdout};
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use pair::{Pair, Worker, start_on};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use selvedge_ffi::{FI_EP_DGRAM, FI_EP_RDM, FI_MSG, FI_TAGGED};
use serde::{Deserialize, Serialize};
pub use work::{MAX_SIZE, Pattern, Work};

use crate::control::{read_line, write_line};
use crate::fabric::{Endpoint, Library, Query};

const LONGEST_LINE: u64 = 1 << 16;

/// The endpoint that a worker opens.
#[derive(Clone, Serialize, Deserialize)]
struct Setup {
    provider: String,
    datagrams: bool,
    /// The local address; without one the library chooses.
    node: Option<String>,
    /// The user did not choose that address, so a provider that has it among several rails uses them all.
    any_rail: bool,
    largest_message: usize,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Moves to the usable CPU with this index, if there is one.
    Pin(usize),
    /// Replaces the endpoint.
    Open(Setup),
    Connect(Vec<u8>),
    /// After its reply the worker keeps making progress, for the other's sake, until the next request.
    Perform {
        work: Work,
        rounds: u64,
        leads: bool,
    },
    Rest,
}

#[derive(Serialize, Deserialize)]
enum Reply {
    Done,
    Name(Vec<u8>),
    Seconds(f64),
    Failed(String),
}

/// Is a worker until standard input ends.
pub fn serve(library: &Path) -> Result<()> {
    let library = Library::load(library);
    let mut open = None;
    // A broken channel means that whoever drives this worker has gone, which needs no report.
    while let Ok(Some(request)) = read_line(stdin().lock(), LONGEST_LINE) {
        let lingers = matches!(request, Request::Perform { .. });
        let reply = match &library {
            Ok(library) => obey(request, library, &mut open).map_err(|error| format!("{error:#}")),
            Err(error) => Err(format!("{error:#}")),
        };
        if write_line(stdout(), &reply.unwrap_or_else(Reply::Failed)).is_err() {
            break;
        }
        if lingers && let Some((endpoint, _)) = &mut open {
            while !request_waits() && endpoint.progress().is_ok() {
                std::thread::yield_now();
            }
        }
    }
    Ok(())
}

fn obey<'a>(
    request: Request,
    library: &'a Library,
    open: &mut Option<(Endpoint<'a>, usize)>,
) -> Result<Reply> {
    const CLOSED: &str = "no endpoint is open";
    match request {
        Request::Pin(index) => _ = pin(index),
        Request::Open(Setup { provider, datagrams, node, any_rail, largest_message }) => {
            *open = None;
            ensure!(largest_message <= MAX_SIZE, "the messages are too large");
            let (endpoint, capabilities) =
                if datagrams { (FI_EP_DGRAM, FI_MSG) } else { (FI_EP_RDM, FI_TAGGED) };
            let node = node.filter(|_| provider != "shm");
            let provider = Some(provider);
            let query =
                Query { provider, domain: None, node, capabilities, endpoint, as_mpi: true };
            let open_query = Query { node: None, ..query.clone() };
            let has_node = |rail: &String| {
                query.node.as_ref().is_some_and(|it| rail.ends_with(&format!("({it})")))
            };
            let is_rail = any_rail
                && library
                    .offers(&open_query)
                    .is_ok_and(|it| it.iter().take(1).flat_map(|it| &it.rails).any(has_node));
            let query = if is_rail { open_query } else { query };
            let endpoint = Endpoint::open(library, &query, work::arena_size(largest_message))?;
            return Ok(Reply::Name(open.insert((endpoint, largest_message)).0.name()?));
        }
        Request::Connect(name) => open.as_mut().context(CLOSED)?.0.connect(name)?,
        Request::Perform { work, rounds, leads } => {
            let (endpoint, largest_message) = open.as_mut().context(CLOSED)?;
            ensure!(work.size <= *largest_message, "the message is too large");
            return Ok(Reply::Seconds(work.perform(endpoint, rounds, leads)?.as_secs_f64()));
        }
        Request::Rest => {}
    }
    Ok(Reply::Done)
}

fn request_waits() -> bool {
    poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}

fn pin(index: usize) -> Option<()> {
    let (usable, mut only) = (sched_getaffinity(None).ok()?, CpuSet::new());
    only.set((0..CpuSet::MAX_CPU).filter(|&cpu| usable.is_set(cpu)).nth(index)?);
    sched_setaffinity(None, &only).ok()
}
