//! Sends the residency of eredu's caches to a kvgauge sidecar, as one source with running totals.
//!
//! Start one [`Reporter`], take a [`TrackedCache`] from it for each cache, and give that the cache's reports.

pub mod eredu;
mod figures;
mod push;
mod reporter;
mod totals;

pub use push::Settings;
pub use reporter::{Reporter, TrackedCache};
