//! Reads the node's power from its BMC's Redfish service, over https.
//!
//! Each request carries the login (Basic authentication). That opens no session, so none can be left
//! behind when slurmd is killed.
#![forbid(unsafe_code)]

mod client;
mod discovery;
mod error;
pub mod figure;
mod files;
#[cfg(feature = "internals")]
pub mod fuzz;
mod listing;
mod lockout;
mod memory;
mod service;
mod tls;

pub use error::Error;
pub use memory::Memory;
pub use service::Service;

#[cfg(test)]
mod tests;
