//! The chassis's power restore policy (IPMI 2.0, sections 28.2 and 28.8).

use super::{Error, Request, field};

/// What the chassis does when power returns. The numbers are IPMI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    AlwaysOff = 0,
    Previous = 1,
    AlwaysOn = 2,
}

impl Policy {
    const ALL: [Self; 3] = [Self::AlwaysOff, Self::Previous, Self::AlwaysOn];
}

/// In place of a policy, it leaves the policy as it is.
const NO_CHANGE: u8 = 3;

pub fn status_request() -> Request {
    Request::new(0x00, 0x01, &[])
}

/// The policy in force, unless the BMC calls it unknown.
pub fn decode_status(reply: &[u8]) -> Result<Option<Policy>, Error> {
    let [power_state] = field(reply, 0)?;
    Ok(Policy::ALL.into_iter().find(|&policy| policy as u8 == (power_state >> 5) & 0b11))
}

/// Sets `policy`, or with `None` changes nothing. The reply to both lists the supported policies.
pub fn policy_request(policy: Option<Policy>) -> Request {
    Request::new(0x00, 0x06, &[policy.map_or(NO_CHANGE, |policy| policy as u8)])
}

pub fn decode_supported(reply: &[u8]) -> Result<Vec<Policy>, Error> {
    let [mask] = field(reply, 0)?;
    Ok(Policy::ALL.into_iter().filter(|&policy| mask & (1 << policy as u8) != 0).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_is_bits_6_and_5_whatever_the_others_are() {
        let read = [0x9f, 0x21, 0xdf, 0x61].map(|state| decode_status(&[state, 0, 0]).unwrap());
        assert_eq!(read, [Some(Policy::AlwaysOff), Some(Policy::Previous), Some(Policy::AlwaysOn), None]);
        assert!(decode_status(&[]).is_err());
    }

    #[test]
    fn each_bit_of_the_mask_is_a_policy() {
        assert_eq!(decode_supported(&[0xf5]).unwrap(), [Policy::AlwaysOff, Policy::AlwaysOn]);
        assert!(decode_supported(&[]).is_err());
    }
}
