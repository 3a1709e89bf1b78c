//! Environment variables. They are read when an object opens, so nothing is cached across a fork.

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
