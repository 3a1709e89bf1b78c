//! Which mappings lie behind an address range.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// The whole mappings that hold `range`, if they are all private and anonymous. The pages of any
/// other kind can be replaced through its file, with no event in this process.
pub fn private_anonymous_around(range: &Range<usize>) -> Option<Range<usize>> {
    find(lines()?, range)
}

/// Every mapping of this process.
pub fn all() -> Vec<Range<usize>> {
    let range = |line: Vec<u8>| bounds(String::from_utf8_lossy(&line).split(' ').next()?);
    lines().into_iter().flatten().filter_map(range).collect()
}

fn lines() -> Option<impl Iterator<Item = Vec<u8>>> {
    let maps = BufReader::new(File::open("/proc/thread-self/maps").ok()?);
    Some(maps.split(b'\n').map_while(Result::ok))
}

fn bounds(field: &str) -> Option<Range<usize>> {
    let (start, end) = field.split_once('-')?;
    let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
    Some(start?..end?)
}

fn find(lines: impl Iterator<Item = Vec<u8>>, range: &Range<usize>) -> Option<Range<usize>> {
    let mut found: Option<Range<usize>> = None;
    for line in lines {
        let line = String::from_utf8_lossy(&line);
        let mut fields = line.split_ascii_whitespace();
        let Range { start, end } = bounds(fields.next()?)?;
        let needed = found.as_ref().map_or(range.start, |found| found.end);
        if end <= needed {
            continue;
        }
        let (private, inode) = (fields.next()?.ends_with('p'), fields.nth(2)?);
        let anonymous = inode == "0" || fields.next() == Some("/anon_hugepage");
        if start > needed || !private || !anonymous {
            return None;
        }
        found = Some(found.map_or(start, |found| found.start)..end);
        if end >= range.end {
            return found;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_private_anonymous_memory_qualifies() {
        let maps = "1000-3000 rw-p 00000000 08:01 77 /bin/program\n\
                    3000-5000 rw-p 00000000 00:00 0 [heap]\n\
                    5000-6000 r--p 00000000 00:00 0\n\
                    7000-8000 rw-p 00000000 00:0f 12 /anon_hugepage (deleted)\n\
                    8000-9000 rw-s 00000000 00:0f 13 /anon_hugepage (deleted)";
        let around = |range| find(maps.lines().map(Vec::from), &range);
        assert_eq!(around(0x3010..0x3020), Some(0x3000..0x5000));
        assert_eq!(around(0x4000..0x5001), Some(0x3000..0x6000));
        assert_eq!(around(0x7000..0x8000), Some(0x7000..0x8000));
        for refused in [0x2000..0x4000, 0x5000..0x7100, 0x7000..0x8001, 0x9000..0x9001] {
            assert_eq!(around(refused), None);
        }
    }
}
