//! The choice of an InfiniBand partition. Two ports can talk in one if both are members, and at least
//! one is a full member.

use std::io;

use selvedge_process::settings;

use crate::objects::Context;

/// How many of a port's keys are offered to a peer.
pub const OFFERED: usize = 8;
/// The bit of a key that marks a full member. The rest name the partition, and are never all zero.
const FULL: u16 = 0x8000;

/// A port's first keys, or those that `SELVEDGE_VERBS_PKEY` admits. Unused places are zero.
#[derive(Clone, Copy, Default)]
pub struct Partitions {
    pub keys: [u16; OFFERED],
    /// Each key's place in the port's table.
    indexes: [u16; OFFERED],
}

impl Partitions {
    pub fn of_port(context: &Context, port: u8, places: u16) -> Self {
        let parse = |text: &str| u16::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        let wanted = settings::parsed("SELVEDGE_VERBS_PKEY", "a key such as 0x8001", parse);
        Self::of_table((0..places).map(|index| context.partition_key(port, index)), wanted)
    }

    /// Each entry costs a system call, so it reads only as far as the end of the first run of keys.
    pub fn of_table(table: impl Iterator<Item = u16>, wanted: Option<u16>) -> Self {
        let is_usable = |&(_, key): &(u16, u16)| {
            key & !FULL != 0 && wanted.is_none_or(|wanted| (wanted ^ key) & !FULL == 0)
        };
        let run = (0..).zip(table).skip_while(|entry| !is_usable(entry)).take_while(is_usable);
        let mut found = Self::default();
        for (place, (index, key)) in (0..OFFERED).zip(run) {
            (found.indexes[place], found.keys[place]) = (index, key);
        }
        found
    }

    /// The index of the key to use with a peer. It chooses the same partition from its side.
    pub fn choose(&self, theirs: [u16; OFFERED]) -> io::Result<u16> {
        let pairs = (0..OFFERED).flat_map(|a| (0..OFFERED).map(move |b| (a, b)));
        let usable = pairs.filter_map(|(a, b)| {
            let (ours, theirs) = (self.keys[a], theirs[b]);
            let talks =
                ours & !FULL != 0 && ours | FULL == theirs | FULL && (ours | theirs) & FULL != 0;
            talks.then_some((ours & theirs & FULL == 0, a + b, ours | FULL, self.indexes[a]))
        });
        usable.min().map(|(.., index)| index).ok_or_else(|| {
            let listed =
                |keys: [u16; OFFERED]| Vec::from_iter(keys.into_iter().filter(|key| *key != 0));
            let (ours, theirs) = (listed(self.keys), listed(theirs));
            io::Error::other(format!(
                "the ports share no partition with a full member: the keys are {ours:x?} here and \
                 {theirs:x?} there (SELVEDGE_VERBS_PKEY chooses one)"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The index that each end uses.
    fn meet(ours: &[u16], theirs: &[u16], wanted: Option<u16>) -> Option<(u16, u16)> {
        let [ours, theirs] =
            [ours, theirs].map(|it| Partitions::of_table(it.iter().copied(), wanted));
        ours.choose(theirs.keys).ok().zip(theirs.choose(ours.keys).ok())
    }

    #[test]
    fn both_ends_choose_the_same_partition_and_prefer_full_members() {
        assert_eq!(meet(&[0xffff, 0x8001], &[0xffff, 0x8001], None), Some((0, 0)));
        assert_eq!(meet(&[0x7fff, 0x8001], &[0x7fff, 0x8002, 0x8001], None), Some((1, 2)));
        assert_eq!(meet(&[0xffff, 0x8001], &[0x7fff, 0x8001], None), Some((1, 1)));
        assert_eq!(meet(&[0x8001, 0x8002], &[0x8002, 0x8001], None), Some((0, 1)));
        assert_eq!(meet(&[0, 0xffff], &[0x7fff], None), Some((1, 0)));
        assert_eq!(meet(&[0xffff, 0, 0x8005], &[0xffff, 0x0005], Some(5)), Some((2, 1)));
    }

    #[test]
    fn limited_members_and_strangers_do_not_meet() {
        assert_eq!(meet(&[0x7fff, 0x8000], &[0x7fff, 0x8000], None), None);
        assert_eq!(meet(&[0x8001], &[0x8002], None), None);
        assert_eq!(meet(&[0xffff], &[0xffff], Some(0x8001)), None);
    }
}
