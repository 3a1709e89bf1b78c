//! The settings that put Open MPI's traffic on Selvedge and leave its behaviour alone.
//!
//! Open MPI has two ways to libfabric. The `cm` layer with the `ofi` mtl uses tagged messages, but has
//! faults of its own in matched probes, cancelling and fault tolerance. So a job keeps the `ob1` layer,
//! and the `ofi` btl takes the place of Open MPI's TCP transport.

use std::collections::BTreeMap;
use std::ffi::OsString;

use selvedge_process::launcher::{self, Placement};
use selvedge_process::settings::List;

use super::job::{Job, Mpi};
use super::ompi_info::{self, Answer};
use super::plan::Plan;
use super::{providers, quoted};

pub const BUILD: &str = "Open MPI 4.1 or later, configured --with-ofi";

/// Without these a job stops if libfabric is unusable, and has no port that a stranger can use.
const OTHER_BTLS: &str = "tcp,uct,openib,usnic";

/// The launcher's options that set a parameter.
pub const OPTIONS: [&str; 8] =
    ["--mca", "-mca", "--gmca", "-gmca", "--omca", "--gomca", "--prtemca", "-prtemca"];

/// Open MPI's parameters, as the user chose them and as we add to them.
struct Parameters<'a> {
    plan: &'a mut Plan,
    on_command_line: BTreeMap<String, String>,
    /// `None` for an Open MPI that a script has yet to load. Its ranks will ask it.
    answer: Option<Answer>,
}

/// Gives the agent that the user's files have Open MPI 4 start ranks through.
pub fn configure(job: &Job, plan: &mut Plan) -> Option<String> {
    let answer = match &job.mpi {
        Some(Mpi::Open(tool)) => ompi_info::ask(tool, plan),
        _ => None,
    };
    let is_certain = job.is_mpi && answer.is_some();
    let mut parameters = Parameters { plan, on_command_line: given(&job.words), answer };
    if let Err(reason) = parameters.choose(is_certain) {
        // Left alone, Open MPI takes the `cm` layer as soon as it finds the `selvedge` provider.
        if parameters.chosen("pml").is_none_or(|list| List::new(&list).wanted() != ["cm"]) {
            parameters.suggest("mtl", "^ofi");
        }
        if is_certain {
            parameters.plan.say(format!("this job's messages will not use Selvedge: {reason}"));
        }
    } else {
        parameters.describe_buffers();
    }
    parameters.answer?.chosen.remove("orte_fork_agent")
}

/// The parameters on a launcher's command line.
fn given(words: &[OsString]) -> BTreeMap<String, String> {
    let options = words.windows(3).filter(|three| OPTIONS.iter().any(|option| three[0] == *option));
    let text = |word: &OsString| word.to_string_lossy().into_owned();
    options.map(|three| (text(&three[1]), text(&three[2]))).collect()
}

impl Parameters<'_> {
    fn chosen(&self, name: &str) -> Option<String> {
        let in_files = || self.answer.as_ref()?.chosen.get(name).cloned();
        let variable =
            || Some(self.plan.get(&format!("OMPI_MCA_{name}"))?.to_string_lossy().into());
        self.on_command_line.get(name).cloned().or_else(variable).or_else(in_files)
    }

    /// False if the version is not known.
    fn is_at_least(&self, version: [u32; 3]) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.version >= version)
    }

    fn list(&self, name: &str) -> List {
        List::new(&self.chosen(name).unwrap_or_default())
    }

    fn set(&mut self, name: &str, value: &str) {
        self.plan.suggest(&format!("OMPI_MCA_{name}"), value);
    }

    fn suggest(&mut self, name: &str, value: &str) {
        if self.chosen(name).is_none() {
            self.set(name, value);
        }
    }

    /// Fails, and names the user's setting, unless `holds`.
    fn require(&self, name: &str, holds: bool) -> Result<(), String> {
        let value = quoted(self.chosen(name).unwrap_or_default());
        if holds { Ok(()) } else { Err(format!("Open MPI's setting {name}={value} rules it out")) }
    }

    fn require_component(&self, framework: &str) -> Result<(), String> {
        let has_ofi = |answer: &Answer| answer.has_ofi.iter().any(|has| has == framework);
        if !self.answer.as_ref().is_none_or(has_ofi) {
            let lack = format!("this Open MPI has no ofi {framework} for libfabric");
            return Err(format!("{lack}; it takes {BUILD}"));
        }
        self.require(framework, self.list(framework).admits("ofi"))
    }

    /// The error says why Selvedge will carry nothing.
    fn choose(&mut self, is_certain: bool) -> Result<(), String> {
        let (pml, mtl) = (self.list("pml"), self.list("mtl"));
        let is_on = |value: String| !["0", "f", "false", "no", "disabled", ""].contains(&&*value);
        if self.chosen("mpi_ft_enable").is_some_and(is_on) {
            self.exclude_btls("ofi,uct,openib,usnic");
            let reason = "fault tolerance is on, and Open MPI's ofi btl exits when a peer dies";
            return Err(reason.into());
        }
        // A vendor's provider is passed through, and is made for the tagged path.
        let asks_for_tags = !mtl.wanted().is_empty() || self.asks_for_vendor();
        if pml.admits("ob1") && !(asks_for_tags && pml.admits("cm")) {
            self.take_btl(is_certain)
        } else {
            self.require("pml", pml.admits("cm"))?;
            self.take_mtl()
        }
    }

    fn take_btl(&mut self, is_certain: bool) -> Result<(), String> {
        self.require_component("btl")?;
        self.require("btl_ofi_mode", self.chosen("btl_ofi_mode").is_none_or(|mode| mode != "0"))?;
        // This narrows any list of the user's, in which `cm` or `ucx` would win.
        if self.list("pml").wanted() != ["ob1"] {
            self.set("pml", "ob1");
        }
        self.exclude_btls(OTHER_BTLS);
        self.choose_windows();
        // Mode 1 is messages, and mode 2 adds RMA, which windows then use too. Up to 4.1.4 those hang if
        // they are dynamic, and go wrong if the hosts have unequal numbers of ranks.
        let has_windows = self.is_at_least([4, 1, 5]);
        let is_known = self.answer.as_ref().is_some_and(|it| it.version[0] == 4 && !it.is_debug);
        let lacks_atomics = !has_windows && is_known && self.chosen("btl_ofi_mode").is_none();
        if lacks_atomics {
            // The library takes them away. Open MPI ignores its own parameter for that, with a warning.
            self.plan.suggest("OMPI_SELVEDGE_BTL_ATOMICS", "0");
        }
        self.suggest("btl_ofi_mode", if has_windows || lacks_atomics { "2" } else { "1" });
        if lacks_atomics || self.chosen("btl_ofi_mode").is_some_and(|mode| mode == "1") {
            // Without RMA a long message goes in pieces, and by default only three at a time.
            self.suggest("pml_ob1_send_pipeline_depth", if is_known { "8" } else { "64" });
            // Windows between hosts go as messages. With more receives than one, a compare-and-swap
            // starts the next request while it waits for this btl, and they wait for each other.
            self.suggest("osc_pt2pt_receive_count", "1");
        } else {
            self.tune_rma();
            // On one host Open MPI is the faster for short messages, and Selvedge for long ones.
            // Version 4 has no `smsc`, and lets the two take turns.
            if providers::have_shared_memory(self.plan) && self.is_rank_with_own_cpu() {
                self.suggest("pml_ob1_use_all_rdma", "1");
                self.suggest("smsc", "^cma");
            }
        }
        let provider = providers::for_btl(self.plan, is_certain);
        self.admit(&provider.map_or_else(|| providers::listed(self.plan), List::new));
        // These are set where only some interfaces reach the other hosts.
        for (name, sign) in [("btl_tcp_if_include", ""), ("btl_tcp_if_exclude", "^")] {
            if !self.list(name).names.is_empty() {
                let interfaces = format!("{sign}{}", self.list(name).names.join(","));
                providers::steer(self.plan, &interfaces);
            }
        }
        Ok(())
    }

    /// Where ranks take turns, Open MPI's receiver copies a long message at once, and ours would wait for the
    /// sender's turn. Only a rank can tell, and all of a host's agree.
    fn is_rank_with_own_cpu(&self) -> bool {
        let neighbours =
            self.plan.text("OMPI_COMM_WORLD_LOCAL_SIZE").and_then(|it| it.parse().ok());
        Placement::from_variables(|name| self.plan.text(name)).is_some()
            && neighbours.is_none_or(|ranks: usize| ranks <= launcher::host_cpus())
    }

    fn take_mtl(&mut self) -> Result<(), String> {
        self.require_component("mtl")?;
        self.suggest("pml", "cm");
        self.suggest("mtl", "ofi");
        // One-sided calls go through a btl, which must be `tcp` if `ofi` cannot use the provider.
        let needs_tcp = self.asks_for_vendor() || providers::are_refused_by_btl(self.plan);
        self.exclude_btls(if needs_tcp { "uct,openib,usnic" } else { OTHER_BTLS });
        self.choose_windows();
        self.tune_rma();
        self.admit(&providers::listed(self.plan));
        Ok(())
    }

    fn asks_for_vendor(&self) -> bool {
        let included = |part| self.list(&format!("{part}_ofi_provider_include"));
        let lists = [providers::listed(self.plan), included("opal_common"), included("mtl")];
        lists.iter().any(providers::are_a_vendors)
    }

    /// Adds to any that the user leaves out. A list of those to use is kept as it is.
    fn exclude_btls(&mut self, btls: &str) {
        let mut list = self.list("btl");
        if list.wanted().is_empty() {
            list.names.retain(|name| !btls.split(',').any(|btl| btl == name));
            list.names.push(btls.into());
            self.set("btl", &format!("^{}", list.names.join(",")));
        }
    }

    fn choose_windows(&mut self) {
        self.suggest("osc", "^ucx");
        // Below that of the shared-memory component. Version 4.1 otherwise uses a btl for a window that
        // it allocated on one host, and crashes in compare-and-swap.
        self.suggest("osc_rdma_priority", "90");
    }

    /// When ranks connect between hosts, version 5's launcher reads their addresses out of step, and
    /// with libfabric's that kills it. If its buffers name each value's type, it stops at the first.
    fn describe_buffers(&mut self) {
        const PARAMETER: &str = "bfrops_base_default_type";
        let variable = format!("PMIX_MCA_{PARAMETER}");
        let is_chosen = self.chosen(PARAMETER).is_some() || self.plan.get(&variable).is_some();
        // A rank takes the format from its launcher.
        if self.is_at_least([5, 0, 0]) && !is_chosen && self.plan.get("PMIX_RANK").is_none() {
            self.plan.suggest(&variable, "2");
        }
    }

    /// For windows that go through the btl.
    fn tune_rma(&mut self) {
        // Version 4 hands the btl operations such as MPI_MAX, and the btl then exits.
        if !self.is_at_least([5, 0, 0]) {
            self.suggest("osc_rdma_acc_use_amo", "0");
        }
        // A passive target computes, and does not call MPI. A vendor's provider may have no such mode.
        if !self.asks_for_vendor() {
            self.suggest("btl_ofi_progress_mode", "auto");
        }
    }

    /// Open MPI refuses `tcp` and `shm` unless they are on its own list, which takes no spaces.
    fn admit(&mut self, providers: &List) {
        let is_set = |part, way| self.chosen(&format!("{part}_ofi_provider_{way}clude")).is_some();
        let has_filter = |part| is_set(part, "in") || is_set(part, "ex");
        if !["opal_common", "mtl", "btl"].into_iter().any(has_filter) && !providers.names.is_empty()
        {
            let way = if providers.excludes { "exclude" } else { "include" };
            self.set(&format!("opal_common_ofi_provider_{way}"), &providers.names.join(","));
        }
    }
}
