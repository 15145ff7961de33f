//! The messages between `sjoule trace` and the sampler, on the steps' socket. A sampler of an earlier release
//! answers "unsupported".
//!
//! The tool ends a trace by shutting down its side. The sampler then sends what it still has, and hangs up.

use sjoule_energy::Moment;

use super::codec::{Codec, Error, Reader, Writer, structs};
use super::envelope::Stored;

/// The most traces that a sampler serves at once.
pub const MOST_TRACES: usize = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TraceRequest {
    /// Second 0 of the trace.
    pub origin: Moment,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TraceReply {
    /// Whole rows of CSV.
    pub rows: String,
    /// Whether the request is refused, because of [`MOST_TRACES`].
    pub is_refused: bool,
}

structs! {
    TraceRequest { 0: origin }
    TraceReply { 0: rows, 1: is_refused }
}

impl Stored for TraceRequest {
    const KIND: u8 = b'T';
}

impl Stored for TraceReply {
    const KIND: u8 = b'W';
}
