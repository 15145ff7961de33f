//! Reads the node's power from its BMC's Redfish service, over https.
//!
//! Each request carries the login (Basic authentication). That opens no session, so none can be left
//! behind when slurmd is killed.
#![forbid(unsafe_code)]

mod client;
pub mod discovery;
mod error;
pub mod figure;
mod files;
mod listing;
mod lockout;
mod memory;
mod resources;
mod service;
mod tls;

pub use error::Error;
pub use memory::Memory;
pub use resources::Resources;
pub use service::Service;

#[cfg(test)]
pub(crate) mod tests;
