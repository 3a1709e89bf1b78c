//! Every input that is kept, through its target. The seeds among them show that each target still runs.

#[test]
fn no_kept_input_breaks_anything() {
    let mut replayed = 0;
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/findings")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        println!("{name}");
        selvedge_fuzz::target(name.split('-').next().unwrap()).unwrap()(
            &std::fs::read(&path).unwrap(),
        );
        replayed += 1;
    }
    assert!(replayed >= 4);
}
