//! Lanes, and GPU copies for them, that have yet to let go of memory which has been asked back.
//!
//! Nothing waits for one here. What was to follow is put off, and a caller that needs the memory waits with
//! the endpoint unlocked.

use selvedge_gpu::Landing;
use selvedge_transport::Lanes;

use super::{PeerId, Peers};

pub(super) struct Held {
    id: PeerId,
    /// Something has been put off for it since [`Peers::take_newly_held`].
    is_new: bool,
    /// See [`Peers::put_off`].
    is_put_off: bool,
    landings: Vec<Landing>,
}

impl Held {
    fn have_landed(&mut self) -> bool {
        self.landings.retain_mut(|landing| !landing.is_over());
        self.landings.is_empty()
    }
}

impl<T: Lanes> Peers<T> {
    /// Whether what has been asked back from a peer's lane is ours again. If not, the peer is listed until
    /// [`Peers::take_let_go`] gives it.
    pub fn has_let_go(&mut self, id: PeerId) -> bool {
        let is_put_off = self.held.iter().any(|held| held.id == id && held.is_put_off);
        self.network.has_let_go(id) && !is_put_off && self.have_landed(id) || {
            self.list_held(id);
            false
        }
    }

    /// The same, of GPU copies alone.
    pub fn have_landed(&mut self, id: PeerId) -> bool {
        let Some(held) = self.held.iter_mut().find(|held| held.id == id) else { return true };
        let have_landed = held.have_landed();
        held.is_new |= !have_landed;
        have_landed
    }

    /// Keeps a peer from letting go until these are over.
    pub fn await_landings(&mut self, id: PeerId, landings: impl IntoIterator<Item = Landing>) {
        landings.into_iter().for_each(|landing| self.list_held(id).landings.push(landing));
    }

    /// Keeps it from letting go until [`Peers::take_let_go`] has given it, for work that is to go on then.
    pub fn put_off(&mut self, id: PeerId) {
        self.list_held(id).is_put_off = true;
    }

    #[cold]
    fn list_held(&mut self, id: PeerId) -> &mut Held {
        self.ensure_callbacks();
        let at = self.held.iter().position(|held| held.id == id).unwrap_or_else(|| {
            self.held.push(Held { id, is_new: true, is_put_off: false, landings: Vec::new() });
            self.held.len() - 1
        });
        self.held[at].is_new = true;
        &mut self.held[at]
    }

    #[inline(always)]
    pub fn is_any_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_held(&self, id: PeerId) -> bool {
        self.held.iter().any(|held| held.id == id)
    }

    /// Those for which something has been put off since this was last asked.
    pub fn take_newly_held(&mut self) -> Vec<PeerId> {
        let take = |held: &mut Held| std::mem::take(&mut held.is_new).then_some(held.id);
        self.held.iter_mut().filter_map(take).collect()
    }

    /// Takes off the list those that have let go by now.
    pub fn take_let_go(&mut self) -> Vec<PeerId> {
        let let_go =
            self.held.extract_if(.., |held| self.network.has_let_go(held.id) && held.have_landed());
        let_go.map(|held| held.id).collect()
    }
}
