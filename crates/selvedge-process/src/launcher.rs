//! What a job's launcher has told a process about its place.

/// The variables for a rank, the number of ranks and the job's name. An MPI's own launcher comes before the
/// batch system, whose numbers under it are those of its daemons.
const LAUNCHERS: [(&str, &str, &[&str]); 6] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", &["PMIX_NAMESPACE"]),
    ("PMI_RANK", "PMI_SIZE", &["SLURM_JOB_ID"]),
    ("PALS_RANKID", "PALS_SIZE", &["PALS_APID"]),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", &["FLUX_JOB_ID"]),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS", &["PMIX_NAMESPACE"]),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub rank: u32,
    pub size: Option<u32>,
    /// The same for all ranks of a job. It is empty if the launcher gives none.
    pub job: String,
}

impl Placement {
    /// This process's.
    pub fn current() -> Option<Self> {
        Self::from_variables(crate::settings::text)
    }

    /// That of the process whose environment `get` reads.
    pub fn from_variables(get: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| get(name)?.parse().ok();
        LAUNCHERS.into_iter().find_map(|(rank, size, job)| {
            let (rank, size) = (number(rank)?, number(size));
            // Slurm also calls a batch script rank 0, though it is part of no step.
            if size.is_none() && job.contains(&"SLURM_STEP_ID") {
                return None;
            }
            let job = Vec::from_iter(job.iter().filter_map(|name| get(name))).join(".");
            Some(Self { rank, size, job })
        })
    }
}

/// The host's name.
pub fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// How many CPUs it has, whichever of them this process is bound to.
pub fn host_cpus() -> usize {
    // SAFETY: it only reads a setting.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize
}

#[cfg(test)]
mod tests {
    use super::Placement;

    fn placement(variables: &str) -> Option<(u32, Option<u32>, String)> {
        let get = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Placement::from_variables(get).map(|it| (it.rank, it.size, it.job))
    }

    #[test]
    fn the_nearest_launcher_is_believed() {
        let batch = "SLURM_PROCID=1 SLURM_JOB_ID=77";
        let step = format!("{batch} SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=2");
        assert_eq!(placement(batch), None);
        assert_eq!(placement(&step), Some((1, Some(2), "77.3".into())));
        assert_eq!(
            placement(&format!("{step} PMI_RANK=5 PMI_SIZE=8")),
            Some((5, Some(8), "77".into()))
        );
        assert_eq!(placement("PMI_RANK=five"), None);
    }
}
