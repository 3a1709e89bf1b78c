//! Lanes that have yet to let go of memory which has been asked back.
//!
//! Nothing waits for one here. What was to follow is put off, and a caller that needs the memory waits with
//! the endpoint unlocked.

use selvedge_transport::Lanes;

use super::{PeerId, Peers};

pub(super) struct Held {
    id: PeerId,
    /// Something has been put off for it since [`Peers::take_newly_held`].
    is_new: bool,
}

impl<T: Lanes> Peers<T> {
    /// Whether what has been asked back from a peer's lane is ours again. If not, the peer is listed until
    /// [`Peers::take_let_go`] gives it.
    pub fn has_let_go(&mut self, id: PeerId) -> bool {
        self.network.has_let_go(id) || {
            self.list_held(id);
            false
        }
    }

    #[cold]
    fn list_held(&mut self, id: PeerId) {
        self.held.retain(|held| held.id != id);
        self.held.push(Held { id, is_new: true });
        self.ensure_callbacks();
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
        let let_go = self.held.extract_if(.., |held| self.network.has_let_go(held.id));
        let_go.map(|held| held.id).collect()
    }
}
