//! Mistakes that the compiler refuses. The first line of each program names its one error.
//!
//! They are compiled against the library that Cargo has built. `trybuild` would check every dependency again.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

#[test]
fn misuse_does_not_compile() {
    let built = std::env::current_exe().unwrap().parent().unwrap().to_owned();
    let library = files(&built)
        .filter(|path| path.extension().is_some_and(|it| it == "rlib"))
        .filter(|path| path.file_name().unwrap().as_encoded_bytes().starts_with(b"libselvedge-"))
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .unwrap();
    let programs: Vec<_> = files(Path::new("tests/misuse")).collect();
    assert!(!programs.is_empty());
    for program in programs {
        let output = Command::new("rustc")
            .args(["--edition=2024", "--emit=metadata", "--out-dir", env!("CARGO_TARGET_TMPDIR")])
            .arg(format!("-Ldependency={}", built.display()))
            .arg(format!("--extern=selvedge={}", library.display()))
            .arg(&program)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        let heads = said.lines().filter_map(|line| line.split(':').next());
        let errors: Vec<_> = heads.filter(|head| head.starts_with("error[")).collect();
        let source = fs::read_to_string(&program).unwrap();
        let expected = source.lines().next().unwrap().trim_start_matches("// ");
        assert_eq!(errors, [expected], "{}:\n{said}", program.display());
    }
}
