//! What the kernel says of processes and sockets. Anyone can put any bytes in a name there, so text is
//! read lossily and a line that makes no sense is passed over.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::net::{IpAddr, SocketAddr};

fn read(path: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into())
}

pub struct Status {
    pub command: String,
    /// The letter that `ps` shows.
    pub state: char,
    pub user: u32,
    parent: u32,
    /// What it takes its own pid to be.
    inner_pid: u32,
}

pub fn status(pid: u32) -> Option<Status> {
    let text = read(&format!("/proc/{pid}/status")).ok()?;
    let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let numbers = |name| field(name).unwrap_or_default().split('\t').filter_map(|n| n.parse().ok());
    Some(Status {
        command: field("Name:")?.into(),
        state: field("State:")?.chars().next()?,
        user: numbers("Uid:").nth(1)?,
        parent: numbers("PPid:").next()?,
        inner_pid: numbers("NSpid:").next_back().unwrap_or(pid),
    })
}

/// Processes, each with what it takes its own pid to be.
pub type Family = HashMap<u32, u32>;

/// `roots` and their descendants.
pub fn family(roots: &[u32]) -> Family {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let all: HashMap<u32, Status> = pids.filter_map(|pid| Some((pid, status(pid)?))).collect();
    let is_kin = |pid: u32| {
        let line = std::iter::successors(Some(pid), |pid| Some(all.get(pid)?.parent));
        line.take(all.len()).any(|pid| roots.contains(&pid))
    };
    all.iter().filter(|(pid, _)| is_kin(**pid)).map(|(&pid, it)| (pid, it.inner_pid)).collect()
}

/// The environment that a process started with.
pub fn environment(pid: u32) -> HashMap<String, String> {
    let text = read(&format!("/proc/{pid}/environ")).unwrap_or_default();
    let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

/// The inodes of a process's sockets.
pub fn sockets_of(pid: u32) -> HashSet<u64> {
    let inode = |entry: fs::DirEntry| {
        let target = fs::read_link(entry.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    entries.filter_map(inode).collect()
}

/// The abstract Unix sockets that listen in this network namespace, with their inodes.
pub fn abstract_listeners() -> io::Result<Vec<(String, u64)>> {
    const LISTENING: &str = " 00010000 ";
    let parse = |line: &str| {
        let mut fields = line.split_whitespace().skip(6);
        let inode = fields.next()?.parse().ok()?;
        Some((fields.next()?.strip_prefix('@')?.into(), inode))
    };
    Ok(read("/proc/net/unix")?
        .lines()
        .filter(|it| it.contains(LISTENING))
        .filter_map(parse)
        .collect())
}

pub struct TcpSocket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub listens: bool,
    /// Its call has had no answer yet, or what it sent has gone unacknowledged twice over.
    pub is_unanswered: bool,
    pub inode: u64,
}

/// The kernel prints each word of an address as the number that it is in memory.
fn socket_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?).into())
}

fn tcp_socket(line: &str) -> Option<TcpSocket> {
    const SYN_SENT: &str = "02";
    const LISTEN: &str = "0A";
    let fields: Vec<_> = line.split_whitespace().take(10).collect();
    let [_, local, remote, state, _, _, retransmissions, _, _, inode] = fields[..] else {
        return None;
    };
    Some(TcpSocket {
        local: socket_address(local)?,
        remote: socket_address(remote)?,
        listens: state == LISTEN,
        is_unanswered: state == SYN_SENT || u32::from_str_radix(retransmissions, 16).ok()? >= 2,
        inode: inode.parse().ok()?,
    })
}

/// `None` if they cannot be listed.
pub fn tcp_sockets() -> Option<Vec<TcpSocket>> {
    let tables = read("/proc/net/tcp").ok()? + &read("/proc/net/tcp6").unwrap_or_default();
    Some(tables.lines().filter_map(tcp_socket).collect())
}
