//! Compares every declaration with libfabric's own headers.
//!
//! `libfabric-2.6.txt` holds what a C compiler measured in the 2.6.0 headers, on 64-bit Linux. To
//! measure again after adding a declaration, name a folder that holds that release's `rdma/`:
//! `LIBFABRIC_INCLUDE=… cargo test -p selvedge-ffi -- --ignored`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use selvedge_ffi::{Fact, Layout, facts};

/// C expressions and their values.
type Table = BTreeMap<String, u64>;

const HEADERS: &str = "fabric fi_atomic fi_cm fi_collective fi_ext fi_rma fi_tagged fi_trigger";
const MEASURED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/libfabric-2.6.txt");
/// What differs in `FABRIC_1.10`, as measured in libfabric's main branch at af8ddbe92.
const NEXT: &str = "\
sizeof(struct fi_ep_attr) = 104
offsetof(struct fi_ep_attr, xpu_ctx) = 96
sizeof(struct fi_domain_attr) = 232
offsetof(struct fi_domain_attr, max_xpu_ctx_cnt) = 224";

fn declared() -> Table {
    let entry = |fact| match fact {
        Fact::Value(name, value) => (name.to_owned(), value),
        Fact::Size(name, size) => (format!("sizeof(struct {name})"), size as u64),
        Fact::Offset(name, field, offset) => {
            (format!("offsetof(struct {name}, {})", field.trim_start_matches("r#")), offset as u64)
        }
    };
    facts().map(entry).collect()
}

fn parse(text: &str) -> Table {
    let entry = |line: &str| {
        let (expression, value) = line.split_once(" = ").expect("a line is `expression = value`");
        (expression.to_owned(), value.parse().expect("a value is a number"))
    };
    text.lines().map(entry).collect()
}

/// Builds a program that prints the expressions, with expression `n` on line `n + 1`.
fn compile(expressions: &[String], include: &str, program: &Path) -> Output {
    let mut source = String::from("#include <stdio.h>\n");
    source.extend(HEADERS.split(' ').map(|header| format!("#include <rdma/{header}.h>\n")));
    source.push_str("int main(void) {\n#line 1 \"facts\"\n");
    for expression in expressions {
        source +=
            &format!("printf(\"{expression} = %llu\\n\", (unsigned long long) ({expression}));\n");
    }
    let file = program.with_extension("c");
    fs::write(&file, source + "}\n").unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-w", "-I", include, "-o"]).arg(program).arg(file).output().unwrap()
}

/// Prints every declared expression that the headers in `include` know.
fn measure(include: &str, name: &str) -> String {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let all: Vec<String> = declared().into_keys().collect();
    let complaints = String::from_utf8(compile(&all, include, &program).stderr).unwrap();
    let unknown: BTreeSet<usize> = complaints
        .lines()
        .filter_map(|line| line.strip_prefix("facts:")?.split(':').next()?.parse().ok())
        .collect();
    let known = (1..).zip(all).filter(|(line, _)| !unknown.contains(line));
    let built = compile(&known.map(|(_, text)| text).collect::<Vec<_>>(), include, &program);
    let errors = String::from_utf8_lossy(&built.stderr);
    assert!(built.status.success(), "is libfabric-dev installed?\n{errors}");
    String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap()
}

#[test]
fn declarations_match_libfabric_2_6_and_the_next_abi() {
    let mut measured = parse(&fs::read_to_string(MEASURED).unwrap());
    assert_eq!(measured["sizeof(struct fi_ep_attr)"], Layout::ABI_1_9.endpoint as u64);
    assert_eq!(measured["sizeof(struct fi_domain_attr)"], Layout::ABI_1_9.domain as u64);
    measured.extend(parse(NEXT));
    for (expression, value) in declared() {
        assert_eq!(measured.get(&expression), Some(&value), "{expression}");
    }
}

#[test]
fn declarations_match_the_installed_headers() {
    let (ours, installed) = (declared(), parse(&measure("/usr/include", "installed")));
    assert!(installed.len() * 10 > ours.len() * 9, "only {} facts compiled", installed.len());
    for (expression, value) in &installed {
        if expression.starts_with("sizeof") {
            assert!(ours[expression] >= *value, "{expression} can only have grown");
        } else {
            assert_eq!(ours[expression], *value, "{expression}");
        }
    }
    let domain = installed["sizeof(struct fi_domain_attr)"] as usize;
    let layouts =
        [Layout::ABI_1_3, Layout::ABI_1_7, Layout::ABI_1_8, Layout::ABI_1_9, Layout::ABI_1_10];
    assert!(layouts.iter().any(|layout| layout.domain == domain));
}

#[test]
#[ignore = "rewrites the table, from headers that the repository does not hold"]
fn measure_libfabric_2_6() {
    let include = env::var("LIBFABRIC_INCLUDE").expect("LIBFABRIC_INCLUDE names the headers");
    let measured = measure(&include, "release");
    let known = parse(&measured).into_keys().chain(parse(NEXT).into_keys());
    assert_eq!(
        known.collect::<BTreeSet<_>>().len(),
        declared().len(),
        "the headers lack some declarations"
    );
    fs::write(MEASURED, measured).unwrap();
}
