//! Works out from a command which MPI it will run on.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use super::Settings;
use crate::loader::{self, Needed, find_program};

/// The launchers and daemons of both MPIs, without an ending such as `.openmpi`.
const LAUNCHERS: &str = "mpirun mpiexec orterun oshrun orted prterun prte prted hydra_pmi_proxy";

/// How much of a script is searched for the programs that it starts.
const SCRIPT_BYTES: u64 = 64 << 10;

pub enum Mpi {
    /// With its `ompi_info`.
    Open(PathBuf),
    /// MPICH or a derivative, with its library.
    Mpich(PathBuf),
}

pub struct Job {
    pub words: Vec<OsString>,
    pub mpi: Option<Mpi>,
    /// False if `mpi` is only the one on the `PATH`, and the command may have no use for it.
    pub is_mpi: bool,
    /// The libfabric that it would load without Selvedge.
    pub libfabric: Option<PathBuf>,
}

impl Job {
    /// `unloaded` makes the loader leave Selvedge out.
    pub fn examine(command: &[OsString], unloaded: &Settings) -> Self {
        let files = files_named(command);
        let linked = |file: &Path| loader::libraries(file, unloaded).unwrap_or_default();
        let programs = files.iter().rev().filter(|file| starts_with(file, b"\x7fELF"));
        let (mut mpi, mut libfabric) = (None, None);
        for libraries in programs.filter(|file| !is_launcher(file)).map(|file| linked(file)) {
            libfabric = libfabric.or_else(|| loader::libfabric_among(&libraries));
            mpi = Mpi::among(&libraries);
            if mpi.is_some() {
                break;
            }
        }
        let of_launcher = |launcher: &Path| {
            // Debian keeps both MPIs' tools in one folder.
            let is_hydra = launcher.file_name().is_some_and(|name| {
                ["hydra", "gforker", "mpich"].iter().any(|of| name.to_string_lossy().contains(of))
            });
            let beside = |name| Some(launcher.with_file_name(name)).filter(|tool| tool.is_file());
            let open = beside("ompi_info").filter(|_| !is_hydra).map(Mpi::Open);
            open.or_else(|| Mpi::among(&linked(&beside("mpichversion")?)))
        };
        let parent = fs::read_link(format!("/proc/{}/exe", parent_id())).ok();
        let mut launchers = files.iter().chain(&parent).filter(|file| is_launcher(file));
        let mpi = mpi.or_else(|| launchers.find_map(|launcher| of_launcher(launcher)));
        let is_srun = |word: &OsString| Path::new(word).ends_with("srun");
        let is_rank = ["PMIX_RANK", "PMI_RANK"].iter().any(|name| std::env::var_os(name).is_some());
        Self {
            words: command.into(),
            is_mpi: mpi.is_some() || is_rank || command.iter().any(is_srun),
            mpi: mpi.or_else(|| of_launcher(&find_program("mpiexec".as_ref())?)),
            libfabric: libfabric.or_else(|| loader::default_libfabric(unloaded)),
        }
    }
}

impl Mpi {
    fn among(libraries: &[Needed]) -> Option<Self> {
        let path = |is_wanted: fn(&str) -> bool| {
            libraries.iter().find(|library| is_wanted(&library.name))?.path.clone()
        };
        if let Some(library) = path(|name| name.starts_with("libopen-pal")) {
            let tools = library.ancestors().skip(2).take(3).map(|top| top.join("bin/ompi_info"));
            return tools.filter_map(|tool| tool.canonicalize().ok()).next().map(Self::Open);
        }
        let is_mpich = |name: &str| {
            let stem = name.split('.').next().unwrap_or_default();
            // Cray's are named for a compiler, such as libmpi_gnu_123.
            ["libmpi", "libmpich"].contains(&stem) || stem.starts_with("libmpi_")
        };
        path(is_mpich)?.canonicalize().ok().map(Self::Mpich)
    }
}

pub fn is_launcher(file: &Path) -> bool {
    file.file_stem().is_some_and(|stem| LAUNCHERS.split(' ').any(|known| stem == known))
}

/// The executables that a command names, with those named in its scripts and in `sh -c` arguments.
fn files_named(command: &[OsString]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for word in command {
        let file = loader::find_file(word);
        let text = match &file {
            Some(file) if starts_with(file, b"#!") => beginning(file, SCRIPT_BYTES),
            Some(_) => Vec::new(),
            None => word.as_encoded_bytes().into(),
        };
        let text = String::from_utf8_lossy(&text);
        let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let words =
            lines.flat_map(|line| line.split([' ', '\t', ';', '&', '|', '(', ')', '"', '\'']));
        let inner = words.filter(|word| word.contains('/') || is_launcher(word.as_ref()));
        for file in file.into_iter().chain(inner.filter_map(|word| find_program(word.as_ref()))) {
            if is_executable(&file) && !files.contains(&file) {
                files.push(file);
            }
        }
    }
    files
}

pub fn is_executable(file: &Path) -> bool {
    file.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

fn starts_with(file: &Path, magic: &[u8]) -> bool {
    beginning(file, magic.len() as u64) == magic
}

/// Only a plain file is read: an argument may name a pipe that holds the program's input.
fn beginning(file: &Path, most: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    if file.is_file() {
        let _ = File::open(file).and_then(|file| file.take(most).read_to_end(&mut bytes));
    }
    bytes
}
