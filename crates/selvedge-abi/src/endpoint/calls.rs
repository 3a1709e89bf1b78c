//! An endpoint's table for cancelling, options and contexts.

use selvedge_engine::Error;
use selvedge_ffi::*;

use super::{Endpoint, Role, options};
use crate::boundary::*;
use crate::info::Info;
use crate::schedule::{By, Work};

pub static OPS: fi_ops_ep = table!(fi_ops_ep {
    cancel,
    getopt: options::get,
    setopt: options::set,
    tx_ctx,
    rx_ctx,
    rx_size_left: size_left::<true>,
    tx_size_left: size_left::<false>
});

/// A receive, collective or trigger that is still waiting fails. Anything else is left to finish if it can.
fn cancel(this: &Object<Endpoint>, context: Context) -> Result {
    let (this, context) = (this.base(), context.address());
    this.datagrams.get().inspect(|datagrams| datagrams.cancel(context));
    this.root().collectives.get().inspect(|collectives| collectives.cancel(context));
    match this.receiver.get().map(|receiver| receiver.cancel(context)) {
        None | Some(Err(Error::NoMessage)) => {}
        Some(result) => return Ok(result?),
    }
    this.sender.get().map(|sender| sender.cancel(context)).transpose()?;
    let is_ours = |work: &Work| work.endpoint() == Some(this.address());
    let jobs = this.domain.schedule.withdraw(By::Handle(context), is_ours)?;
    jobs.into_iter().for_each(|job| job.fail(Error::Cancelled));
    Ok(())
}

/// Queues grow as needed, so there is always room for as many as were promised.
fn size_left<const IS_RECEIVE: bool>(this: &Object<Endpoint>) -> Result<usize> {
    let this = this.base();
    require(this.setup.lock()?.is_enabled, FI_EOPBADSTATE)?;
    Ok(if IS_RECEIVE { this.info.rx.size } else { this.info.tx.size })
}

/// A context's own attributes, if it is given any.
pub trait ContextAttributes {
    /// The role and class of a shared context that has such attributes.
    const SHARED: (Role, usize);

    /// `info`, with these in place of its own.
    fn refine(self, info: &Info) -> Info;
}

/// Null or a `fi_tx_attr` at any layout, of which the `op_flags` count.
pub struct TransmitAttributes(Option<u64>);

argument!([P: Pointer<To = fi_tx_attr>] TransmitAttributes = |attr: P| {
    let attr = attr.cast::<fi_tx_attr>();
    // SAFETY: the type's rule.
    Self((!attr.is_null()).then(|| unsafe { prefix(attr, Layout::ABI_1_0.transmit) }.op_flags))
});

impl ContextAttributes for TransmitAttributes {
    const SHARED: (Role, usize) = (Role::SharedTransmit, FI_CLASS_STX_CTX);

    fn refine(self, info: &Info) -> Info {
        let op_flags = self.0.unwrap_or(info.tx.op_flags);
        Info { tx: fi_tx_attr { op_flags, ..info.tx }, ..info.clone() }
    }
}

pub type ReceiveAttributes<'a> = Option<Given<'a, fi_rx_attr>>;

impl ContextAttributes for ReceiveAttributes<'_> {
    const SHARED: (Role, usize) = (Role::SharedReceive, FI_CLASS_SRX_CTX);

    fn refine(self, info: &Info) -> Info {
        let own = self.map_or(info.rx, |own| *own);
        let rx = fi_rx_attr { op_flags: own.op_flags, caps: info.rx.caps | own.caps, ..info.rx };
        Info { rx, ..info.clone() }
    }
}

/// Checks that `parent` is scalable, and has context `index` among its `count`.
fn context_index(parent: &Endpoint, index: i32, count: usize) -> Result<u16> {
    require(matches!(parent.role, Role::Scalable), FI_ENOSYS)?;
    u16::try_from(index).ok().filter(|index| usize::from(*index) < count.max(1)).ok_or(INVALID)
}

fn tx_ctx(
    parent: &Object<Endpoint>,
    index: i32,
    attr: TransmitAttributes,
    result: New<fid_ep>,
) -> Result {
    context_index(parent, index, parent.info.endpoint.tx_ctx_cnt)?;
    let child =
        Endpoint::new(&parent.domain, attr.refine(&parent.info), Role::Transmit(parent.hold()))?;
    result.publish(child, FI_CLASS_TX_CTX, |fid| fid_ep { fid, ..parent.head() })
}

fn rx_ctx(
    parent: &Object<Endpoint>,
    index: i32,
    attr: ReceiveAttributes,
    result: New<fid_ep>,
) -> Result {
    let index = context_index(parent, index, parent.info.endpoint.rx_ctx_cnt)?;
    let mut setup = parent.setup.lock()?;
    require(!setup.contexts.contains(&index), FI_EBUSY)?;
    let role = Role::Receive(parent.hold(), index);
    let child = Endpoint::new(&parent.domain, attr.refine(&parent.info), role)?;
    let head = |fid| fid_ep { fid, ..parent.head() };
    result.publish(child, FI_CLASS_RX_CTX, head).map(|()| setup.contexts.push(index))
}
