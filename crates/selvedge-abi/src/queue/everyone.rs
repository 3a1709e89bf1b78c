//! All the endpoints of a domain as one driver. A counter that is bound only to a region can be
//! moved by a write that arrives at any of them, so reading it must drive them all.

use std::sync::Arc;

use selvedge_engine::{Progress, Sleeper};
use selvedge_process::Lock;

use crate::boundary::Result;

#[derive(Default)]
struct Members {
    drivers: Vec<Arc<dyn Progress>>,
    /// Those that have been armed, which must hear of an endpoint that comes or goes.
    sleepers: Vec<Arc<Sleeper>>,
}

#[derive(Default)]
pub struct Everyone(Lock<Members>);

impl Everyone {
    pub fn add(&self, driver: Arc<dyn Progress>) -> Result {
        let mut members = self.0.lock()?;
        members.drivers.push(driver);
        members.sleepers.iter().for_each(|sleeper| sleeper.wake());
        Ok(())
    }

    pub fn remove(&self, driver: &Arc<dyn Progress>) -> Result {
        let mut members = self.0.lock()?;
        members.drivers.retain(|other| !Arc::ptr_eq(other, driver));
        members.sleepers.iter().for_each(|sleeper| driver.forget(sleeper));
        Ok(())
    }
}

impl Progress for Everyone {
    fn progress(&self) -> bool {
        self.0.lock().is_ok_and(|members| {
            members.drivers.iter().filter(|driver| driver.progress()).count() > 0
        })
    }

    fn arm(&self, sleeper: &Arc<Sleeper>) -> bool {
        let Ok(mut members) = self.0.lock() else { return false };
        if !members.sleepers.iter().any(|known| Arc::ptr_eq(known, sleeper)) {
            members.sleepers.push(sleeper.clone());
        }
        members.drivers.iter().all(|driver| driver.arm(sleeper))
    }

    fn forget(&self, sleeper: &Arc<Sleeper>) {
        if let Ok(mut members) = self.0.lock() {
            members.sleepers.retain(|known| !Arc::ptr_eq(known, sleeper));
            members.drivers.iter().for_each(|driver| driver.forget(sleeper));
        }
    }
}
