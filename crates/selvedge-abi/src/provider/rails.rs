//! Which entries describe their adapter.
//!
//! Sandia OpenSHMEM names no provider, takes each distinct `nic` in the list as a rail, and deals the
//! rails out among its ranks. So an interface is an adapter only if it is as good as the first entry's,
//! and loopback and shared memory never are.

use selvedge_discovery::Kind;

use super::table::{Path, Provider};
use crate::info::Info;

/// Takes the `nic` from our entries that are no rail. `kind_of` knows the host's interfaces by name.
pub fn keep_only_rails(entries: &mut [Info], kind_of: impl Fn(&str) -> Option<Kind>) {
    let path = |entry: &Info| Some(Provider::named(entry.provider.as_deref()?)?.path);
    let adapter = |entry: &Info| entry.nic.as_ref()?.name.clone();
    let kind = |entry: &Info| match path(entry)? {
        Path::Shm => Some(Kind::Loopback),
        _ => kind_of(&adapter(entry)?),
    };
    let Some(first) = entries.first() else { return };
    let is_rail = |entry: &&Info| {
        entry.provider == first.provider
            && kind(entry) == kind(first)
            && kind(entry) != Some(Kind::Loopback)
    };
    let rails: Vec<_> = entries.iter().filter(is_rail).map(adapter).collect();
    for entry in entries {
        if kind(entry).is_some() && !rails.contains(&adapter(entry)) {
            entry.nic = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::info::Nic;

    /// The entries, each `provider/adapter`, that still have a `nic`.
    fn kept(list: &str) -> Vec<&str> {
        let entry = |text: &str| {
            let (provider, adapter) = text.split_once('/').unwrap();
            let nic = Some(Nic { name: Some(adapter.into()), ..Nic::default() });
            Info { provider: Some(provider.into()), nic, ..Info::default() }
        };
        let mut entries: Vec<_> = list.split(' ').map(entry).collect();
        keep_only_rails(&mut entries, |name| match name {
            "eth0" | "eth1" => Some(Kind::Uplink),
            "docker0" => Some(Kind::Virtual),
            "lo" => Some(Kind::Loopback),
            _ => None,
        });
        list.split(' ').zip(entries).filter_map(|(text, entry)| entry.nic.and(Some(text))).collect()
    }

    #[test]
    fn only_what_reaches_as_far_as_the_first_entry_is_a_rail() {
        assert_eq!(
            kept("selvedge/eth0 verbs/mlx5_0 tcp/eth0 tcp/eth1 tcp/docker0 tcp/lo shm/shm"),
            ["selvedge/eth0", "verbs/mlx5_0", "tcp/eth0"]
        );
        assert_eq!(kept("tcp/eth0 tcp/eth1 tcp/docker0 tcp/lo"), ["tcp/eth0", "tcp/eth1"]);
        assert!(kept("selvedge/lo tcp/lo shm/shm").is_empty());
    }
}
