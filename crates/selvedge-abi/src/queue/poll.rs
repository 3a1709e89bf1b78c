//! Poll sets, which progress several queues and counters at once and say which have news,
//! and `fi_trywait`.

use selvedge_ffi::*;
use selvedge_process::Lock;

use super::completions::CompletionQueue;
use super::counter::Counter;
use crate::boundary::*;
use crate::domain::Domain;
use crate::events::EventQueue;
use crate::wait::{WaitSet, Waitable};

enum Member {
    Completions(Held<CompletionQueue>),
    Events(Held<EventQueue>),
    /// With its successes and errors when it was last reported.
    Counter(Held<Counter>, (u64, u64)),
}

impl Member {
    fn fid(&self) -> Fid<'_> {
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

pub fn open(
    domain: &Object<Domain>,
    attr: Option<Given<fi_poll_attr>>,
    result: Out<*mut fid_poll>,
) -> Result {
    static OPS: fi_ops_poll = table!(fi_ops_poll { poll, poll_add, poll_del });
    only(attr.map_or(0, |attr| attr.flags), 0)?;
    let set = PollSet { members: Lock::new(Vec::new()), _domain: domain.hold() };
    New(result, Raw::NULL).publish(set, FI_CLASS_POLL, |fid| fid_poll { fid, ops: &OPS })
}

fn poll(Own(set): Own<PollSet>, contexts: Room<usize>) -> Result<usize> {
    let (room, mut members) = (contexts.capacity()?, set.members.lock()?);
    let (mut count, mut last) = (0, 0);
    for (index, member) in members.iter_mut().enumerate() {
        if member.has_news(count < room) {
            count += contexts.put(count, &[member.fid().read()?.context as usize]);
            last = index + 1;
        }
    }
    // Those that did not fit come first next time.
    if count == room {
        members.rotate_left(last);
    }
    Ok(count)
}

fn poll_add(Own(set): Own<PollSet>, object: Fid, flags: u64) -> Result {
    only(flags, 0)?;
    let member = match object.read()?.fclass {
        FI_CLASS_CQ => Member::Completions(object.hold()?),
        FI_CLASS_EQ => Member::Events(object.hold()?),
        _ => Member::Counter(object.hold()?, object.get::<Counter>()?.values()),
    };
    let mut members = set.members.lock()?;
    require(members.iter().all(|member| member.fid() != object), FI_EALREADY)?;
    members.push(member);
    Ok(())
}

fn poll_del(Own(set): Own<PollSet>, object: Fid, flags: u64) -> Result {
    only(flags, 0)?;
    let mut members = set.members.lock()?;
    let index = members.iter().position(|member| member.fid() == object).ok_or(Code(FI_ENOENT))?;
    members.remove(index);
    Ok(())
}

pub fn try_wait(_: Raw<fid_fabric>, objects: &[Fid]) -> Result {
    objects.iter().try_for_each(|object| match object.read()?.fclass {
        FI_CLASS_CQ => object.get::<CompletionQueue>()?.waiting.try_wait(),
        FI_CLASS_CNTR => object.get::<Counter>()?.waiting.try_wait(),
        FI_CLASS_EQ => object.get::<EventQueue>()?.waiting.try_wait(),
        _ => object.get::<WaitSet>()?.waiting.try_wait(),
    })
}
