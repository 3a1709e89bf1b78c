//! Function tables. Each starts with its own size, which tells a caller which slots exist.

use std::ffi::{c_char, c_void};

use crate::*;

type Fid = *mut fid;
type Ep = *mut fid_ep;
type Domain = *mut fid_domain;
type Av = *mut fid_av;
type Set = *mut fid_av_set;
type Info = *mut fi_info;
type Text = *const c_char;
type In = *const c_void;
type Out = *mut c_void;
type Context = *mut c_void;
type Desc = *mut c_void;
type Descs = *mut *mut c_void;
type Iov = *const iovec;
type Ioc = *const fi_ioc;
type Peer = fi_addr_t;
type Flags = u64;
type Key = u64;
type Tag = u64;
type Data = u64;
type Datatype = u32;
type Op = u32;

tables! {
    /// What every object can do.
    fi_ops {
        close(Fid) -> i32;
        bind(Fid, Fid, Flags) -> i32;
        control(Fid, i32, Out) -> i32;
        ops_open(Fid, Text, Flags, *mut Out, Context) -> i32;
        tostr(*const fid, *mut c_char, usize) -> i32;
        ops_set(Fid, Text, Flags, Out, Context) -> i32;
    }
    fi_ops_fabric {
        domain(*mut fid_fabric, Info, *mut Domain, Context) -> i32;
        passive_ep(*mut fid_fabric, Info, *mut *mut fid_pep, Context) -> i32;
        eq_open(*mut fid_fabric, *mut fi_eq_attr, *mut *mut fid_eq, Context) -> i32;
        wait_open(*mut fid_fabric, *mut fi_wait_attr, *mut *mut fid_wait) -> i32;
        trywait(*mut fid_fabric, *mut Fid, i32) -> i32;
        domain2(*mut fid_fabric, Info, *mut Domain, Flags, Context) -> i32;
    }
    fi_ops_domain {
        av_open(Domain, *mut fi_av_attr, *mut Av, Context) -> i32;
        cq_open(Domain, *mut fi_cq_attr, *mut *mut fid_cq, Context) -> i32;
        endpoint(Domain, Info, *mut Ep, Context) -> i32;
        scalable_ep(Domain, Info, *mut Ep, Context) -> i32;
        cntr_open(Domain, *mut fi_cntr_attr, *mut *mut fid_cntr, Context) -> i32;
        poll_open(Domain, *mut fi_poll_attr, *mut *mut fid_poll) -> i32;
        stx_ctx(Domain, *mut fi_tx_attr, *mut *mut fid_stx, Context) -> i32;
        srx_ctx(Domain, *mut fi_rx_attr, *mut Ep, Context) -> i32;
        query_atomic(Domain, Datatype, Op, *mut fi_atomic_attr, Flags) -> i32;
        query_collective(Domain, u32, *mut fi_collective_attr, Flags) -> i32;
        endpoint2(Domain, Info, *mut Ep, Flags, Context) -> i32;
    }
    fi_ops_mr {
        reg(Fid, In, usize, u64, u64, Key, Flags, *mut *mut fid_mr, Context) -> i32;
        regv(Fid, Iov, usize, u64, u64, Key, Flags, *mut *mut fid_mr, Context) -> i32;
        regattr(Fid, *const fi_mr_attr, Flags, *mut *mut fid_mr) -> i32;
    }
    fi_ops_av {
        insert(Av, In, usize, *mut Peer, Flags, Context) -> i32;
        insertsvc(Av, Text, Text, *mut Peer, Flags, Context) -> i32;
        insertsym(Av, Text, usize, Text, usize, *mut Peer, Flags, Context) -> i32;
        remove(Av, *mut Peer, usize, Flags) -> i32;
        lookup(Av, Peer, Out, *mut usize) -> i32;
        straddr(Av, In, *mut c_char, *mut usize) -> Text;
        av_set(Av, *mut fi_av_set_attr, *mut Set, Context) -> i32;
        insert_auth_key(Av, In, usize, *mut Peer, Flags) -> i32;
        lookup_auth_key(Av, Peer, Out, *mut usize) -> i32;
        set_user_id(Av, Peer, Peer, Flags) -> i32;
    }
    fi_ops_av_set {
        set_union(Set, *const fid_av_set) -> i32;
        intersect(Set, *const fid_av_set) -> i32;
        diff(Set, *const fid_av_set) -> i32;
        insert(Set, Peer) -> i32;
        remove(Set, Peer) -> i32;
        addr(Set, *mut Peer) -> i32;
    }
    fi_ops_wait {
        wait(*mut fid_wait, i32) -> i32, cancellable;
    }
    fi_ops_poll {
        poll(*mut fid_poll, *mut Context, i32) -> i32;
        poll_add(*mut fid_poll, Fid, Flags) -> i32;
        poll_del(*mut fid_poll, Fid, Flags) -> i32;
    }
    fi_ops_eq {
        read(*mut fid_eq, *mut u32, Out, usize, Flags) -> isize;
        readerr(*mut fid_eq, *mut fi_eq_err_entry, Flags) -> isize;
        write(*mut fid_eq, u32, In, usize, Flags) -> isize;
        sread(*mut fid_eq, *mut u32, Out, usize, i32, Flags) -> isize, cancellable;
        strerror(*mut fid_eq, i32, In, *mut c_char, usize) -> Text;
    }
    fi_ops_cq {
        read(*mut fid_cq, Out, usize) -> isize;
        readfrom(*mut fid_cq, Out, usize, *mut Peer) -> isize;
        readerr(*mut fid_cq, *mut fi_cq_err_entry, Flags) -> isize;
        sread(*mut fid_cq, Out, usize, In, i32) -> isize, cancellable;
        sreadfrom(*mut fid_cq, Out, usize, *mut Peer, In, i32) -> isize, cancellable;
        signal(*mut fid_cq) -> i32;
        strerror(*mut fid_cq, i32, In, *mut c_char, usize) -> Text;
    }
    fi_ops_cntr {
        read(*mut fid_cntr) -> u64;
        readerr(*mut fid_cntr) -> u64;
        add(*mut fid_cntr, u64) -> i32;
        set(*mut fid_cntr, u64) -> i32;
        wait(*mut fid_cntr, u64, i32) -> i32, cancellable;
        adderr(*mut fid_cntr, u64) -> i32;
        seterr(*mut fid_cntr, u64) -> i32;
    }
    fi_ops_ep {
        cancel(Fid, Context) -> isize;
        getopt(Fid, i32, i32, Out, *mut usize) -> i32;
        setopt(Fid, i32, i32, In, usize) -> i32;
        tx_ctx(Ep, i32, *mut fi_tx_attr, *mut Ep, Context) -> i32;
        rx_ctx(Ep, i32, *mut fi_rx_attr, *mut Ep, Context) -> i32;
        rx_size_left(Ep) -> isize;
        tx_size_left(Ep) -> isize;
    }
    fi_ops_cm {
        setname(Fid, Out, usize) -> i32;
        getname(Fid, Out, *mut usize) -> i32;
        getpeer(Ep, Out, *mut usize) -> i32;
        connect(Ep, In, In, usize) -> i32;
        listen(*mut fid_pep) -> i32;
        accept(Ep, In, usize) -> i32;
        reject(*mut fid_pep, Fid, In, usize) -> i32;
        shutdown(Ep, Flags) -> i32;
        join(Ep, In, Flags, *mut *mut fid_mc, Context) -> i32;
    }
    fi_ops_msg {
        recv(Ep, Out, usize, Desc, Peer, Context) -> isize;
        recvv(Ep, Iov, Descs, usize, Peer, Context) -> isize;
        recvmsg(Ep, *const fi_msg, Flags) -> isize;
        send(Ep, In, usize, Desc, Peer, Context) -> isize;
        sendv(Ep, Iov, Descs, usize, Peer, Context) -> isize;
        sendmsg(Ep, *const fi_msg, Flags) -> isize;
        inject(Ep, In, usize, Peer) -> isize;
        senddata(Ep, In, usize, Desc, Data, Peer, Context) -> isize;
        injectdata(Ep, In, usize, Data, Peer) -> isize;
    }
    fi_ops_tagged {
        recv(Ep, Out, usize, Desc, Peer, Tag, Tag, Context) -> isize;
        recvv(Ep, Iov, Descs, usize, Peer, Tag, Tag, Context) -> isize;
        recvmsg(Ep, *const fi_msg_tagged, Flags) -> isize;
        send(Ep, In, usize, Desc, Peer, Tag, Context) -> isize;
        sendv(Ep, Iov, Descs, usize, Peer, Tag, Context) -> isize;
        sendmsg(Ep, *const fi_msg_tagged, Flags) -> isize;
        inject(Ep, In, usize, Peer, Tag) -> isize;
        senddata(Ep, In, usize, Desc, Data, Peer, Tag, Context) -> isize;
        injectdata(Ep, In, usize, Data, Peer, Tag) -> isize;
    }
    fi_ops_rma {
        read(Ep, Out, usize, Desc, Peer, u64, Key, Context) -> isize;
        readv(Ep, Iov, Descs, usize, Peer, u64, Key, Context) -> isize;
        readmsg(Ep, *const fi_msg_rma, Flags) -> isize;
        write(Ep, In, usize, Desc, Peer, u64, Key, Context) -> isize;
        writev(Ep, Iov, Descs, usize, Peer, u64, Key, Context) -> isize;
        writemsg(Ep, *const fi_msg_rma, Flags) -> isize;
        inject(Ep, In, usize, Peer, u64, Key) -> isize;
        writedata(Ep, In, usize, Desc, Data, Peer, u64, Key, Context) -> isize;
        injectdata(Ep, In, usize, Data, Peer, u64, Key) -> isize;
    }
    fi_ops_atomic {
        write(Ep, In, usize, Desc, Peer, u64, Key, Datatype, Op, Context) -> isize;
        writev(Ep, Ioc, Descs, usize, Peer, u64, Key, Datatype, Op, Context) -> isize;
        writemsg(Ep, *const fi_msg_atomic, Flags) -> isize;
        inject(Ep, In, usize, Peer, u64, Key, Datatype, Op) -> isize;
        readwrite(Ep, In, usize, Desc, Out, Desc, Peer, u64, Key, Datatype, Op, Context) -> isize;
        readwritev(
            Ep, Ioc, Descs, usize, Ioc, Descs, usize, Peer, u64, Key, Datatype, Op, Context
        ) -> isize;
        readwritemsg(Ep, *const fi_msg_atomic, Ioc, Descs, usize, Flags) -> isize;
        compwrite(
            Ep, In, usize, Desc, In, Desc, Out, Desc, Peer, u64, Key, Datatype, Op, Context
        ) -> isize;
        compwritev(
            Ep, Ioc, Descs, usize, Ioc, Descs, usize, Ioc, Descs, usize, Peer, u64, Key, Datatype,
            Op, Context
        ) -> isize;
        compwritemsg(Ep, *const fi_msg_atomic, Ioc, Descs, usize, Ioc, Descs, usize, Flags) -> isize;
        writevalid(Ep, Datatype, Op, *mut usize) -> i32;
        readwritevalid(Ep, Datatype, Op, *mut usize) -> i32;
        compwritevalid(Ep, Datatype, Op, *mut usize) -> i32;
    }
    fi_ops_collective {
        barrier(Ep, Peer, Context) -> isize;
        broadcast(Ep, Out, usize, Desc, Peer, Peer, Datatype, Flags, Context) -> isize;
        alltoall(Ep, In, usize, Desc, Out, Desc, Peer, Datatype, Flags, Context) -> isize;
        allreduce(Ep, In, usize, Desc, Out, Desc, Peer, Datatype, Op, Flags, Context) -> isize;
        allgather(Ep, In, usize, Desc, Out, Desc, Peer, Datatype, Flags, Context) -> isize;
        reduce_scatter(Ep, In, usize, Desc, Out, Desc, Peer, Datatype, Op, Flags, Context) -> isize;
        reduce(Ep, In, usize, Desc, Out, Desc, Peer, Peer, Datatype, Op, Flags, Context) -> isize;
        scatter(Ep, In, usize, Desc, Out, Desc, Peer, Peer, Datatype, Flags, Context) -> isize;
        gather(Ep, In, usize, Desc, Out, Desc, Peer, Peer, Datatype, Flags, Context) -> isize;
        msg(Ep, *const fi_msg_collective, Ioc, Descs, usize, Flags) -> isize;
        barrier2(Ep, Peer, Flags, Context) -> isize;
    }
}
