//! The releases of Slurm whose interface is known.
#![forbid(unsafe_code)]

use std::fmt;

/// Each series as its year and month, in the order of `slurm_api_version() >> 16`, which counts from 36.
const SERIES: [(u8, u8); 10] =
    [(20, 11), (21, 8), (22, 5), (23, 2), (23, 11), (24, 5), (24, 11), (25, 5), (25, 11), (26, 5)];
const FIRST_API: u64 = 36;

pub const SUPPORTED: &str = "20.11 to 26.05";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub major: u8,
    pub minor: u8,
    pub micro: u8,
}

impl Version {
    pub const fn new(major: u8, minor: u8, micro: u8) -> Self {
        Self { major, minor, micro }
    }

    /// From a `plugin_version`.
    pub fn from_number(number: u32) -> Self {
        let [_, major, minor, micro] = number.to_be_bytes();
        Self { major, minor, micro }
    }

    pub fn number(self) -> u32 {
        u32::from_be_bytes([0, self.major, self.minor, self.micro])
    }

    /// The first release of the series that `slurm_api_version()` stands for, if that is a known one.
    pub fn of_api(api: u64) -> Option<Self> {
        let &(major, minor) = SERIES.get((api >> 16).checked_sub(FIRST_API)? as usize)?;
        Some(Self::new(major, minor, 0))
    }

    pub fn series(self) -> Self {
        Self { micro: 0, ..self }
    }

    pub fn is_supported(self) -> bool {
        SERIES.contains(&(self.major, self.minor))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}.{}", self.major, self.minor, self.micro)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_number_gives_the_series() {
        let series = |api: u64| Version::of_api(api << 16).map(|version| version.to_string());
        assert_eq!(
            [35, 36, 42, 45, 46].map(series),
            [None, Some("20.11.0"), Some("24.11.0"), Some("26.05.0"), None]
                .map(|name| name.map(String::from))
        );
        assert_eq!(Version::from_number(0x18_0B_05), Version::new(24, 11, 5));
    }
}
