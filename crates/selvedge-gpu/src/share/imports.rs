//! The peer's memory that we have keys to. It is kept open, because opening takes far longer than a copy.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::wire::{Message, Wire, kind};
use crate::device::{Block, Key, Site};
use crate::release::Deferred;
use crate::runtime::{REFUSAL_LASTS, Runtime};

/// Tells the peer, when it is dropped, that we have closed its export.
struct Receipt(Arc<Wire>, u64);

impl Drop for Receipt {
    fn drop(&mut self) {
        self.0.send(Message::new(kind::CLOSED, self.1));
    }
}

/// The receipt is dropped second.
struct Open {
    block: Box<dyn Block>,
    _receipt: Arc<Receipt>,
}

/// Keeps an import open at one site. Each copy in flight has one.
#[derive(Clone)]
pub struct Opened(Arc<Deferred<Open>>);

struct Import {
    len: usize,
    key: Option<Key>,
    /// It serves for further sites. Otherwise a file is closed once it has been used.
    keeps_key: bool,
    is_on_host: bool,
    opened: Vec<(Site, Opened)>,
    refused: Option<Instant>,
    receipt: Arc<Receipt>,
}

/// A stretch of the peer's memory, at our address for it.
pub struct Reach {
    pub address: usize,
    pub len: usize,
    pub opened: Option<Opened>,
    pub is_on_host: bool,
}

/// By their first address in the peer.
#[derive(Default)]
pub struct Imports(BTreeMap<usize, Import>);

impl Imports {
    /// Keys beyond this many are given back at once.
    const MOST: usize = 1 << 16;
    /// A program may have thousands of mappings, and each of their keys is an open file.
    const MOST_KEPT: usize = 16;

    pub fn add(&mut self, wire: &Arc<Wire>, message: &Message, key: Option<Key>) {
        let receipt = Arc::new(Receipt(wire.clone(), message.number));
        if key.is_some() && self.0.len() < Self::MOST {
            let import = Import {
                len: message.len,
                keeps_key: matches!(key, Some(Key::Handle(_))) || self.0.len() < Self::MOST_KEPT,
                is_on_host: matches!(key, Some(Key::Pages(_))),
                key,
                opened: Vec::new(),
                refused: None,
                receipt,
            };
            self.0.insert(message.address, import);
        }
    }

    pub fn remove(&mut self, address: usize) {
        self.0.remove(&address);
    }

    /// The import that holds the peer's `address`, and the offset there.
    fn find(&mut self, address: usize) -> Option<(&mut Import, usize)> {
        let (start, import) = self.0.range_mut(..=address).next_back()?;
        Some((import, address - start)).filter(|(import, offset)| *offset < import.len)
    }

    /// `None` if there is no key to `address`, and otherwise whether it is open at `site`.
    pub fn is_open(&mut self, site: Site, address: usize) -> Option<bool> {
        Some(self.find(address)?.0.opened.iter().any(|(at, _)| *at == site))
    }

    /// From the peer's `address` to the end of its import, which is opened if need be.
    pub fn reach(&mut self, runtime: &Runtime, site: Site, address: usize) -> io::Result<Reach> {
        let (import, offset) =
            self.find(address).ok_or_else(|| io::Error::other("it gave no key"))?;
        let result = import.open(runtime, site).and_then(|opened| {
            let range = opened.0.block.range();
            let len = range.len().min(import.len).checked_sub(offset).filter(|&len| len > 0);
            let len = len.ok_or(io::ErrorKind::InvalidData)?;
            let is_on_host = import.is_on_host;
            Ok(Reach { address: range.start + offset, len, opened: Some(opened), is_on_host })
        });
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::OutOfMemory) {
            // The idle ones make way for the next attempt, but for those whose closing would drain the GPU.
            self.0.retain(|_, import| {
                let drains = matches!(import.key, Some(Key::Handle(_)));
                import.opened.iter().any(|(_, opened)| drains || Arc::strong_count(&opened.0) > 1)
            });
        }
        result
    }
}

impl Import {
    fn open(&mut self, runtime: &Runtime, site: Site) -> io::Result<Opened> {
        self.opened.retain(|(at, opened)| *at != site || opened.0.block.is_alive());
        if let Some((_, opened)) = self.opened.iter().find(|(at, _)| *at == site) {
            return Ok(opened.clone());
        }
        let may_try = self.refused.is_none_or(|at| at.elapsed() > REFUSAL_LASTS);
        let key = self.key.as_ref().filter(|_| may_try);
        let key = key.ok_or_else(|| io::Error::other("it cannot be opened here"))?;
        let block = runtime.device.import(site, key, self.len);
        let block = block.inspect_err(|_| self.refused = Some(Instant::now()))?;
        self.key.take_if(|_| !self.keeps_key);
        let opened =
            Opened(Arc::new(Deferred::new(Open { block, _receipt: self.receipt.clone() })));
        self.opened.push((site, opened.clone()));
        Ok(opened)
    }
}
