//! Starts workers and drives two of them in step.

use std::fs::File;
use std::io::BufReader;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::{Reply, Request, Setup, Work, read_line, write_line};

/// Starts a worker on `library` that listens to `channel`.
pub fn start_on(channel: OwnedFd, library: &Path) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("worker").arg("--library").arg(library);
    // Under `selvedge run`, a preloaded copy would capture another library's calls to itself.
    command.env_remove("LD_PRELOAD").stdin(channel.try_clone()?).stdout(channel);
    command.spawn().context("cannot start a worker")
}

pub struct Worker {
    channel: BufReader<File>,
    /// `None` on another host.
    process: Option<Child>,
    node: Option<String>,
    /// See [`Setup::any_rail`].
    pub any_rail: bool,
}

impl Worker {
    /// `node` is the address for its endpoints.
    pub fn local(library: &Path, node: Option<String>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let process = Some(start_on(theirs.into(), library)?);
        Ok(Self {
            channel: BufReader::new(OwnedFd::from(ours).into()),
            process,
            node,
            any_rail: false,
        })
    }

    pub fn remote(stream: TcpStream) -> Result<Self> {
        let node = Some(stream.peer_addr()?.ip().to_canonical().to_string());
        Ok(Self {
            channel: BufReader::new(OwnedFd::from(stream).into()),
            process: None,
            node,
            any_rail: true,
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Some(process) = &mut self.process else { return };
        // At the end of its input a worker closes its endpoint, unless it is stuck in a transfer.
        let _ = rustix::net::shutdown(self.channel.get_ref(), rustix::net::Shutdown::Both);
        let start = Instant::now();
        while matches!(process.try_wait(), Ok(None)) && start.elapsed() < Duration::from_secs(3) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = process.kill();
        let _ = process.wait();
    }
}

/// A leader and a follower.
pub struct Pair(pub [Worker; 2]);

impl Pair {
    /// Two workers on this host.
    pub fn local(library: &Path, node: Option<String>) -> Result<Self> {
        Ok(Self([Worker::local(library, node.clone())?, Worker::local(library, node)?]))
    }

    fn ask(&mut self, requests: [Request; 2]) -> Result<[Reply; 2]> {
        const GONE: &str = "a worker process has gone";
        for (worker, request) in self.0.iter_mut().zip(requests) {
            write_line(worker.channel.get_mut(), &request).context(GONE)?;
        }
        let mut hear =
            |side: usize| match read_line(&mut self.0[side].channel, super::LONGEST_LINE)?
                .context(GONE)?
            {
                Reply::Failed(reason) if self.0[side].process.is_none() => {
                    bail!("on the other host: {reason}")
                }
                Reply::Failed(reason) => bail!(reason),
                reply => Ok(reply),
            };
        Ok([hear(0)?, hear(1)?])
    }

    /// Gives each worker a CPU of its own.
    pub fn pin(&mut self, cpus: [usize; 2]) -> Result<()> {
        self.ask(cpus.map(Request::Pin)).map(drop)
    }

    /// Opens an endpoint on each side, and introduces them.
    pub fn open(&mut self, provider: &str, datagrams: bool, largest_message: usize) -> Result<()> {
        let open = |worker: &Worker| {
            let (provider, node) = (provider.into(), worker.node.clone());
            Request::Open(Setup {
                provider,
                datagrams,
                node,
                any_rail: worker.any_rail,
                largest_message,
            })
        };
        let [Reply::Name(leader), Reply::Name(follower)] = self.ask(self.0.each_ref().map(open))?
        else {
            bail!("a worker gave no address");
        };
        self.ask([Request::Connect(follower), Request::Connect(leader)]).map(drop)
    }

    /// How many seconds `rounds` rounds took.
    pub fn time(&mut self, work: Work, rounds: u64) -> Result<f64> {
        let requests = [true, false].map(|leads| Request::Perform { work, rounds, leads });
        let [Reply::Seconds(leader), Reply::Seconds(follower)] = self.ask(requests)? else {
            bail!("a worker gave no time");
        };
        self.ask([Request::Rest, Request::Rest])?;
        // A sender can finish while its last window is still on the way.
        Ok(leader.max(follower))
    }
}
