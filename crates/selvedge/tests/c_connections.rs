//! Connections between this API and libfabric's C interface, which is called as a C program calls it.

mod common;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ptr::{null, null_mut};
use std::thread;
use std::time::Instant;

use common::*;
use selvedge::*;
use selvedge_abi::entry;
use selvedge_ffi::*;

const ABI: u32 = 9;
/// One that goes whole, and one that waits for its receive.
const LENGTHS: [usize; 2] = [8, 3 << 20];

/// Calls a slot of one of an object's function tables, and fails the test unless it gives 0.
macro_rules! call {
    ($object:expr, $($table:ident).+ => $slot:ident($($argument:expr),*)) => {
        assert_eq!(
            ((*(*$object)$(.$table)+).$slot)($object.cast(), $($argument),*),
            0,
            stringify!($slot)
        )
    };
}

/// One end of a connection on the `tcp` provider. Its pointers are null, or open until it is dropped.
struct Program {
    info: *mut fi_info,
    fabric: *mut fid_fabric,
    events: *mut fid_eq,
    passive: *mut fid_pep,
    domain: *mut fid_domain,
    queue: *mut fid_cq,
    endpoint: *mut fid_ep,
}

impl Program {
    /// With `FI_SOURCE` the port is its own, and otherwise its peer's.
    fn new(port: u16, flags: u64) -> Self {
        let service = std::ffi::CString::new(port.to_string()).unwrap();
        let mut endpoint = fi_ep_attr { r#type: FI_EP_MSG, ..Zeroed::ZERO };
        let mut fabric = fi_fabric_attr { prov_name: c"tcp".as_ptr().cast_mut(), ..Zeroed::ZERO };
        let hints = fi_info {
            caps: FI_TAGGED,
            ep_attr: &mut endpoint,
            fabric_attr: &mut fabric,
            ..Zeroed::ZERO
        };
        let mut events = fi_eq_attr { wait_obj: FI_WAIT_UNSPEC, ..Zeroed::ZERO };
        // SAFETY: null pointers are valid, and each object is used only once it has opened.
        unsafe {
            let mut this: Self = std::mem::zeroed();
            let (node, service) = (c"127.0.0.1".as_ptr(), service.as_ptr());
            let found =
                entry::fi_getinfo::<ABI>(API_VERSION, node, service, flags, &hints, &mut this.info);
            assert_eq!(found, 0);
            assert_eq!(
                entry::fi_fabric::<ABI>((*this.info).fabric_attr, &mut this.fabric, null_mut()),
                0
            );
            call!(this.fabric, ops => eq_open(&mut events, &mut this.events, null_mut()));
            this
        }
    }

    fn listen() -> (Self, SocketAddr) {
        let mut this = Self::new(0, FI_SOURCE);
        let (mut name, mut len) = ([0u8; 16], 16);
        // SAFETY: the objects are open, and `name` has `len` bytes.
        unsafe {
            call!(this.fabric, ops => passive_ep(this.info, &mut this.passive, null_mut()));
            call!(this.passive, fid.ops => bind(this.events.cast(), 0));
            call!(this.passive, cm => listen());
            call!(this.passive, cm => getname(name.as_mut_ptr().cast(), &mut len));
        }
        (this, ([127, 0, 0, 1], u16::from_be_bytes([name[2], name[3]])).into())
    }

    /// Waits for the next event, which must be of this kind, and gives its `fi_info`.
    fn expect(&self, expected: u32) -> *mut fi_info {
        let (mut kind, mut event) = (0, fi_eq_cm_entry::ZERO);
        let (room, patience) = (size_of_val(&event), PATIENCE.as_millis() as i32);
        // SAFETY: the queue is open, and `event` has `room` bytes.
        let read = unsafe {
            ((*(*self.events).ops).sread)(
                self.events,
                &mut kind,
                (&raw mut event).cast(),
                room,
                patience,
                0,
            )
        };
        assert_eq!((read, kind), (room as isize, expected));
        event.info
    }

    /// # Safety
    /// `info` came from the library, and has not been freed.
    unsafe fn open_endpoint(&mut self, info: *mut fi_info) {
        let mut queue = fi_cq_attr { format: FI_CQ_FORMAT_TAGGED, ..Zeroed::ZERO };
        // SAFETY: the caller's promise, and each object is used only once it has opened.
        unsafe {
            call!(self.fabric, ops => domain(info, &mut self.domain, null_mut()));
            call!(self.domain, ops => cq_open(&mut queue, &mut self.queue, null_mut()));
            call!(self.domain, ops => endpoint(info, &mut self.endpoint, null_mut()));
            call!(self.endpoint, fid.ops => bind(self.events.cast(), 0));
            call!(self.endpoint, fid.ops => bind(self.queue.cast(), FI_SEND | FI_RECV));
            call!(self.endpoint, fid.ops => control(FI_ENABLE, null_mut()));
        }
    }

    fn connect(address: SocketAddr) -> Self {
        let (mut this, data) = (Self::new(address.port(), 0), b"data that Rust ignores");
        // SAFETY: the entry and the endpoint last as long as `this`.
        unsafe {
            this.open_endpoint(this.info);
            call!(this.endpoint, cm => connect((*this.info).dest_addr, data.as_ptr().cast(), data.len()));
        }
        this.expect(FI_CONNECTED);
        this
    }

    fn accept(&mut self) {
        let (request, data) = (self.expect(FI_CONNREQ), b"data that Rust ignores");
        // SAFETY: the request's entry is ours to free.
        unsafe {
            self.open_endpoint(request);
            call!(self.endpoint, cm => accept(data.as_ptr().cast(), data.len()));
            entry::fi_freeinfo::<ABI>(request);
        }
        self.expect(FI_CONNECTED);
    }

    fn reject(&self) {
        let request = self.expect(FI_CONNREQ);
        // SAFETY: the request's entry is ours to free.
        unsafe {
            call!(self.passive, cm => reject((*request).handle, null(), 0));
            entry::fi_freeinfo::<ABI>(request);
        }
    }

    fn complete(&self) -> fi_cq_tagged_entry {
        let (mut done, start) = (fi_cq_tagged_entry::ZERO, Instant::now());
        loop {
            // SAFETY: the queue is open, and `done` is an entry of its format.
            match unsafe { ((*(*self.queue).ops).read)(self.queue, (&raw mut done).cast(), 1) } {
                1 => return done,
                code => {
                    assert!(code == -FI_EAGAIN as isize && start.elapsed() < PATIENCE, "{code}")
                }
            }
            thread::yield_now();
        }
    }

    /// Sends each message back reversed, with the next tag.
    fn answer_all(&self) {
        for len in LENGTHS {
            let (mut buffer, any, none) = (vec![0u8; len], FI_ADDR_UNSPEC, null_mut());
            // SAFETY: the buffer is left alone until each operation has completed.
            unsafe {
                call!(self.endpoint, tagged => recv(buffer.as_mut_ptr().cast(), len, none, any, 0, u64::MAX, none));
                let received = self.complete();
                assert!(received.len == len && buffer == bytes(len));
                buffer.reverse();
                call!(self.endpoint, tagged => send(buffer.as_ptr().cast(), len, none, any, received.tag + 1, none));
                self.complete();
            }
        }
        self.expect(FI_SHUTDOWN);
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let objects: [*mut fid; 6] = [
            self.endpoint.cast(),
            self.queue.cast(),
            self.domain.cast(),
            self.passive.cast(),
            self.events.cast(),
            self.fabric.cast(),
        ];
        // SAFETY: each is closed once, after those that depend on it.
        unsafe {
            for object in objects.into_iter().filter(|object| !object.is_null()) {
                call!(object, ops => close());
            }
            entry::fi_freeinfo::<ABI>(self.info);
        }
    }
}

/// The other side of [`Program::answer_all`].
fn ask_all(connection: Connection) {
    for len in LENGTHS {
        finish(connection.send(connection.other_end(), 7, bytes(len))).unwrap();
        let answer = finish(connection.receive(Filter::ANY, vec![0; len])).unwrap();
        assert_eq!((answer.tag, answer.from), (8, connection.other_end()));
        assert!(answer.bytes().iter().rev().eq(&bytes(len)));
    }
}

#[test]
fn rust_connects_to_a_passive_endpoint() {
    let (mut server, address) = Program::listen();
    let client = thread::spawn(move || ask_all(local().connect(address).unwrap()));
    server.accept();
    server.answer_all();
    client.join().unwrap();
}

#[test]
fn c_connects_to_a_rust_listener() {
    let listener = local().listener("127.0.0.1:0").unwrap();
    let address = listener.address().unwrap();
    let server = thread::spawn(move || ask_all(listener.accept().unwrap()));
    Program::connect(address).answer_all();
    server.join().unwrap();
}

#[test]
fn a_rejection_fails_the_connect() {
    let (server, address) = Program::listen();
    let client = thread::spawn(move || kind(local().connect(address)));
    server.reject();
    assert_eq!(client.join().unwrap(), Some(ErrorKind::Unreachable));
}

#[test]
fn silent_and_garbled_callers_hold_up_nobody() {
    let listener = local().listener("127.0.0.1:0").unwrap();
    let address = listener.address().unwrap();
    let call = |said: &[u8]| {
        let mut caller = TcpStream::connect(address).unwrap();
        caller.set_read_timeout(Some(PATIENCE)).unwrap();
        caller.write_all(said).map(|()| caller).unwrap()
    };
    // Nothing, part of a head, and a request without the data that it promises.
    let head = |kind, len: u16| {
        let mark = [b'S', b'L', b'V', b'G', kind, 1, 0, 0];
        [&[3, kind][..], &len.to_be_bytes(), &[0; 4], &mark, &[0; 8], &1_u64.to_le_bytes()].concat()
    };
    let _silent = [&b""[..], &[3, 0, 0], &head(0, 9)].map(call);
    // Another protocol, too much data, and an answer to no request.
    let protocol_violation = [&b"GET /\r\n"[..], &head(0, 0xffff), &head(1, 0)].map(call);
    drop(call(b""));
    let server = thread::spawn(move || (ask_all(listener.accept().unwrap()), listener));
    Program::connect(address).answer_all();
    let _still_listening = server.join().unwrap();
    for mut caller in protocol_violation {
        assert_eq!(caller.read(&mut [0]).unwrap(), 0);
    }
}
