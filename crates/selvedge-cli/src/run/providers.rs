//! What `FI_PROVIDER` asks for.

use selvedge_process::settings::List;

use super::plan::Plan;
use super::vendor;

const VARIABLE: &str = "FI_PROVIDER";
const TRANSPORTS: &str = "SELVEDGE_TRANSPORTS";

/// Plug-ins of Intel MPI's own libfabric, for the networks that Selvedge drives itself.
const INTELS: [&str; 2] = ["mlx", "psm3"];

fn list(plan: &Plan, variable: &str) -> List {
    List::new(&plan.text(variable).unwrap_or_default())
}

pub fn listed(plan: &Plan) -> List {
    list(plan, VARIABLE)
}

/// Whether only a vendor's providers are asked for.
pub fn are_a_vendors(list: &List) -> bool {
    let is_a_vendors =
        |name: &String| vendor::PROVIDERS.contains(&&**name) || INTELS.contains(&&**name);
    !list.wanted().is_empty() && list.wanted().iter().all(is_a_vendors)
}

/// Whether an MPI's endpoints will reach their own host through shared memory.
pub fn have_shared_memory(plan: &Plan) -> bool {
    let providers = listed(plan);
    providers.wanted() == ["shm"]
        || providers.admits("selvedge") && list(plan, TRANSPORTS).admits("shm")
}

/// Intel MPI's guide has its users set these names, which would leave them with no provider.
pub fn replace_intels(plan: &mut Plan) {
    if plan.text(vendor::VARIABLE).is_some() {
        return;
    }
    for variable in [VARIABLE, "I_MPI_OFI_PROVIDER"] {
        let mut names = list(plan, variable).wanted().to_vec();
        let Some(intels) = names.iter_mut().find(|name| INTELS.contains(&name.as_str())) else {
            continue;
        };
        let name = std::mem::replace(intels, "selvedge".into());
        names.retain(|name| !INTELS.contains(&&**name));
        plan.suggest(variable, names.join(","));
        plan.say(format!(
            "{variable}={name} names a provider of another libfabric, so `selvedge` takes its place; \
             to keep it, set {} to that libfabric.so.1",
            vendor::VARIABLE
        ));
    }
}

/// Open MPI's btl refuses any provider with `ofi_rxm` in its name, and `verbs` has no other for it.
pub fn are_refused_by_btl(plan: &Plan) -> bool {
    let list = listed(plan);
    let is_refused = |name: &String| name == "verbs" || name.contains(";ofi_rxm");
    !list.admits("selvedge") && list.wanted().iter().any(is_refused)
}

/// The provider that the btl should use in place of those that it refuses, held to their transports.
pub fn for_btl(plan: &mut Plan, is_open_mpi: bool) -> Option<&'static str> {
    if !is_open_mpi || !are_refused_by_btl(plan) {
        return None;
    }
    let names = listed(plan).names;
    let has = |transport: &&str| names.iter().any(|name| name.split(';').next() == Some(transport));
    let transports = Vec::from_iter(["shm", "verbs", "tcp"].into_iter().filter(has));
    if plan.text(TRANSPORTS).is_none() {
        plan.suggest(TRANSPORTS, transports.join(","));
    }
    if let Some(interfaces) = plan.text("FI_VERBS_IFACE") {
        steer(plan, &interfaces);
    }
    plan.suggest(VARIABLE, format!("{},selvedge", names.join(",")));
    Some("selvedge")
}

/// Holds the `selvedge` provider to a list of interfaces, unless it has one. A storage client's
/// provider is left free.
pub fn steer(plan: &mut Plan, interfaces: &str) {
    let variables = ["FI_SELVEDGE_IFACE", "FI_TCP_IFACE"];
    if variables.iter().all(|variable| plan.text(variable).is_none()) {
        plan.suggest(variables[0], interfaces);
    }
}
