//! The values of the `EnergyRedfish` keys.

use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RedfishSettings {
    /// `https://HOST` or `https://HOST:PORT`, with nothing after it.
    pub url: Option<String>,
    /// The file with `USER:PASSWORD`.
    pub login: Option<PathBuf>,
    pub fingerprint: Option<Fingerprint>,
    /// A PEM file of certificate authorities.
    pub authorities: Option<PathBuf>,
    pub sensor: Option<RedfishSensor>,
}

/// The scheme, host and port of an https URL. A login in it is refused, since every user can see the URL.
pub fn url(text: &str) -> Option<String> {
    let rest = text.get(8..).filter(|_| text.as_bytes()[..8].eq_ignore_ascii_case(b"https://"))?;
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port.parse::<u16>().ok()?)),
        _ => (authority, None),
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_".contains(c)),
    };
    let port = port.filter(|&port| port != 443).map(|port| format!(":{port}")).unwrap_or_default();
    (is_host && ["", "redfish", "redfish/v1"].contains(&path.trim_end_matches('/')))
        .then(|| format!("https://{}{port}", host.to_ascii_lowercase()))
}

/// Hides a bad `value` of `key` from the error message if it may hold a password that was put in the wrong place.
pub fn hide_login(key: &str, value: &mut String) {
    // A `#` in a password starts a comment, which cuts off the `@` too.
    let has_login =
        || value.contains('@') || value.rsplit("://").next().is_some_and(|host| host.contains(':'));
    if key == "EnergyRedfishLogin" || (key == "EnergyRedfishURL" && has_login()) {
        *value = "…".into();
    }
}

/// The SHA-256 of a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// Takes 64 hexadecimal digits in either case, with or without colons.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let digits = text.trim_start_matches("sha256:").chars().filter(|&c| c != ':');
        let digits: Vec<_> = digits.map(|c| c.to_digit(16)).collect::<Option<_>>()?;
        let digits: [u32; 64] = digits.try_into().ok()?;
        Some(Self(std::array::from_fn(|index| (digits[2 * index] << 4 | digits[2 * index + 1]) as u8)))
    }
}

/// As `openssl x509 -fingerprint -sha256` prints it.
impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02X}")).join(":"))
    }
}

/// A resource, and the JSON pointer to a number in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RedfishSensor {
    pub path: String,
    pub pointer: String,
}

impl RedfishSensor {
    /// Dell's paths have colons of their own, but the pointer starts with a slash.
    pub fn parse(text: &str) -> Option<Self> {
        let (path, pointer) = text.split_once(":/")?;
        (path.starts_with("/redfish/") && text.bytes().all(|byte| byte.is_ascii_graphic()))
            .then(|| Self { path: path.into(), pointer: format!("/{pointer}") })
    }
}

impl fmt::Display for RedfishSensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.path, self.pointer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Settings;

    #[test]
    fn a_url_is_https_and_names_only_the_bmc() {
        for (text, expected) in [
            ("https://169.254.1.1", "https://169.254.1.1"),
            ("HTTPS://Node1-BMC:443/redfish/v1/", "https://node1-bmc"),
            ("https://[fd00::1]:8443/", "https://[fd00::1]:8443"),
            ("https://[fd00::1]", "https://[fd00::1]"),
        ] {
            assert_eq!(url(text).as_deref(), Some(expected));
        }
        for text in
            ["http://bmc", "bmc", "https://", "https://bmc:99999", "https://bmc/x", "https:/é", "https://a b"]
        {
            assert_eq!(url(text), None, "{text}");
        }
    }

    #[test]
    fn a_fingerprint_reads_back_in_each_usual_form() {
        let fingerprint = Fingerprint(std::array::from_fn(|index| 7 * index as u8));
        let shown = fingerprint.to_string();
        for text in [shown.clone(), shown.to_lowercase().replace(':', ""), format!("SHA256:{shown}")] {
            assert_eq!(Fingerprint::parse(&text), Some(fingerprint));
        }
        assert_eq!(Fingerprint::parse(&shown[..59]), None, "a SHA-1 is too short");
    }

    #[test]
    fn a_sensors_path_may_have_colons() {
        let sensor = RedfishSensor::parse("/redfish/v1/Chassis/A:B/Power:/PowerControl/0/Watts").unwrap();
        assert_eq!(
            (&*sensor.path, &*sensor.pointer),
            ("/redfish/v1/Chassis/A:B/Power", "/PowerControl/0/Watts")
        );
        assert_eq!(RedfishSensor::parse("https://other/redfish/v1:/Reading"), None);
    }

    #[test]
    fn a_password_that_is_put_in_the_wrong_place_is_not_shown() {
        for (key, value) in [
            ("EnergyRedfishURL", "https://root:hunter2@bmc"),
            ("EnergyRedfishURL", "http://root:hunter2@bmc/"),
            ("EnergyRedfishURL", "https://root:hunter2"),
            ("EnergyRedfishLogin", "root:hunter2"),
            ("EnergyRedfishLogin", "hunter2"),
        ] {
            let (settings, problems) = Settings::parse(|name| (name == key).then(|| value.into()));
            assert_eq!((problems.len(), settings.redfish), (1, RedfishSettings::default()));
            assert!(!format!("{0} {0:?}", problems[0]).contains("hunter2"), "{}", problems[0]);
        }
    }
}
