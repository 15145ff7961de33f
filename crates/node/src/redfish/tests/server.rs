//! A BMC on the loopback interface. `openssl` makes its certificates.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection, StreamOwned, SupportedProtocolVersion};

use super::shapes::Tree;
use crate::config::Fingerprint;

/// `monitor:hunter2`.
const LOGIN: &str = "Basic bW9uaXRvcjpodW50ZXIy";

pub fn openssl(folder: &Path, arguments: &str) {
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[derive(Default)]
pub struct State {
    pub tree: Tree,
    /// What a request for a path gets instead, as it is. An empty reply closes the connection, and one
    /// that ends in `…` never gets any further.
    pub replies: Vec<(String, String)>,
    pub connections: usize,
    pub requests: Vec<String>,
    pub wrong_logins: usize,
}

pub struct Server {
    pub url: String,
    pub fingerprint: Fingerprint,
    pub state: Arc<Mutex<State>>,
}

impl Server {
    /// It uses the files `cert` and `key` in `folder`.
    pub fn start(folder: &Path, version: &'static SupportedProtocolVersion, tree: Tree) -> Self {
        let certificate = CertificateDer::from_pem_file(folder.join("cert")).unwrap();
        let provider = crate::redfish::tls::provider();
        let key =
            provider.key_provider.load_private_key(PrivateKeyDer::from_pem_file(folder.join("key")).unwrap());
        let key = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.clone()], key.unwrap()));
        let builder = ServerConfig::builder_with_provider(provider.into()).with_protocol_versions(&[version]);
        let config = Arc::new(builder.unwrap().with_no_client_auth().with_cert_resolver(Arc::new(key)));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { tree, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (connection, state) = (ServerConnection::new(config.clone()).unwrap(), shared.clone());
                std::thread::spawn(move || serve(StreamOwned::new(connection, socket), &state));
            }
        });
        Self { url, fingerprint: crate::redfish::tls::fingerprint(&certificate), state }
    }
}

pub fn reply(status: &str, body: &str) -> String {
    format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn serve(stream: StreamOwned<ServerConnection, TcpStream>, state: &Mutex<State>) -> Option<()> {
    state.lock().connections += 1;
    let mut stream = BufReader::new(stream);
    loop {
        let lines = (&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head.first()?.strip_prefix("GET ")?.strip_suffix(" HTTP/1.1")?;
        let reply =
            state.lock().answer(path, head.iter().find_map(|line| line.strip_prefix("authorization: ")));
        // Some BMCs compress their replies unless they are told not to.
        head.iter().find(|line| *line == "accept-encoding: identity")?;
        stream.get_mut().write_all(reply.trim_end_matches('…').as_bytes()).ok()?;
        if reply.is_empty() || reply.starts_with("HTTP/1.0") {
            return None;
        }
    }
}

impl State {
    fn answer(&mut self, path: &str, login: Option<&str>) -> String {
        self.requests.push(path.into());
        self.wrong_logins += usize::from(login.is_some_and(|login| login != LOGIN));
        match (self.replies.iter().find(|(spoiled, _)| spoiled == path), self.tree.resources.get(path)) {
            (Some((_, reply)), _) => reply.clone(),
            _ if path == "/redfish/v1/" => reply("200 OK", "{}"),
            _ if login != Some(LOGIN) => reply("401 Unauthorized", ""),
            (_, Some(resource)) => reply("200 OK", &resource.to_string()),
            (_, None) => reply("404 Not Found", "{}"),
        }
    }
}
