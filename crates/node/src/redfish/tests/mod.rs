//! The Redfish client against a test server, over TLS.

mod server;
mod shapes;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::SupportedProtocolVersion;
use rustls::version::{TLS12, TLS13};
use server::{Server, openssl, reply};
use shapes::{Tree, metrics, power};
use sjoule_energy::{Fault, FaultKind, Moment, Value};
use tempfile::TempDir;

use super::{Error, Memory, Service, files, memory};
use crate::config::{Fingerprint, RedfishSensor, RedfishSettings, Settings};
use crate::os;

const POWER: &str = "/redfish/v1/Chassis/1/Power";
const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

pub struct Node {
    folder: TempDir,
    bmc: Server,
    pub settings: Settings,
}

impl Node {
    /// Its BMC has a self-signed certificate for a wrong name, and reads 600 W.
    pub(crate) fn new() -> Self {
        Self::with_certificate(
            &TLS13,
            &[&format!("req -x509 {NEW_KEY} -subj /CN=wrong -keyout key -out cert")],
        )
    }

    fn with_certificate(version: &'static SupportedProtocolVersion, commands: &[&str]) -> Self {
        let folder = crate::testing::tempdir();
        commands.iter().for_each(|command| openssl(folder.path(), command));
        let bmc = Server::start(folder.path(), version, shapes::server(power(600)));
        let redfish = RedfishSettings {
            url: Some(bmc.url.clone()),
            login: Some(folder.path().join("login")),
            fingerprint: Some(bmc.fingerprint),
            ..RedfishSettings::default()
        };
        let settings = Settings { redfish, state_dir: folder.path().join("state"), ..Settings::default() };
        let node = Self { folder, bmc, settings };
        node.set_login("monitor:hunter2\n");
        node
    }

    fn set_login(&self, text: &str) {
        fs::write(self.folder.path().join("login"), text).unwrap();
        let file = fs::File::open(self.chmod("login", 0o600)).unwrap();
        // The file system's own clock is too coarse for two writes in a row.
        file.set_modified(SystemTime::now()).unwrap();
    }

    fn chmod(&self, name: &str, mode: u32) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        path
    }

    /// Opens the service in the process that has `memory`.
    fn open_with(&self, memory: &Arc<Memory>) -> Result<Service, String> {
        Service::open(&self.bmc.url, &self.settings, self.folder.path(), memory).map_err(message)
    }

    /// Opens the service as a new process does.
    fn open(&self) -> Result<Service, String> {
        self.open_with(&Arc::default())
    }

    fn watts(&self) -> Result<u64, String> {
        watts(&mut self.open()?)
    }

    fn spoil(&self, path: &str, reply: impl Into<String>) {
        self.bmc.state.lock().replies = vec![(path.into(), reply.into())];
    }

    /// The paths that were asked for since the last call.
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.bmc.state.lock().requests)
    }
}

fn watts(service: &mut Service) -> Result<u64, String> {
    let Value::Watts(power, _) = service.read().map_err(message)?.value else { panic!("no watts") };
    Ok(power.whole())
}

/// Every fault is a failure with a remedy, and none shows the login.
fn message(error: Error) -> String {
    let fault = Fault::from(error);
    let text = fault.to_string();
    assert!(fault.kind == FaultKind::Failing && fault.remedy.is_some(), "{fault:?}");
    assert!(!text.contains("hunter") && !text.contains("bW9uaXRvc"), "{text}");
    text
}

#[track_caller]
fn assert_fails(outcome: Result<u64, String>, cause: &str) {
    assert!(outcome.as_ref().is_err_and(|message| message.contains(cause)), "{outcome:?} lacks {cause:?}");
}

#[test]
fn a_reading_is_one_get_on_a_kept_connection_and_a_restart_needs_no_search() {
    let node = Node::new();
    let mut meter = node.open().unwrap();
    node.requests();
    assert_eq!([(); 3].map(|()| watts(&mut meter).unwrap()), [600; 3]);
    assert_eq!((node.requests(), node.bmc.state.lock().connections), (vec![POWER.into(); 3], 1));
    assert_eq!((node.watts(), node.requests()), (Ok(600), vec![POWER.into()]));
}

#[test]
fn a_wrong_password_is_sent_once_by_all_processes_until_the_file_changes() {
    let node = Node::new();
    node.set_login("monitor:hunter3");
    (0..5).for_each(|_| assert_fails(node.watts(), "refused the login"));
    assert_eq!(node.bmc.state.lock().wrong_logins, 1);
    node.set_login("\u{FEFF}monitor:hunter2\r\n\r\n");
    assert_eq!(node.watts(), Ok(600));
}

#[test]
fn without_a_state_folder_a_process_still_sends_a_wrong_password_once() {
    let mut node = Node::new();
    node.settings.state_dir = node.folder.path().join("login/state");
    node.set_login("monitor:hunter3");
    let memory = Arc::default();
    assert!((0..5).all(|_| node.open_with(&memory).is_err()));
    assert_eq!(node.bmc.state.lock().wrong_logins, 1);
}

#[test]
fn a_password_that_the_bmc_stops_taking_is_not_repeated_by_an_open_meter() {
    let node = Node::new();
    let mut meter = node.open().unwrap();
    node.spoil(POWER, reply("401 Unauthorized", ""));
    node.requests();
    (0..5).for_each(|_| assert_fails(watts(&mut meter), "refused the login"));
    assert_eq!(node.requests(), [POWER]);
}

#[test]
fn a_resource_that_the_account_may_not_read_is_skipped_and_named_and_does_not_delay_the_login() {
    let node = Node::new();
    node.bmc.state.lock().tree = Tree::default().with("1", "RackMount", &["1"], &[power(600), metrics(620)]);
    node.spoil(POWER, reply("403 Forbidden", ""));
    assert_eq!([node.watts(), node.watts()], [Ok(620), Ok(620)]);

    let node = Node::new();
    node.spoil(POWER, reply("403 Forbidden", ""));
    let cause = format!("forbids its account to read {POWER} (HTTP 403)");
    assert_fails(node.watts(), &cause);
    node.bmc.state.lock().replies.clear();
    let mut meter = node.open().unwrap();
    node.spoil(POWER, reply("403 Forbidden", ""));
    (0..5).for_each(|_| assert_fails(watts(&mut meter), &cause));
    node.bmc.state.lock().replies.clear();
    assert_eq!(watts(&mut meter), Ok(600));
}

#[test]
fn no_other_chassis_is_used_in_place_of_a_forbidden_one() {
    for (other, forbidden) in
        [("HGX_0", "/redfish/v1/Chassis/1"), ("2", "/redfish/v1/Chassis/1"), ("2", POWER)]
    {
        let node = Node::new();
        let tree = Tree::default().with("1", "RackMount", &[], &[power(3000)]);
        node.bmc.state.lock().tree = tree.with(other, "RackMount", &[], &[power(900)]);
        node.spoil(forbidden, reply("403 Forbidden", ""));
        assert_fails(node.watts(), "forbids its account to read");
    }
}

#[test]
fn a_bmc_that_forbids_everything_has_refused_the_login() {
    let node = Node::new();
    let mut meter = node.open().unwrap();
    let paths = [POWER, "/redfish/v1/Chassis"];
    node.bmc.state.lock().replies = paths.map(|path| (path.into(), reply("403 Forbidden", ""))).into();
    node.requests();
    let uptime = || os::now().since(Moment::BOOT);
    let before = uptime();
    (0..5).for_each(|_| assert_fails(watts(&mut meter), "refused the login"));
    assert_eq!(node.requests(), paths);

    // The BMC has counted two wrong passwords, so there is no retry after a minute.
    let file = fs::read(memory::path(&node.settings.state_dir, &node.bmc.url)).unwrap();
    let mut lockout = serde_json::from_slice::<memory::Stored>(&file).unwrap().lockout;
    let version = files::login(&node.folder.path().join("login")).unwrap().version;
    assert!(lockout.permit(&version, before + Duration::from_secs(3599)).is_err());
    assert!(lockout.permit(&version, uptime() + Duration::from_secs(3600)).is_ok());
}

#[test]
fn a_login_file_that_is_unsafe_or_malformed_is_not_used() {
    let mut node = Node::new();
    for (mode, cause) in [(0o640, "can be read by other users"), (0o604, "can be read"), (0o602, "may write")]
    {
        node.chmod("login", mode);
        assert_fails(node.watts(), cause);
    }
    for text in ["", "hunter2", ":hunter2", "monitor\nhunter2", "a:hunter2\nb:hunter2", "a\0:\0hunter2"] {
        node.set_login(text);
        assert_fails(node.watts(), "does not hold a login");
    }
    let pipe = node.folder.path().join("pipe");
    node.settings.redfish.login = Some(pipe.clone());
    assert_fails(node.watts(), "No such file");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_fails(node.watts(), "not a plain file");
    assert_eq!(node.requests(), [""; 0]);
    node.settings.redfish.login = None;
    assert_fails(node.watts(), "asks for a login");
}

#[test]
fn nothing_is_sent_to_an_unverified_server_and_its_fingerprint_is_shown() {
    let mut node = Node::new();
    for (pinned, cause) in [(None, "cannot be checked"), (Some(Fingerprint([0; 32])), "is not the one")] {
        node.settings.redfish.fingerprint = pinned;
        assert_fails(node.watts(), cause);
        assert_fails(node.watts(), &node.bmc.fingerprint.to_string());
    }
    assert_eq!(node.requests(), [""; 0]);
    node.settings.redfish.authorities = Some(node.chmod("cert", 0o644));
    assert_eq!(node.watts(), Ok(600), "the file of authorities holds the BMC's own certificate");
}

#[test]
fn the_pinned_certificate_is_refused_from_a_server_that_lacks_its_key() {
    let certificate = format!("req -x509 {NEW_KEY} -subj /CN=a -keyout lost -out cert");
    for version in [&TLS12, &TLS13] {
        let node = Node::with_certificate(
            version,
            &[&certificate, &format!("req {NEW_KEY} -subj /CN=a -keyout key")],
        );
        assert_fails(node.watts(), "BadSignature");
        assert_eq!(node.requests(), [""; 0]);
    }
}

#[test]
fn an_old_bmc_with_rsa_and_a_certificate_of_version_1_works() {
    let commands = [
        "req -newkey rsa:2048 -nodes -subj /CN=a -keyout key -out csr",
        "x509 -req -in csr -signkey key -out cert",
    ];
    for version in [&TLS12, &TLS13] {
        assert_eq!(Node::with_certificate(version, &commands).watts(), Ok(600));
    }
}

#[test]
fn an_authoritys_certificate_must_name_the_host() {
    let signed_for = |name: &str, authority: &str| {
        let authorities = ["ca", "other"]
            .map(|ca| format!("req -x509 {NEW_KEY} -subj /CN={ca} -keyout {ca}.key -out {ca}"));
        let sign = format!(
            "req -x509 {NEW_KEY} -subj /CN=bmc -keyout key -out cert -CA ca -CAkey ca.key \
             -addext subjectAltName={name} -addext basicConstraints=CA:FALSE"
        );
        let mut node = Node::with_certificate(&TLS13, &[&authorities[0], &authorities[1], &sign]);
        node.settings.redfish.fingerprint = None;
        node.settings.redfish.authorities = Some(node.chmod(authority, 0o644));
        node.watts()
    };
    assert_eq!(signed_for("IP:127.0.0.1", "ca"), Ok(600));
    assert_fails(signed_for("DNS:elsewhere.invalid", "ca"), "does not name the host");
    assert_fails(signed_for("IP:127.0.0.1", "other"), "no authority there has signed it");
    assert_fails(signed_for("IP:127.0.0.1", "key"), "holds no certificates");
}

#[test]
fn a_redirect_or_link_is_followed_only_within_the_bmc() {
    let (node, other) = (Node::new(), Node::new());
    let redirect = |to: &str| reply(&format!("308 Permanent Redirect\r\nLocation: {to}"), "");
    let elsewhere = format!("{}{POWER}", other.bmc.url);
    node.spoil(
        "/redfish/v1/Chassis/1",
        reply("200 OK", &format!(r#"{{"Power": {{"@odata.id": "{elsewhere}"}}}}"#)),
    );
    assert_fails(node.watts(), "is not followed");
    let host = other.bmc.url.trim_start_matches("https://");
    for location in [elsewhere, format!("//{host}{POWER}"), format!("{}@{host}{POWER}", node.bmc.url)] {
        node.spoil(POWER, redirect(&location));
        assert_fails(node.watts(), "is not followed");
    }
    assert_eq!(other.bmc.state.lock().connections, 0);
    node.spoil(POWER, redirect(POWER));
    assert_fails(node.watts(), "again and again");

    let moved = format!("{POWER}/");
    node.bmc.state.lock().tree.resources.insert(moved.clone(), power(610).1);
    node.spoil(POWER, redirect(&format!("{}{moved}", node.bmc.url)));
    let mut meter = node.open().unwrap();
    assert_eq!(watts(&mut meter), Ok(610));
    node.requests();
    assert_eq!((watts(&mut meter), node.requests()), (Ok(610), vec![moved]));
}

#[test]
fn each_bad_reply_names_its_cause_and_the_next_good_one_is_read() {
    let node = Node::new();
    let mut meter = node.open().unwrap();
    for (reply, cause) in [
        (reply("503 Service Unavailable", "hunter2"), "HTTP 503; it may be starting"),
        (reply("404 Not Found", ""), "HTTP 404"),
        (reply("200 OK", "<html>"), "is not a JSON object"),
        (reply("200 OK", &"[".repeat(100_000)), "is not a JSON object"),
        (reply("200 OK", r#"{"Watts": 600}"#), "does not have one figure"),
        (reply("200 OK", &power(serde_json::Value::Null).1.to_string()), "has no reading"),
        (reply("200 OK", &power("hunter2").1.to_string()), "has no number"),
        (reply("200 OK", &" ".repeat(2 << 20)), "is too large"),
        ("SSH-2.0-dropbear\r\n\r\n".into(), "is not HTTP"),
        (
            "HTTP/1.0 200 OK\r\n\r\n{\"PowerControl\": [{\"PowerConsumedWatts\": 6".into(),
            "is not a JSON object",
        ),
        (String::new(), "closed the connection"),
    ] {
        node.spoil(POWER, reply);
        assert_fails(watts(&mut meter), cause);
        node.bmc.state.lock().replies.clear();
        assert_eq!(watts(&mut meter), Ok(600), "after {cause}");
    }
    assert_eq!(node.requests().iter().filter(|path| *path != POWER).count(), 3, "there was one search");
}

#[test]
fn a_reply_that_never_ends_is_given_up() {
    let mut node = Node::new();
    assert_eq!(node.watts(), Ok(600));
    node.settings.timeout = Duration::from_millis(300);
    node.spoil(POWER, "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{…");
    assert_fails(node.watts(), "did not answer within");
}

#[test]
fn a_figure_that_has_moved_is_found_again() {
    let node = Node::new();
    assert_eq!(node.watts(), Ok(600));
    node.bmc.state.lock().tree = Tree::default();
    assert_fails(node.watts(), "HTTP 404");
    node.bmc.state.lock().tree = shapes::server(metrics(620));
    assert_eq!(node.watts(), Ok(620));
}

#[test]
fn an_unclear_bmc_is_not_searched_at_each_retry_and_a_listed_candidate_can_be_named() {
    let mut node = Node::new();
    node.bmc.state.lock().tree = shapes::server(power(600)).with("2", "RackMount", &["2"], &[metrics(300)]);
    let memory = Arc::default();
    let complaint = node.open_with(&memory).err().unwrap();
    node.requests();
    assert_eq!((node.open_with(&memory).err().as_ref(), node.requests().len()), (Some(&complaint), 0));
    node.settings.redfish.sensor = complaint.split(' ').rev().find_map(RedfishSensor::parse);
    assert_eq!((node.watts(), node.requests().len()), (Ok(300), 1));
}
