//! The receive contexts that an endpoint's messages go to.

use std::sync::{Arc, Weak};

use selvedge_process::Guard;
use selvedge_protocol::credit::Pressure;
use selvedge_protocol::frame::Status;
use selvedge_transport::Lanes;

use super::Inbound;
use super::transfer::Destination;
use crate::peer::Peers;
use crate::receive::{Holder, Member, State};
use crate::{
    AddressVector, CONTEXT_SHIFT, CompletionBindings, CompletionQueue, Error, Options, Receiver,
    Result,
};

const MOST: usize = 1 << (64 - CONTEXT_SHIFT);

/// A receive context, as this endpoint sees it.
pub(super) struct Context {
    pub receiver: Arc<Receiver>,
    /// Our key among the receiver's members, and a copy of the entry.
    pub key: u32,
    pub member: Member,
    /// The receiver is ours, and keeps messages until the program adds a real one.
    is_provisional: bool,
}

/// The first context, if a message that it takes has only to be reported to this queue.
pub(super) struct Reader {
    pub receiver: Arc<Receiver>,
    pub queue: Arc<CompletionQueue>,
    pub sources: Option<Arc<AddressVector>>,
}

pub(super) struct Contexts {
    list: Vec<Option<Context>>,
    pub reader: Option<Reader>,
    addresses: Option<Arc<AddressVector>>,
    holder: Weak<dyn Holder>,
    reports_sources: bool,
    pub reports_strangers: bool,
}

impl Contexts {
    pub fn new(holder: Weak<dyn Holder>, options: &Options) -> Self {
        let (reports_sources, reports_strangers) =
            (options.report_sources, options.report_strangers);
        let (list, reader, addresses) = (Vec::new(), None, None);
        Self { list, reader, addresses, holder, reports_sources, reports_strangers }
    }

    #[inline(always)]
    pub fn get(&self, index: u16) -> Option<&Context> {
        self.list.get(usize::from(index))?.as_ref()
    }

    #[inline(always)]
    pub fn bindings(&self, index: u16) -> Option<&CompletionBindings> {
        Some(&self.get(index)?.member.bindings)
    }

    #[inline]
    pub fn queue(&self, index: u16) -> Option<&CompletionQueue> {
        self.bindings(index)?.queue.as_deref()
    }

    /// A context's receiver, locked, and our key there.
    #[inline]
    pub fn lock(&self, index: u16) -> Option<(Guard<'_, State>, u32)> {
        let context = self.get(index)?;
        Some((context.receiver.lock().ok()?, context.key))
    }

    pub fn count_reads(&self) -> bool {
        self.list.iter().flatten().any(|context| context.member.bindings.reads.is_some())
    }

    pub fn count_writes(&self) -> bool {
        self.list.iter().flatten().any(|context| context.member.bindings.writes.is_some())
    }

    /// That of the one which is worst off.
    pub fn pressure(&self) -> Pressure {
        let states = self.list.iter().flatten().filter_map(|it| it.receiver.lock().ok());
        states.fold(Pressure::default(), |pressure, state| pressure.or(state.pressure()))
    }

    /// Has messages kept for a context that is not there yet.
    #[inline]
    pub fn provide(&mut self, index: u16) {
        if self.get(index).is_none() && usize::from(index) < MOST {
            let receiver = Receiver::new(CompletionBindings::default());
            let _ = self.join(index, receiver, CompletionBindings::default(), true);
        }
    }

    fn join(
        &mut self,
        index: u16,
        receiver: Arc<Receiver>,
        bindings: CompletionBindings,
        is_provisional: bool,
    ) -> Result<u32> {
        let sources = self.addresses.clone().filter(|_| self.reports_sources);
        let member = Member { bindings, holder: self.holder.clone(), sources };
        let key = receiver.lock()?.join(member.clone(), self.addresses.as_ref())?;
        self.list.resize_with(self.list.len().max(usize::from(index) + 1), || None);
        self.set(index, Some(Context { receiver, key, member, is_provisional }));
        Ok(key)
    }

    fn set(&mut self, index: u16, context: Option<Context>) {
        self.list[usize::from(index)] = context;
        self.reader = self.get(0).and_then(|Context { receiver, member, .. }| {
            let is_plain = member.bindings.messages.is_none() && !self.reports_strangers;
            let queue = member.bindings.queue.clone().filter(|_| is_plain)?;
            Some(Reader { receiver: receiver.clone(), queue, sources: member.sources.clone() })
        });
    }
}

impl Inbound {
    /// Tells the contexts which address vector their peers are in.
    pub fn enable(&mut self, addresses: &Arc<AddressVector>) -> Result {
        self.memory_reserve.hold();
        let contexts = &mut self.contexts;
        contexts.addresses = Some(addresses.clone());
        for index in 0..contexts.list.len() {
            let Some(mut context) = contexts.list[index].take() else { continue };
            context.member.sources = contexts.reports_sources.then(|| addresses.clone());
            let state = context.receiver.lock();
            let introduced =
                state.map(|mut it| it.introduce(context.key, &context.member, addresses));
            contexts.set(index as u16, Some(context));
            introduced?;
        }
        Ok(())
    }

    /// Whether a thread may block on anything that the contexts report to.
    pub fn is_waitable(&self) -> bool {
        self.contexts.list.iter().flatten().any(|context| context.member.bindings.is_waitable())
    }

    /// Every index that may have a context.
    pub fn context_indexes(&self) -> std::ops::Range<u16> {
        0..self.contexts.list.len() as u16
    }

    /// Makes `receiver` the receive context `index`. It gets the messages that came for it early.
    pub fn add_receiver(
        &mut self,
        peers: &mut Peers<impl Lanes>,
        (index, receiver): (u16, &Arc<Receiver>),
        bindings: CompletionBindings,
    ) -> Result {
        let early = match self.contexts.get(index) {
            None if usize::from(index) < MOST => Vec::new(),
            Some(context) if context.is_provisional => {
                let mut state = context.receiver.lock()?;
                [false, true].into_iter().try_for_each(|tagged| state.file_recent(tagged))?;
                state.extract(|_| true)
            }
            _ => return Err(Error::State),
        };
        let key = self.contexts.join(index, receiver.clone(), bindings, false)?;
        for message in early {
            let adopted = receiver.lock()?.adopt(key, message);
            match adopted {
                Some((token, Ok(matched))) => _ = self.hand_over(peers, token, Some(matched)),
                Some((token, Err(place))) => self.transfers[token as usize].place = place,
                None => {}
            }
        }
        Ok(())
    }

    /// Parts from a receive context. Nothing touches its buffers afterwards. A receive that was under
    /// way is reported as cancelled if the receiver has other endpoints or a queue of its own.
    ///
    /// False means that it is to be called again, once a lane has let go.
    #[must_use]
    pub fn remove_receiver(&mut self, peers: &mut Peers<impl Lanes>, index: u16) -> bool {
        if self.contexts.get(index).is_none() {
            return true;
        }
        let ours = self.transfers.iter().filter(|(_, transfer)| {
            transfer.context == index
                && matches!(transfer.destination, Destination::Hold(_) | Destination::Receive(_))
        });
        let tokens: Vec<_> = ours.map(|(token, _)| token as u32).collect();
        let is_free = tokens.iter().filter(|&&token| !self.recall(peers, token)).count() == 0;
        if is_free {
            self.contexts.lock(index).into_iter().for_each(|(mut state, key)| state.part_with(key));
            for token in tokens {
                self.divert(peers, token, Status::Failed, Error::Cancelled);
            }
            self.contexts.set(index, None);
        }
        is_free
    }

    /// Fails a context's waiting receives, unless it serves other endpoints too.
    pub fn shut_receiver(&self, index: u16) {
        self.contexts.get(index).inspect(|context| context.receiver.shut_if_alone());
    }
}
