//! Why a meter, or one of its channels, gave no value.

use std::fmt;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fault {
    pub kind: FaultKind,
    pub cause: String,
    /// What an administrator can do about it, where that is known.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FaultKind {
    /// The meter's device or files are not there.
    Absent,
    /// The device is there, and has no such meter.
    Unsupported,
    #[default]
    Failing,
    /// The BMC answers nothing at all.
    Unreachable,
    /// This user may not read the meter.
    Denied,
}

impl Fault {
    pub fn new(kind: FaultKind, cause: impl ToString) -> Self {
        Self { kind, cause: cause.to_string(), remedy: None }
    }

    pub fn absent(cause: impl ToString) -> Self {
        Self::new(FaultKind::Absent, cause)
    }

    pub fn unsupported(cause: impl ToString) -> Self {
        Self::new(FaultKind::Unsupported, cause)
    }

    pub fn failing(cause: impl ToString) -> Self {
        Self::new(FaultKind::Failing, cause)
    }

    pub fn unreachable(cause: impl ToString) -> Self {
        Self::new(FaultKind::Unreachable, cause)
    }

    pub fn denied(cause: impl ToString) -> Self {
        Self::new(FaultKind::Denied, cause).with_remedy("this needs root")
    }

    pub fn with_remedy(self, remedy: impl ToString) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    pub fn with_kind(self, kind: FaultKind) -> Self {
        Self { kind, ..self }
    }

    /// The same fault, with `subject` named before its cause.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { cause: format!("{subject}: {}", self.cause), ..self }
    }

    /// Whether the node lacks the meter, as opposed to having a broken one.
    pub fn is_absence(&self) -> bool {
        matches!(self.kind, FaultKind::Absent | FaultKind::Unsupported)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

impl std::error::Error for Fault {}
