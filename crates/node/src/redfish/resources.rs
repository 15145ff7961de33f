//! The resources of a Redfish service, and the links between them.

use serde_json::Value as Json;

use super::Error;

pub const CHASSIS: &str = "/redfish/v1/Chassis";
const MOST_MEMBERS: usize = 1024;
const MOST_PAGES: usize = 32;

pub trait Resources {
    fn get(&mut self, link: &str) -> Result<Json, Error>;

    /// Whether the search should pause, so that its caller gets an answer in time.
    fn is_late(&self) -> bool;
}

/// The links in a collection, from all its pages.
pub fn members(service: &mut impl Resources, collection: &str) -> Result<Vec<String>, Error> {
    let (mut members, mut page) = (Vec::new(), collection.to_owned());
    for _ in 0..MOST_PAGES {
        let resource = service.get(&page)?;
        if !resource["Members"].is_array() {
            return Err(Error::reply(collection, "has no list of members"));
        }
        for link in links(&resource["Members"]).take(MOST_MEMBERS) {
            if !members.iter().any(|member| member == link) {
                members.push(link.to_owned());
            }
        }
        match resource["Members@odata.nextLink"].as_str() {
            _ if members.len() >= MOST_MEMBERS => break,
            Some(next) if next != page => page = next.into(),
            _ => return Ok(members),
        }
    }
    Err(Error::reply(collection, "has too many members"))
}

pub fn link(reference: &Json) -> Option<&str> {
    reference["@odata.id"].as_str()
}

pub fn links(references: &Json) -> impl Iterator<Item = &str> {
    references.as_array().into_iter().flatten().filter_map(link)
}

pub fn name(link: &str) -> &str {
    link.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}
