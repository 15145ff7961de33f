//! Checks of the site's defaults for bills: its rates, and its files of embodied emissions and budgets.

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::commands::{budget, report};
use crate::findings::Findings;
use crate::options::rates;
use crate::options::site::{Defaults, Key};

/// Publishers give a day's values a little late, so a file need not reach to this moment.
const PUBLISHED_AFTER: SignedDuration = SignedDuration::from_hours(24);

pub fn check(defaults: &Defaults, findings: &mut Findings) {
    match rates::Arguments::default().load(defaults) {
        Err(error) => findings.error(
            "bad-value",
            format_args!("{error:#}"),
            "correct it; `sjoule report` cannot use it",
        ),
        Ok(rates) => {
            for doubt in rates.doubts() {
                findings.warning(
                    "rate-unit",
                    doubt,
                    "correct it in /etc/sjoule.conf, or name the currency there with Currency",
                );
            }
            for ended in rates.ended_before(Timestamp::now() - PUBLISHED_AFTER) {
                findings.warning(
                    "rate-file",
                    ended,
                    "add the newer values; until then, later jobs cannot be billed",
                );
            }
        }
    }
    let embodied =
        defaults.path(Key::Embodied).and_then(|path| path.as_deref().map(report::read_embodied).transpose());
    let budgets = defaults
        .path(Key::Budgets)
        .and_then(|path| path.map(|path| budget::read(&path, true, &TimeZone::system())).transpose());
    for (error, command) in [(embodied.err(), "report"), (budgets.err(), "budget")] {
        // These files need to be only on the hosts that make bills.
        if let Some(error) = error {
            findings.warning(
                "bad-value",
                format_args!("{error:#}"),
                format_args!("correct it; `sjoule {command}` cannot use it on this host"),
            );
        }
    }
}
