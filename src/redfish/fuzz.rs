//! What the `redfish_replies` fuzz target runs.

use serde_json::Value as Json;

use super::discovery::{Identity, Resources, Search};
use super::{Error, figure};

struct Replies<I>(I);

impl<I: Iterator<Item = Json>> Resources for Replies<I> {
    fn get(&mut self, link: &str) -> Result<Json, Error> {
        self.0.next().ok_or_else(|| Error::Status { path: link.into(), status: 404 })
    }

    fn is_late(&self) -> bool {
        false
    }
}

/// A series of JSON documents, as the replies to a search and then to readings.
pub fn redfish_replies(bytes: &[u8]) {
    let mut replies = Replies(serde_json::Deserializer::from_slice(bytes).into_iter().map_while(Result::ok));
    let _ = Search::default().run(&mut replies, &Identity { uuid: Some("1".into()), chassis: None });
    replies.0.for_each(|resource| _ = figure::of_chassis(&resource));
}
