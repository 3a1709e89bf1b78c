//! Poll sets, which progress several queues and counters at once and say which have news.

use std::ffi::c_void;

use selvedge_ffi::*;
use selvedge_process::Lock;

use super::completions::CompletionQueue;
use super::counter::Counter;
use super::events::EventQueue;
use super::wait::Waitable;
use crate::boundary::object::{Held, Kind, Object};
use crate::boundary::{Code, INVALID, counted, given, only, put, require, status};
use crate::domain::Domain;

enum Member {
    Completions(Held<CompletionQueue>),
    Events(Held<EventQueue>),
    /// With its successes and errors when it was last reported.
    Counter(Held<Counter>, (u64, u64)),
}

impl Member {
    fn fid(&self) -> *mut fid {
        match self {
            Self::Completions(queue) => queue.fid(),
            Self::Events(queue) => queue.fid(),
            Self::Counter(counter, _) => counter.fid(),
        }
    }

    /// Progresses the member. News that there is no room to report is kept for the next poll.
    fn has_news(&mut self, has_room: bool) -> bool {
        match self {
            Self::Completions(queue) => queue.has_entries() && has_room,
            Self::Events(queue) => queue.events.try_wait().is_err() && has_room,
            Self::Counter(counter, seen) => {
                let now = counter.values();
                has_room && std::mem::replace(seen, now) != now
            }
        }
    }
}

pub struct PollSet {
    members: Lock<Vec<Member>>,
    _domain: Held<Domain>,
}

identity!(PollSet, fid_poll);

impl Kind for PollSet {}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_poll_attr,
    result: *mut *mut fid_poll,
) -> i32 {
    static OPS: fi_ops_poll =
        fi_ops_poll { size: size_of::<fi_ops_poll>(), poll, poll_add, poll_del };
    // SAFETY: the contract of fi_poll(3).
    status(|| unsafe {
        only(attr.as_ref().map_or(0, |attr| attr.flags), 0)?;
        let set = PollSet {
            members: Lock::new(Vec::new()),
            _domain: Object::<Domain>::checked(domain)?.hold(),
        };
        Object::publish(set, FI_CLASS_POLL, std::ptr::null_mut(), result, |fid| fid_poll {
            fid,
            ops: &OPS,
        })
        .map(drop)
    })
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut *mut c_void, room: i32) -> i32 {
    // SAFETY: the contract of fi_poll(3).
    counted(|| unsafe {
        let (room, mut count) = (usize::try_from(room).map_err(|_| INVALID)?, 0);
        require(room == 0 || !contexts.is_null(), FI_EINVAL)?;
        let mut members = Object::<PollSet>::own(set).members.lock()?;
        let mut last = 0;
        for (index, member) in members.iter_mut().enumerate() {
            if member.has_news(count < room) {
                put(contexts.add(count), (*member.fid()).context)?;
                (count, last) = (count + 1, index + 1);
            }
        }
        // Those that did not fit come first next time.
        if count == room {
            members.rotate_left(last);
        }
        Ok(count)
    }) as i32
}

unsafe extern "C" fn poll_add(set: *mut fid_poll, object: *mut fid, flags: u64) -> i32 {
    // SAFETY: the contract of fi_poll(3).
    status(|| unsafe {
        only(flags, 0)?;
        let member = match given(object)?.fclass {
            FI_CLASS_CQ => Member::Completions(Object::<CompletionQueue>::checked(object)?.hold()),
            FI_CLASS_EQ => Member::Events(Object::<EventQueue>::checked(object)?.hold()),
            _ => {
                let counter = Object::<Counter>::checked(object)?;
                Member::Counter(counter.hold(), counter.values())
            }
        };
        let mut members = Object::<PollSet>::own(set).members.lock()?;
        require(members.iter().all(|member| member.fid() != object), FI_EALREADY)?;
        members.push(member);
        Ok(())
    })
}

unsafe extern "C" fn poll_del(set: *mut fid_poll, object: *mut fid, flags: u64) -> i32 {
    status(|| {
        only(flags, 0)?;
        // SAFETY: the contract of fi_poll(3).
        let mut members = unsafe { Object::<PollSet>::own(set) }.members.lock()?;
        let index =
            members.iter().position(|member| member.fid() == object).ok_or(Code(FI_ENOENT))?;
        members.remove(index);
        Ok(())
    })
}
