//! What a program would load: asks the dynamic loader, then reads the files that it names.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;

use super::{Finding, Status};
use crate::library::NAME;
use crate::loader::{self, Needed};
use crate::run::{self, Settings};

/// A symbol, with its version if it has one.
type Symbol = (String, Option<String>);

/// What one executable or library has to do with libfabric.
struct Object {
    path: PathBuf,
    links_libfabric: bool,
    /// `DT_RPATH`, which the loader searches before `LD_LIBRARY_PATH` unless there is a `DT_RUNPATH`.
    rpath: Option<String>,
    imports: BTreeSet<Symbol>,
    exports: BTreeSet<Symbol>,
    /// It has libfabric's code in it, exported or not.
    holds_libfabric: bool,
    mpi: Option<&'static str>,
}

impl Object {
    fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path)?;
        const NOT_ELF: &str =
            "it is not an ELF file; for a script, name its interpreter or its MPI library";
        let elf = Elf::parse(&bytes).ok().context(NOT_ELF)?;
        let string = |offset| elf.dynstrtab.get_at(offset).unwrap_or_default();
        let mut versions = std::collections::HashMap::new();
        for file in elf.verneed.iter().flat_map(|section| section.iter()) {
            versions.extend(file.iter().map(|needed| (needed.vna_other, string(needed.vna_name))));
        }
        let defined = elf.verdef.iter().flat_map(|section| section.iter());
        for version in defined.filter(|version| version.vd_ndx > 1) {
            let name = version.iter().next();
            versions.extend(name.map(|name| (version.vd_ndx, string(name.vda_name))));
        }

        let (mut imports, mut exports, mut mpi) = (BTreeSet::new(), BTreeSet::new(), None);
        for (index, symbol) in elf.dynsyms.iter().enumerate() {
            let (name, defined) = (string(symbol.st_name), symbol.st_shndx != 0);
            let version =
                elf.versym.as_ref().and_then(|table| versions.get(&table.get_at(index)?.version()));
            let is_fabrics = version.is_none_or(|version| version.starts_with("FABRIC_"));
            match name {
                "ompi_mpi_init" if defined => mpi = Some("Open MPI"),
                "MPII_Version_string" | "MPIR_Err_create_code" if defined => mpi = Some("MPICH"),
                "PMPI_Init" if defined => mpi = mpi.or(Some("an MPI")),
                _ if name.starts_with("fi_") && is_fabrics => {
                    let set = if defined { &mut exports } else { &mut imports };
                    set.insert((name.to_owned(), version.map(|version| version.to_string())));
                }
                _ => {}
            }
        }
        let private = |symbol: goblin::elf::Sym| {
            symbol.st_shndx != 0 && elf.strtab.get_at(symbol.st_name) == Some("fi_getinfo")
        };
        Ok(Self {
            path: path.canonicalize()?,
            links_libfabric: elf.libraries.contains(&NAME),
            rpath: (elf.runpaths.is_empty() && !elf.rpaths.is_empty())
                .then(|| elf.rpaths.join(":")),
            holds_libfabric: exports.iter().any(|(name, _)| name == "fi_getinfo")
                || elf.syms.iter().any(private),
            imports,
            exports,
            mpi,
        })
    }

    /// The components that Open MPI opens at run time, where it was not built as one library.
    fn plug_ins(&self) -> Vec<PathBuf> {
        let folders = ["openmpi", "openmpi3", "openmpi/lib/openmpi3"]
            .map(|folder| self.path.with_file_name(folder));
        let names = ["mca_mtl_ofi.so", "mca_btl_ofi.so"];
        let files = folders.iter().flat_map(|folder| names.map(|name| folder.join(name)));
        files.filter(|file| self.mpi == Some("Open MPI") && file.exists()).collect()
    }
}

/// The files that the loader maps for a program, itself included, and the libraries that it lacks.
#[derive(Default)]
struct Image {
    objects: Vec<Object>,
    missing: BTreeSet<String>,
}

impl Image {
    fn of(program: &Path, settings: &Settings) -> Result<Self> {
        let mut image = Self::default();
        image.add(program, settings)?;
        for plug_in in image.objects.iter().flat_map(Object::plug_ins).collect::<Vec<_>>() {
            image.add(&plug_in, settings)?;
        }
        Ok(image)
    }

    fn add(&mut self, file: &Path, settings: &Settings) -> Result<()> {
        let mut objects = vec![Object::read(file)?];
        for Needed { name, path } in loader::libraries(file, settings)? {
            match path {
                Some(path) => objects.extend(Object::read(&path)),
                None => drop(self.missing.insert(name)),
            }
        }
        for object in objects {
            if !self.objects.iter().any(|known| known.path == object.path) {
                self.objects.push(object);
            }
        }
        Ok(())
    }

    fn copies(&self) -> Vec<&Path> {
        let holders = self.objects.iter().filter(|object| object.holds_libfabric);
        holders.map(|object| &*object.path).collect()
    }
}

fn listed(paths: &[&Path]) -> String {
    Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(" and ")
}

pub fn check(program: &OsStr, library: &Path) -> Vec<Finding> {
    let detail = |error| format!("cannot examine {}: {error:#}", program.display());
    examine(program, library)
        .unwrap_or_else(|error| vec![Status::Broken.of("program", detail(error))])
}

fn examine(word: &OsStr, library: &Path) -> Result<Vec<Finding>> {
    let program = loader::find_file(word).context("there is no such file")?;
    ensure!(program.is_file(), "it is not a file");
    let settings = run::loader_settings(library)?;
    let ours = Object::read(&crate::library::plain_path(library, NAME)?)?;
    let (alone, under_run) =
        (Image::of(&program, &Settings::new())?, Image::of(&program, &settings)?);
    let mut findings = vec![Status::Ok.of("program", program.display().to_string())];

    for name in &under_run.missing {
        let finding = Status::Broken.of("libraries", format!("{name} is not found"));
        findings.push(finding.advise("Load its module, or add its folder to LD_LIBRARY_PATH."));
    }
    let mpi = alone.objects.iter().find_map(|object| Some((object.mpi?, object.path.display())));
    findings.push(match &mpi {
        Some((kind, path)) => Status::Ok.of("MPI", format!("{kind}, {path}")),
        None => Status::Note.of("MPI", "none is linked"),
    });

    let users: Vec<_> = under_run.objects.iter().filter(|object| object.links_libfabric).collect();
    let copies = alone.copies();
    let by_itself = if copies.is_empty() { "none".into() } else { listed(&copies) };
    let (with_us, builds) = (listed(&under_run.copies()), [run::OPEN_MPI_BUILD, run::MPICH_BUILD]);
    let detail = format!("by itself: {by_itself}\nunder `selvedge run`: {with_us}");
    findings.push(match (users.is_empty() && copies.is_empty(), mpi) {
        (false, _) => Status::Ok.of("libfabric", detail),
        (true, Some(_)) => Status::Warning
            .of("libfabric", "this MPI does not link libfabric, so Selvedge would carry nothing")
            .advise(format!("Use a build with it: {}.", builds.join(", or "))),
        (true, None) => Status::Note.of(
            "libfabric",
            "none is linked; one opened at run time as libfabric.so.1 would be Selvedge",
        ),
    });
    if !users.is_empty() {
        findings.push(search_path(&program, &ours, &settings["LD_LIBRARY_PATH"])?);
        findings.push(symbols(&users, &ours));
    }

    let others: Vec<_> = under_run.copies().into_iter().filter(|path| *path != ours.path).collect();
    let meeting =
        format!("two copies would meet: Selvedge, and the libfabric in {}", listed(&others));
    findings.push(match others.is_empty() {
        true => Status::Ok.of("copies", "Selvedge would be the only libfabric in the process"),
        false => Status::Broken
            .of("copies", meeting)
            .advise("Link that against a shared libfabric.so.1, or take it out of LD_PRELOAD."),
    });
    Ok(findings)
}

/// Whether `LD_LIBRARY_PATH` alone, as a module file sets it, would load Selvedge.
fn search_path(program: &Path, ours: &Object, folders: &OsString) -> Result<Finding> {
    const CHECK: &str = "RPATH";
    let settings =
        [("LD_LIBRARY_PATH".into(), folders.clone()), ("LD_PRELOAD".into(), OsString::new())];
    let image = Image::of(program, &settings.into())?;
    let winner = image.copies().into_iter().find(|path| *path != ours.path);
    let mut suspects: Vec<_> =
        image.objects.iter().filter(|object| object.rpath.is_some()).collect();
    suspects.sort_by_key(|object| !object.links_libfabric);
    Ok(match (winner, suspects.first()) {
        (Some(winner), Some(Object { path, rpath: Some(rpath), .. }))
            if !image.copies().contains(&&*ours.path) =>
        {
            let (path, winner) = (path.display(), winner.display());
            let detail = format!(
                "the RPATH of {path} ({rpath}) defeats LD_LIBRARY_PATH, and loads {winner}"
            );
            Status::Warning
                .of(CHECK, detail)
                .advise("Start it with `selvedge run`, which preloads the library.")
        }
        _ => Status::Ok.of(CHECK, "none stands in the way of LD_LIBRARY_PATH"),
    })
}

fn symbols(users: &[&Object], ours: &Object) -> Finding {
    const CHECK: &str = "symbol versions";
    let needed: BTreeSet<_> = users.iter().flat_map(|object| &object.imports).collect();
    // An import without a version may belong to any library.
    let versioned =
        needed.iter().copied().filter_map(|symbol| Some((symbol, symbol.1.as_deref()?)));
    let lacking = versioned.clone().filter(|(symbol, _)| !ours.exports.contains(symbol));
    let lacking: Vec<_> = lacking.map(|((name, _), version)| format!("{name}@{version}")).collect();
    if lacking.is_empty() {
        let versions: BTreeSet<_> = versioned.map(|(_, version)| version).collect();
        return Status::Ok
            .of(CHECK, format!("all present ({})", Vec::from_iter(versions).join(", ")));
    }
    Status::Broken
        .of(CHECK, format!("missing from Selvedge: {}", lacking.join(", ")))
        .advise("Update Selvedge, or build the program against libfabric 2.6 or older.")
}
