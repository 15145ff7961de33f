//! Energy, power and time as integers. Arithmetic saturates, because readings are untrusted.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Range, Sub, SubAssign};
use std::time::Duration;

const MICRO: i64 = 1_000_000;

/// `value * numerator / denominator`, rounded toward zero. Gives 0 if the denominator is 0.
fn scale(value: i64, numerator: i64, denominator: i64) -> i64 {
    // Most products fit 64 bits, and those divide several times faster.
    if let Some(quotient) = value.checked_mul(numerator).and_then(|product| product.checked_div(denominator))
    {
        return quotient;
    }
    let product = i128::from(value) * i128::from(numerator);
    product.checked_div(denominator.into()).unwrap_or(0).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

fn micros(span: Duration) -> i64 {
    span.as_micros().try_into().unwrap_or(i64::MAX)
}

macro_rules! quantity {
    ($(#[$doc:meta])* $name:ident, $symbol:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub i64);

        impl $name {
            pub const ZERO: Self = Self(0);

            pub const fn from_micro(millionths: u64) -> Self {
                Self(if millionths > i64::MAX as u64 { i64::MAX } else { millionths as i64 })
            }

            pub const fn from_milli(thousandths: u64) -> Self {
                Self::from_micro(thousandths.saturating_mul(1000))
            }

            /// From joules, or watts.
            pub const fn from_whole(units: u64) -> Self {
                Self::from_milli(units.saturating_mul(1000))
            }

            /// In joules, or watts.
            pub fn as_f64(self) -> f64 {
                self.0 as f64 / MICRO as f64
            }

            /// To the nearest joule, or watt; 0 if negative.
            pub fn whole(self) -> u64 {
                (self.0.saturating_add(MICRO / 2) / MICRO).max(0) as u64
            }

            pub fn rounded(self) -> Self {
                Self::from_whole(self.whole())
            }

            pub fn times(self, factor: f64) -> Self {
                Self((self.0 as f64 * factor).round() as i64)
            }

            pub fn scaled(self, numerator: i64, denominator: i64) -> Self {
                Self(scale(self.0, numerator, denominator))
            }
        }

        impl Add for $name {
            type Output = Self;
            fn add(self, other: Self) -> Self {
                Self(self.0.saturating_add(other.0))
            }
        }

        impl Sub for $name {
            type Output = Self;
            fn sub(self, other: Self) -> Self {
                Self(self.0.saturating_sub(other.0))
            }
        }

        impl AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                *self = *self + other;
            }
        }

        impl SubAssign for $name {
            fn sub_assign(&mut self, other: Self) {
                *self = *self - other;
            }
        }

        impl Mul<Fraction> for $name {
            type Output = Self;
            fn mul(self, fraction: Fraction) -> Self {
                self.scaled(fraction.0.into(), Fraction::ONE.0.into())
            }
        }

        impl Sum for $name {
            fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
                parts.fold(Self::ZERO, Add::add)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} {}", self.whole(), $symbol)
            }
        }
    };
}

quantity!(
    /// Microjoules. Signed, because a measurement may take back part of an estimate.
    Energy,
    "J"
);
quantity!(
    /// Microwatts.
    Power,
    "W"
);

impl Energy {
    /// How much of this energy, used evenly during `span`, was used before `until`.
    pub fn part(self, span: Range<Moment>, until: Moment) -> Self {
        self.scaled(micros(until.min(span.end).since(span.start)), micros(span.end.since(span.start)))
    }

    /// How much of this energy, used evenly during `span`, was used in `part` of that.
    pub fn during(self, span: &Range<Moment>, part: &Range<Moment>) -> Self {
        self.part(span.clone(), part.end) - self.part(span.clone(), part.start)
    }

    /// The mean power if this energy is used in `span`. Gives zero for an empty span.
    pub fn per(self, span: Duration) -> Power {
        Power(scale(self.0, MICRO, micros(span)))
    }

    /// This energy as a fraction of `whole`, clamped to between 0 and 1.
    pub fn of(self, whole: Self) -> Fraction {
        Fraction::new(self.0.max(0) as u64, whole.0.max(0) as u64)
    }

    /// How many times `unit` fits, to the nearest count.
    pub(crate) fn in_units_of(self, unit: Self) -> i64 {
        self.0.saturating_add(unit.0 / 2).checked_div(unit.0).unwrap_or(0)
    }
}

impl Power {
    /// NaN gives zero.
    pub fn from_watts(watts: f64) -> Self {
        Self((watts * MICRO as f64).round() as i64)
    }

    pub fn abs(self) -> Self {
        Self(self.0.saturating_abs())
    }

    pub fn distance(self, other: Self) -> Self {
        (self - other).abs()
    }

    /// How long this power takes to use `energy`.
    pub fn time_for(self, energy: Energy) -> Duration {
        Duration::from_micros(scale(energy.0, MICRO, self.0).max(0) as u64)
    }
}

impl Mul<Duration> for Power {
    type Output = Energy;
    fn mul(self, span: Duration) -> Energy {
        Energy(scale(self.0, micros(span), MICRO))
    }
}

/// A part of a whole, in billionths. It rounds down, so that parts never add up to more than the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fraction(pub u32);

impl Fraction {
    pub const ONE: Self = Self(1_000_000_000);

    /// `part / whole`, at most one. Gives zero if `whole` is zero.
    pub fn new(part: u64, whole: u64) -> Self {
        let billionths = (u128::from(part.min(whole)) * u128::from(Self::ONE.0)).checked_div(whole.into());
        Self(billionths.unwrap_or(0) as u32)
    }

    pub fn of_time(part: Duration, whole: Duration) -> Self {
        Self::new(micros(part) as u64, micros(whole) as u64)
    }

    /// What it leaves of the whole.
    pub fn rest(self) -> Self {
        Self(Self::ONE.0.saturating_sub(self.0))
    }

    pub fn of_duration(self, whole: Duration) -> Duration {
        Duration::from_micros(scale(micros(whole), self.0.into(), Self::ONE.0.into()) as u64)
    }

    /// To the nearest.
    pub fn percent(self) -> u32 {
        (f64::from(self.0) / 1e7).round() as u32
    }

    pub(crate) fn billionths(self) -> u64 {
        self.0.into()
    }

    /// This fraction, moved `weight` of the way to `target`.
    pub(crate) fn toward(self, target: Self, weight: Self) -> Self {
        let (from, to) = (i64::from(self.0), i64::from(target.0));
        Self((from + scale(to - from, weight.0.into(), Self::ONE.0.into())) as u32)
    }
}

/// A time on the node's monotonic clock, in microseconds. All processes of one boot agree on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

impl Moment {
    pub const BOOT: Self = Self(0);

    /// A time before the boot gives the boot.
    pub(crate) fn from_seconds(seconds: f64) -> Self {
        Self((seconds * MICRO as f64) as u64)
    }

    /// The seconds since the boot.
    pub fn seconds(self) -> f64 {
        self.0 as f64 / MICRO as f64
    }

    /// The time that has passed since `earlier`. Gives zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;
    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(micros(span) as u64))
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;
    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(micros(span) as u64))
    }
}
