//! `selvedge doctor` between hosts.
//!
//! One process leads. The others call it over TCP and hand in a [`Card`]; each gets all the cards, tries every
//! other host with a real endpoint, and hands in its [`Trial`]s. The leader judges them.

mod meeting;
mod trial;
mod verdict;

use std::path::Path;

use anyhow::{Context, Result};
use meeting::Meeting;
use selvedge_process::launcher::Placement;
use selvedge_process::settings;
use trial::{Card, Prober, Trial};

use super::{Finding, Status};

#[derive(clap::Args)]
#[group(id = "hosts", multiple = false, conflicts_with = "program")]
pub struct Arguments {
    /// Check this host and the one that calls with --connect
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = crate::control::PORT)]
    listen: Option<String>,
    /// Check this host and one that listens
    #[arg(long, value_name = "HOST[:PORT]")]
    connect: Option<String>,
    /// Under a launcher, check each pair of its hosts. They meet at HOST, which is any one of them; Slurm's
    /// first if none is given
    #[arg(long, value_name = "HOST[:PORT]", num_args = 0..=1, default_missing_value = "")]
    meet: Option<String>,
}

/// The first host of a list such as `node[07-09,12],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((before, after)) =
        rest.split_once('[').filter(|(before, _)| !before.contains(','))
    {
        let (range, after) = after.split_once(']').unwrap_or((after, ""));
        host = host + before + range.split([',', '-']).next().unwrap_or_default();
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}

/// The findings that this process is to print, if any. Under a launcher only the leader has them.
type Outcome = Option<Vec<Finding>>;

impl Arguments {
    pub fn are_given(&self) -> bool {
        self.listen.is_some() || self.connect.is_some() || self.meet.is_some()
    }

    fn gather(&self, card: &Card) -> Result<Result<Meeting, Finding>> {
        let Some(host) = &self.meet else {
            return match &self.connect {
                Some(host) => Ok(Meeting::join(host, card)),
                None => {
                    Meeting::await_one(self.listen.as_deref().unwrap_or_default(), card).map(Ok)
                }
            };
        };
        let size = Placement::current().and_then(|it| it.size).filter(|&size| size > 1);
        let size = size.context("--meet needs a launcher with two tasks or more; without one, use --listen and --connect")?;
        let slurms = || settings::text("SLURM_STEP_NODELIST").map(|list| first_host(&list));
        let host = Some(host.clone()).filter(|host| !host.is_empty()).or_else(slurms);
        Meeting::at(
            &host.context("give --meet the name of one of the job's hosts")?,
            size as usize,
            card,
        )
    }

    pub(super) fn check(&self, library: &Path) -> Result<Outcome> {
        trial::with_prober(library, |prober| match self.gather(&prober.card)? {
            Err(finding) => Ok(Some(vec![finding])),
            Ok(meeting) => {
                let is_silent = self.meet.is_some() && !meeting.leads();
                Ok(Some(hold(meeting, prober)?).filter(|_| !is_silent))
            }
        })
    }
}

fn hold(mut meeting: Meeting, prober: &mut Prober<'_>) -> Result<Vec<Finding>> {
    let others = verdict::participants(&meeting.cards);
    let others =
        others.iter().filter(|&&other| other != meeting.own && others.contains(&meeting.own));
    let trials = prober.try_all(&meeting.cards, &Vec::from_iter(others.copied()));
    prober.serve_while(move || {
        let (cards, absent) = (meeting.cards.clone(), meeting.absent);
        meeting.conclude(trials, |trials: &[Option<Vec<Trial>>]| {
            let detail =
                format!("{absent} of the launcher's tasks did not reach {}", cards[0].host);
            let absence = Status::Broken.of("meeting", detail).advise("Each of those says why.");
            (absent > 0)
                .then_some(absence)
                .into_iter()
                .chain(verdict::judge(&cards, trials))
                .collect()
        })
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn slurms_first_host_is_found() {
        let lists = ["a", "a,b[1-2]", "node[07-09,12],login", "r[1,3]n[01-04]-ib,x"];
        assert_eq!(lists.map(super::first_host), ["a", "a", "node07", "r1n01-ib"]);
    }
}
