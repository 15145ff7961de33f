//! What the checks of `doctor` and `compare` have found.

pub mod settings;

use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::Serialize;
use sjoule_node::config::syntax::{Conf, LineError};
use sjoule_node::text::Unusable;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Jobs get no energy or a wrong one, a GPU has a wrong power limit, or slurmd will not start.
    Error,
    /// The figures may not be what the site expects, or something could not be checked.
    Warning,
}

/// The names of the fields, and of the checks, are those of `sjoule doctor --json`.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: &'static str,
    pub message: String,
    pub remedy: String,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    pub fn add(
        &mut self,
        severity: Severity,
        check: &'static str,
        message: impl Display,
        remedy: impl Display,
    ) {
        self.0.push(Finding { severity, check, message: message.to_string(), remedy: remedy.to_string() });
    }

    pub fn error(&mut self, check: &'static str, message: impl Display, remedy: impl Display) {
        self.add(Severity::Error, check, message, remedy);
    }

    pub fn warning(&mut self, check: &'static str, message: impl Display, remedy: impl Display) {
        self.add(Severity::Warning, check, message, remedy);
    }

    /// Adds the errors of one of Slurm's files. Returns its settings if all of it could be read.
    pub fn read(&mut self, path: &Path, read: io::Result<Conf>) -> Option<Conf> {
        let conf = read
            .map_err(|error| self.unreadable(format_args!("cannot read {}", path.display()), &error))
            .ok()?;
        // A setting that seems to be missing may be in the part that was not read.
        self.add_line_errors("Slurm", &conf).then_some(conf)
    }

    /// `reader` is the program that the file is for. Returns true if all of the file was read.
    pub fn add_line_errors(&mut self, reader: &str, conf: &Conf) -> bool {
        let mut is_whole = true;
        for fault in &conf.errors {
            match fault {
                LineError::Syntax(place, why) => {
                    self.error(
                        "syntax",
                        format_args!("{place}: {reader} cannot read this: {}", why.cause),
                        &why.remedy,
                    );
                }
                LineError::Stopped(place, why) => {
                    self.error("syntax", format_args!("{place}: {}", why.cause), &why.remedy);
                    is_whole = false;
                }
                LineError::Include(place, path, error) => {
                    self.unreadable(format_args!("{place}: cannot include {}", path.display()), error);
                    is_whole = false;
                }
            }
        }
        is_whole
    }

    pub fn unreadable(&mut self, subject: impl Display, error: &io::Error) {
        let (severity, remedy) = match error.kind() {
            io::ErrorKind::PermissionDenied => {
                (Severity::Warning, "run this as root, to check that file too")
            }
            _ => (Severity::Error, "restore the file, or correct its name"),
        };
        let why = Unusable::of(error, remedy);
        self.add(severity, "file", format_args!("{subject}: {}", why.cause), why.remedy);
    }
}
