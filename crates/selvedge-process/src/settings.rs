//! Environment variables. They are read when an object opens, so nothing is cached across a fork.

use std::time::Duration;

/// The variable's value, unless it is unset or empty.
pub fn text(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// The variable's value as `parse` reads it. A malformed one gets a warning and counts as unset.
pub fn parsed<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let value = text(name)?;
    let parsed = parse(&value);
    if parsed.is_none() {
        log::warn!("ignoring {name}={value}: expected {expected}");
    }
    parsed
}

/// A variable that is a whole number.
pub fn number<T: std::str::FromStr>(name: &str) -> Option<T> {
    parsed(name, "a whole number", |value| value.parse().ok())
}

/// A variable that is on or off.
pub fn switch(name: &str) -> Option<bool> {
    parsed(name, "1 or 0", |value| match value.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    })
}

/// How long a peer may stay silent before it is given up.
pub fn peer_timeout() -> Duration {
    let seconds = |text: &str| text.parse().ok().filter(|seconds| (1..=86_400).contains(seconds));
    Duration::from_secs(
        parsed("SELVEDGE_PEER_TIMEOUT", "1 to 86400 seconds", seconds).unwrap_or(60),
    )
}

/// A variable that lists names, such as `FI_PROVIDER`. Commas or spaces part them, their letter case
/// does not matter, and a leading `^` makes them the names to leave out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct List {
    /// Whether the names are those to leave out.
    pub excludes: bool,
    /// In lower case.
    pub names: Vec<String>,
}

impl List {
    /// Reads a list as it was typed.
    pub fn new(text: &str) -> Self {
        // The layers of `tcp; ofi_rxm` are one name.
        let text = Vec::from_iter(text.split(';').map(str::trim)).join(";").to_lowercase();
        let words = text.split(|c: char| c == ',' || c.is_whitespace());
        let names = words.map(|word| word.trim_start_matches('^')).filter(|name| !name.is_empty());
        Self { excludes: text.starts_with('^'), names: names.map(String::from).collect() }
    }

    /// Whether the list lets through something for whose names `matches` holds. An empty one does.
    pub fn admits_by(&self, matches: impl Fn(&str) -> bool) -> bool {
        self.names.is_empty() || self.names.iter().any(|name| matches(name)) != self.excludes
    }

    /// Whether the list lets `name` through.
    pub fn admits(&self, name: &str) -> bool {
        self.admits_by(|listed| listed.eq_ignore_ascii_case(name))
    }

    /// The names that the list asks for.
    pub fn wanted(&self) -> &[String] {
        if self.excludes { &[] } else { &self.names }
    }
}

#[cfg(test)]
mod tests {
    use super::List;

    #[test]
    fn a_list_is_read_as_people_type_it() {
        let list = |excludes| List { excludes, names: vec!["shm".into(), "tcp;ofi_rxm".into()] };
        for typed in ["shm,tcp;ofi_rxm", " SHM , Tcp; ofi_rxm, ", "shm tcp;ofi_rxm\r\n"] {
            assert_eq!(List::new(typed), list(false), "{typed}");
            assert_eq!(List::new(&format!(" ^{typed}")), list(true), "{typed}");
        }
        assert_eq!(List::new("^shm,^tcp;ofi_rxm"), list(true));
        assert!(["", " , ", "^"].iter().all(|typed| List::new(typed).admits("shm")));
    }
}
