//! One end of a reliable connection. The states and their attributes are in ibv_modify_qp(3).

use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use super::{Alarm, Owned, Queues, Window};
use crate::failure::{check, while_pinning};
use crate::ffi;

/// 4.096 µs × 2¹⁸ is about a second. With six retries, a port may be down for seven. To Soft-RoCE, seven retries
/// would mean no limit, and a peer's broken queue pair would never show.
const PATIENT: (u8, u8) = (18, 6);
/// A quarter of that makes about two seconds.
const HASTY: (u8, u8) = (16, 6);
/// A receiver that has no buffer is busy, not dead, so the sender tries for ever, every 0.64 ms.
const FOR_EVER: u8 = 7;
const NOT_READY_DELAY: u8 = 12;

/// What two ends agree on before they connect.
pub struct Route {
    pub path: ffi::Path,
    /// The index of its key.
    pub partition: u16,
    pub mtu: u32,
    pub peer_number: u32,
    pub first_sent: u32,
    pub first_received: u32,
    /// RDMA reads that may be in flight from this end, and towards it.
    pub reads_issued: u8,
    pub reads_served: u8,
    /// Something else can take its traffic over, so it is given up sooner.
    pub is_hasty: bool,
}

impl Route {
    /// The nominal time until a request that is not answered fails.
    pub fn patience(is_hasty: bool) -> Duration {
        let (timeout, retries) = if is_hasty { HASTY } else { PATIENT };
        Duration::from_nanos(4096 << timeout) * (1 + u32::from(retries))
    }
}

pub struct QueuePair {
    pub(super) raw: Owned<ffi::Qp>,
    post: unsafe extern "C" fn(
        *mut ffi::Qp,
        *mut ffi::SendRequest,
        *mut *mut ffi::SendRequest,
    ) -> i32,
    /// Raised if the device puts it in the error state.
    pub alarm: Box<Alarm>,
    /// The most bytes that can be sent from unregistered memory.
    pub inline: usize,
    queues: Arc<Queues>,
}

impl QueuePair {
    /// A queue pair with room for `depth` requests. No call tells how much inline data a device
    /// takes, so this asks for `inline` bytes and then for less.
    pub fn new(queues: Arc<Queues>, port: u8, depth: u32, inline: u32) -> io::Result<Self> {
        let (verbs, alarm) = (queues.domain.context().verbs, Box::<Alarm>::default());
        let mut setup = ffi::QpSetup {
            qp_context: alarm.as_context(),
            send_cq: queues.completions.pointer,
            recv_cq: queues.completions.pointer,
            srq: queues.receives.as_ref().map_or(ptr::null_mut(), |shared| shared.pointer),
            cap: ffi::QpLimits::default(),
            qp_type: ffi::QPT_RC,
            sq_sig_all: 0,
        };
        let mut smaller = [96, 48, 0].into_iter().filter(|&less| less < inline);
        let mut asked = inline;
        let raw = loop {
            setup.cap = ffi::QpLimits {
                max_send_wr: depth,
                max_send_sge: 1,
                max_inline_data: asked,
                max_recv_wr: if queues.is_shared() { 0 } else { depth },
                max_recv_sge: (!queues.is_shared()).into(),
            };
            // SAFETY: the domain, the queues and the alarm all outlive the queue pair.
            let create = || unsafe { (verbs.ibv_create_qp)(queues.domain.pointer(), &mut setup) };
            match (Owned::new("ibv_create_qp", verbs.ibv_destroy_qp, create), smaller.next()) {
                (Ok(raw), _) => break raw,
                (Err(_), Some(less)) => asked = less,
                (Err(error), None) => return Err(while_pinning(16 << 10, error)),
            }
        };
        let (post, inline) = (queues.operations().post_send, setup.cap.max_inline_data as usize);
        let has_atomics = queues.domain.context().limits.atomic_cap != ffi::ATOMIC_NONE;
        let pair = Self { raw, post, alarm, inline, queues };
        let attributes = ffi::QpAttributes {
            qp_state: ffi::QPS_INIT,
            port_num: port,
            qp_access_flags: ffi::ACCESS_REMOTE_READ
                | ffi::ACCESS_REMOTE_WRITE
                | (u32::from(has_atomics) * ffi::ACCESS_REMOTE_ATOMIC),
            ..Default::default()
        };
        pair.modify(attributes, ffi::QP_PKEY_INDEX | ffi::QP_PORT | ffi::QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    fn modify(&self, mut attributes: ffi::QpAttributes, fields: i32) -> io::Result<()> {
        let modify = self.queues.domain.context().verbs.ibv_modify_qp;
        // SAFETY: the queue pair is alive, and `attributes` is whole.
        let status = unsafe { modify(self.raw.pointer, &mut attributes, fields | ffi::QP_STATE) };
        check("ibv_modify_qp", status)
    }

    #[inline]
    pub fn number(&self) -> u32 {
        self.raw.get().qp_num
    }

    /// Makes it ready to receive, and then to send.
    pub fn connect(&self, route: Route) -> io::Result<()> {
        let (timeout, retry_cnt) = if route.is_hasty { HASTY } else { PATIENT };
        let receiving = ffi::QpAttributes {
            qp_state: ffi::QPS_RTR,
            ah_attr: route.path,
            pkey_index: route.partition,
            path_mtu: route.mtu,
            dest_qp_num: route.peer_number,
            rq_psn: route.first_received,
            max_dest_rd_atomic: route.reads_served,
            min_rnr_timer: NOT_READY_DELAY,
            ..Default::default()
        };
        let path = ffi::QP_AV | ffi::QP_PATH_MTU | ffi::QP_DEST_QPN | ffi::QP_PKEY_INDEX;
        let limits = ffi::QP_MAX_DEST_RD_ATOMIC | ffi::QP_MIN_RNR_TIMER;
        self.modify(receiving, path | limits | ffi::QP_RQ_PSN)?;
        let sending = ffi::QpAttributes {
            qp_state: ffi::QPS_RTS,
            sq_psn: route.first_sent,
            max_rd_atomic: route.reads_issued,
            timeout,
            retry_cnt,
            rnr_retry: FOR_EVER,
            ..Default::default()
        };
        let retries = ffi::QP_TIMEOUT | ffi::QP_RETRY_CNT | ffi::QP_RNR_RETRY;
        self.modify(sending, retries | ffi::QP_SQ_PSN | ffi::QP_MAX_QP_RD_ATOMIC)
    }

    /// Stops it. Every request, posted before or after, then completes with an error.
    pub fn halt(&self) -> io::Result<()> {
        self.modify(ffi::QpAttributes { qp_state: ffi::QPS_ERR, ..Default::default() }, 0)
    }

    /// The sequence number of the packet that it expects next, as its driver reports it.
    pub fn next_packet(&self) -> io::Result<u32> {
        let query = self.queues.domain.context().verbs.ibv_query_qp;
        let (mut attributes, mut setup) = Default::default();
        // SAFETY: the queue pair is alive, and both structures are whole.
        let status =
            unsafe { query(self.raw.pointer, &mut attributes, ffi::QP_RQ_PSN, &mut setup) };
        check("ibv_query_qp", status).map(|()| attributes.rq_psn)
    }

    /// Posts one request, or returns the driver's error number.
    ///
    /// # Safety
    /// An inline piece is readable now. Any other is registered, and stays so until the request
    /// completes or this queue pair is dropped.
    #[inline(always)]
    pub unsafe fn post(
        &self,
        id: u64,
        kind: (u32, u32, u32),
        piece: ffi::Piece,
        remote: ffi::Far,
    ) -> Result<(), i32> {
        // SAFETY: the caller's promise.
        unsafe { self.submit(id, kind, (piece, remote), MaybeUninit::uninit()) }
    }

    /// Posts a request that binds `window` as it has been aimed. Later requests wait for that.
    pub fn bind(&self, id: u64, flags: u32, window: &mut Window) -> Result<(), i32> {
        let nothing = (ffi::Piece::default(), ffi::Far { none: () });
        // SAFETY: the window and its region are alive, and the adapter refuses either once it has been released.
        let post = |bind| unsafe {
            self.submit(id, (ffi::WR_BIND_MW, flags, 0), nothing, MaybeUninit::new(bind))
        };
        window.bind(post).unwrap_or(Err(libc::EINVAL))
    }

    /// # Safety
    /// As for [`QueuePair::post`]. `bind_mw` is there if the opcode calls for it.
    #[inline(always)]
    unsafe fn submit(
        &self,
        id: u64,
        (opcode, send_flags, imm_data): (u32, u32, u32),
        (mut piece, remote): (ffi::Piece, ffi::Far),
        bind_mw: MaybeUninit<ffi::Bind>,
    ) -> Result<(), i32> {
        let mut request = ffi::SendRequest {
            wr_id: id,
            // To mlx5 a piece of length zero means 2 GiB.
            num_sge: (piece.length > 0).into(),
            sg_list: &mut piece,
            opcode,
            send_flags,
            imm_data,
            wr: remote,
            next: ptr::null_mut(),
            _shared_queue: MaybeUninit::uninit(),
            bind_mw,
        };
        // SAFETY: the caller's promise.
        match unsafe { (self.post)(self.raw.pointer, &mut request, &mut ptr::null_mut()) } {
            0 => Ok(()),
            errno => Err(errno),
        }
    }
}
