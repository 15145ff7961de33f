//! The releases of Slurm whose interface is known.

use std::fmt;

/// Each series as its year and month. `slurm_api_version() >> 16` is `FIRST_API` for the first, and one more for each.
const SERIES: [(u8, u8); 11] =
    [(20, 11), (21, 8), (22, 5), (23, 2), (23, 11), (24, 5), (24, 11), (25, 5), (25, 11), (26, 5), (26, 11)];
const FIRST_API: u64 = 36;

pub const SUPPORTED: &str = "20.11 to 26.11";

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

    /// Reads a release's name, such as `24.11.5` or `25.05.0-0rc1`.
    pub fn parse(name: &str) -> Option<Self> {
        let mut parts = name.split('-').next()?.split('.').map(|part| part.parse().ok());
        let version = Self::new(parts.next()??, parts.next()??, parts.next()??);
        parts.next().is_none().then_some(version)
    }

    /// The first release of the series that `slurm_api_version()` stands for. For a series after the known
    /// ones this is a guess: since 2024, one has come each May and each November.
    pub fn of_api(api: u64) -> Option<Self> {
        let index = usize::try_from((api >> 16).checked_sub(FIRST_API)?).ok()?;
        let known = index.min(SERIES.len() - 1);
        let (year, month) = SERIES[known];
        let months = usize::from(month) + 6 * (index - known);
        Some(Self::new(u8::try_from(usize::from(year) + months / 12).ok()?, (months % 12) as u8, 0))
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
            [36, 42, 46, 47, 48, 49].map(|api| series(api).unwrap()),
            ["20.11.0", "24.11.0", "26.11.0", "27.05.0", "27.11.0", "28.05.0"]
        );
        assert_eq!([35, 1 << 40].map(series), [None, None]);
        assert_eq!(Version::from_number(0x18_0B_05), Version::new(24, 11, 5));
    }

    #[test]
    fn only_the_name_of_a_release_is_read_as_one() {
        assert_eq!(Version::parse("25.05.0-0rc1"), Some(Version::new(25, 5, 0)));
        assert_eq!(["127.0.0.1", "24.11", "24.11.x", "removed in 24.11.0"].map(Version::parse), [None; 4]);
    }
}
