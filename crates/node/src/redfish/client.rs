//! GET requests to one BMC, on a kept connection. Each reply is bounded in size and time.

use std::io;
use std::time::Duration;

use serde_json::Value as Json;
use ureq::Agent;
use ureq::http::HeaderValue;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, TcpConnector};

use super::Error;
use super::files::Login;
use super::tls::{self, TlsConnector};
use crate::config::RedfishSettings;

/// The largest reply that we have seen, Dell's `Power`, has 56 KB.
const LARGEST_REPLY: u64 = 1 << 20;
const BUFFER: usize = 16 << 10;
/// Well over the 30 s between readings of an empty node.
const LONGEST_IDLE: Duration = Duration::from_secs(120);
const MOST_REDIRECTS: usize = 2;

pub struct Client {
    agent: Agent,
    url: String,
    timeout: Duration,
    /// The last path that was redirected, and where to. iLO adds a slash that way.
    moved: Option<(String, String)>,
}

enum Reply {
    Resource(Json),
    Redirect(String),
}

impl Client {
    pub fn new(url: &str, settings: &RedfishSettings, timeout: Duration) -> Result<Self, Error> {
        let config = Agent::config_builder()
            .https_only(true)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(timeout))
            .max_idle_age(LONGEST_IDLE)
            .max_response_header_size(BUFFER)
            .input_buffer_size(2 * BUFFER)
            .output_buffer_size(BUFFER)
            .user_agent(concat!("sjoule/", env!("CARGO_PKG_VERSION")))
            .accept("application/json")
            // Without this header a server may choose any compression, and some BMCs do.
            .accept_encoding("identity")
            .build();
        let connector = ().chain(TcpConnector::default()).chain(TlsConnector::new(settings)?);
        let agent = Agent::with_parts(config, connector, DefaultResolver::default());
        Ok(Self { agent, url: url.into(), timeout, moved: None })
    }

    /// The resource at `link`, which must be on this BMC.
    pub fn get(&mut self, link: &str, login: Option<&Login>) -> Result<Json, Error> {
        let known = self.moved.take().filter(|(from, _)| from == link);
        let mut path = self.path(known.as_ref().map_or(link, |(_, to)| to))?;
        for _ in 0..=MOST_REDIRECTS {
            match self.request(&path, login)? {
                Reply::Redirect(location) => path = self.path(&location)?,
                Reply::Resource(resource) => {
                    self.moved = (path != link).then(|| (link.into(), path));
                    return Ok(resource);
                }
            }
        }
        Err(Error::reply(&path, "is redirected again and again"))
    }

    /// The path in `link`. It starts with a slash, so appending it to the URL cannot change the host.
    pub fn path(&self, link: &str) -> Result<String, Error> {
        let path = link.strip_prefix(&self.url).map_or(link, |rest| rest.trim_start_matches(":443"));
        let path = path.split('#').next().unwrap_or_default().replace(' ', "%20");
        if path.starts_with("/redfish/")
            && path.len() <= 512
            && path.bytes().all(|byte| byte.is_ascii_graphic())
        {
            Ok(path)
        } else {
            Err(Error::ForeignLink(format!("{:?}", link.chars().take(80).collect::<String>())))
        }
    }

    fn request(&self, path: &str, login: Option<&Login>) -> Result<Reply, Error> {
        let mut request = self.agent.get(format!("{}{path}", self.url)).header("OData-Version", "4.0");
        if let Some(mut header) = login.and_then(|login| HeaderValue::from_str(&login.header).ok()) {
            header.set_sensitive(true);
            request = request.header("Authorization", header);
        }
        let mut response = request.call().map_err(|error| self.explain(path, error))?;
        // The body of an error is read too, so that the connection can be kept.
        let body = response.body_mut().with_config().limit(LARGEST_REPLY).read_to_vec();
        let location = response.headers().get("Location").and_then(|location| location.to_str().ok());
        match (response.status().as_u16(), location) {
            (200, _) => match serde_json::from_slice(&body.map_err(|error| self.explain(path, error))?) {
                Ok(resource @ Json::Object(_)) => Ok(Reply::Resource(resource)),
                _ => Err(Error::reply(path, "is not a JSON object")),
            },
            (301 | 302 | 307 | 308, Some(location)) => Ok(Reply::Redirect(location.into())),
            (status @ (401 | 403), _) if login.is_some() => Err(Error::LoginRefused(status)),
            (status @ (401 | 403), _) => Err(Error::LoginNeeded(status)),
            (status, _) => Err(Error::Status { path: path.into(), status }),
        }
    }

    fn explain(&self, path: &str, error: ureq::Error) -> Error {
        let connection = |cause: String| Error::Connection { url: self.url.clone(), cause };
        match error {
            ureq::Error::Timeout(_) => Error::Timeout(self.timeout),
            ureq::Error::BodyExceedsLimit(_) | ureq::Error::LargeResponseHeader(..) => {
                Error::reply(path, "is too large")
            }
            ureq::Error::Protocol(_) => Error::reply(path, "is not HTTP"),
            ureq::Error::Http(_) | ureq::Error::BadUri(_) => Error::ForeignLink(path.into()),
            ureq::Error::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                connection("it closed the connection".into())
            }
            ureq::Error::Io(error) => tls::failure(&error).unwrap_or_else(|| connection(error.to_string())),
            error => connection(error.to_string()),
        }
    }
}
