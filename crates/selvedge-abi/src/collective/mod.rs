//! Collectives and the joining of their groups, as tagged messages on an engine's endpoint.

mod agreement;
mod group;
mod notice;
mod plan;
mod run;
mod task;
mod turns;

pub use group::Group;
pub use plan::{Area, Plan};
pub use run::Collectives;
pub use task::Task;
