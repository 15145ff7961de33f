//! `sjoule power-restore`: what the chassis does when power returns after an outage.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use clap::ValueEnum;
use clap::builder::PossibleValue;
use serde_json::json;

use super::{Outcome, SUCCESS, output, setup};
use crate::ipmi::chassis::{self, Policy};
use crate::ipmi::{Bmc, Error, Request};

/// Some BMCs store a policy a moment after they have accepted it.
const READS_BACK: usize = 3;
const BETWEEN_READS: Duration = Duration::from_millis(500);

const EXAMPLES: &str = "\
Examples:
  sjoule power-restore             show the policy
  sjoule power-restore always-off  for a compute node, whose cooling may not be back
  sjoule power-restore always-on   for a login or service host";

/// Show or set what the chassis does when power returns
///
/// Checks that the BMC supports the policy, sets it, and reads it back. It never switches the power
/// itself, and running it twice is harmless. It needs root.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The policy to set
    policy: Option<Policy>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    files: setup::Files,
}

fn name(policy: Policy) -> &'static str {
    match policy {
        Policy::AlwaysOn => "always-on",
        Policy::Previous => "previous",
        Policy::AlwaysOff => "always-off",
    }
}

impl ValueEnum for Policy {
    fn value_variants<'a>() -> &'a [Self] {
        &[Self::AlwaysOn, Self::Previous, Self::AlwaysOff]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(name(*self)).help(match self {
            Self::AlwaysOn => "Power on",
            Self::Previous => "Power on if it was on before the outage",
            Self::AlwaysOff => "Stay off",
        }))
    }
}

pub fn run(arguments: &Arguments) -> Outcome {
    let settings = arguments.files.settings();
    let chassis =
        Chassis { bmc: Arc::new(Bmc::new(settings.device, settings.timeout)), timeout: settings.timeout };
    let before = chassis.policy()?;
    let changed = match arguments.policy {
        // A BMC keeps the policy in flash, which need not be written at every boot.
        Some(wanted) if before != Some(wanted) => chassis.set(wanted).map(|()| true)?,
        _ => false,
    };
    let policy = arguments.policy.or(before).map(name);
    if arguments.json {
        output::json(&json!({ "policy": policy, "changed": changed }))?;
    } else {
        output::print(policy.unwrap_or("unknown"))?;
    }
    Ok(SUCCESS)
}

struct Chassis {
    bmc: Arc<Bmc>,
    timeout: Duration,
}

impl Chassis {
    /// `purpose` completes "cannot …".
    fn ask<T>(
        &self,
        purpose: &str,
        request: Request,
        decode: fn(&[u8]) -> Result<T, Error>,
    ) -> anyhow::Result<T> {
        // The transport's own timeout does not cover a driver that blocks in the send.
        let bmc = Arc::clone(&self.bmc);
        let reply = crate::os::within(self.timeout, move || bmc.insist(&request, |reply| Ok(reply.to_vec())));
        let answer = reply.unwrap_or(Err(Error::Timeout(self.timeout))).and_then(|reply| decode(&reply));
        answer.map_err(|error| anyhow!("cannot {purpose}: {}", crate::energy::Fault::from(error)))
    }

    fn policy(&self) -> anyhow::Result<Option<Policy>> {
        self.ask("read the policy", chassis::status_request(), chassis::decode_status)
    }

    fn set(&self, wanted: Policy) -> anyhow::Result<()> {
        let supported =
            self.ask("list the policies", chassis::policy_request(None), chassis::decode_supported)?;
        if !supported.contains(&wanted) {
            let names: Vec<_> = supported.into_iter().map(name).collect();
            let offer = if names.is_empty() { "none".to_owned() } else { names.join(" and ") };
            bail!("the BMC does not support {}; it supports {offer}", name(wanted));
        }
        self.ask("set the policy", chassis::policy_request(Some(wanted)), |_| Ok(()))?;
        let mut found = self.policy()?;
        for _ in 1..READS_BACK {
            if found != Some(wanted) {
                std::thread::sleep(BETWEEN_READS);
                found = self.policy()?;
            }
        }
        if found != Some(wanted) {
            let found = found.map_or("unknown", name);
            bail!(
                "the BMC accepted {}, but its policy is still {found}; set it in the BIOS instead",
                name(wanted)
            );
        }
        Ok(())
    }
}
