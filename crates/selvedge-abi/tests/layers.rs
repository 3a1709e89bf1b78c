//! Each module imports only those that `lib.rs` lists before it.

use std::fs;
use std::path::Path;

/// All the text of a module that is a file or a folder.
fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

/// The modules that `crate::a::…` or `crate::{a, b::…}` names, given what follows `crate::`.
fn named(rest: &str) -> Vec<&str> {
    let items = rest.strip_prefix('{').map(|list| list.split(';').next().unwrap().split(','));
    let items = items.map_or(vec![rest], Iterator::collect);
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    items.iter().filter_map(|item| item.trim().split(|letter| !is_in_name(letter)).next()).collect()
}

#[test]
fn imports_run_downward() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = source(&folder.join("lib"));
    let declared = root.lines().map(|line| line.trim_start_matches("pub "));
    let modules: Vec<_> =
        declared.filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    assert_eq!((modules.first(), modules.last()), (Some(&"boundary"), Some(&"plugin")));
    for (place, module) in modules.iter().enumerate() {
        for import in source(&folder.join(module)).split("crate::").skip(1).flat_map(named) {
            assert!(!modules[place + 1..].contains(&import), "{module} imports {import}");
        }
    }
}
