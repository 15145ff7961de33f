//! `sjoule power-restore`: what the chassis does when power returns after an outage.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use serde_json::json;
use sjoule_node::ipmi::chassis::{self, Policy};
use sjoule_node::ipmi::{Bmc, Error, Request};

use crate::ui::output;
use crate::{Outcome, SUCCESS, setup};

/// Some BMCs store a policy a moment after they have accepted it, so it is read back this many more times.
const RETRIES: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(500);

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
    #[arg(value_parser = policy_parser())]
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

fn policy_parser() -> impl TypedValueParser<Value = Policy> {
    const POLICIES: [(Policy, &str); 3] = [
        (Policy::AlwaysOn, "Power on"),
        (Policy::Previous, "Power on if it was on before the outage"),
        (Policy::AlwaysOff, "Stay off"),
    ];
    let values = POLICIES.map(|(policy, help)| PossibleValue::new(name(policy)).help(help));
    let find =
        |given: String| POLICIES.into_iter().map(|(policy, _)| policy).find(|&policy| name(policy) == given);
    PossibleValuesParser::new(values).try_map(move |given| find(given).ok_or("no such policy"))
}

pub fn run(arguments: &Arguments) -> Outcome {
    let settings = arguments.files.settings();
    let chassis =
        Chassis { bmc: Arc::new(Bmc::new(settings.device, settings.timeout)), timeout: settings.timeout };
    let before = chassis.policy()?;
    let changed = match arguments.policy {
        // A BMC keeps the policy in flash memory, so do not write it again at every boot.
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
        let reply = sjoule_node::os::within(self.timeout, move || {
            bmc.ask_with_retries(&request, |reply| Ok(reply.to_vec()))
        });
        let answer = reply.unwrap_or(Err(Error::Timeout(self.timeout))).and_then(|reply| decode(&reply));
        answer.map_err(|error| anyhow!("cannot {purpose}: {}", sjoule_energy::Fault::from(error)))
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
        for _ in 0..RETRIES {
            if found != Some(wanted) {
                std::thread::sleep(RETRY_PAUSE);
                found = self.policy()?;
            }
        }
        let [found, wanted] = [found.map_or("unknown", name), name(wanted)];
        ensure!(
            found == wanted,
            "the BMC accepted {wanted}, but its policy is still {found}; set it in the BIOS instead"
        );
        Ok(())
    }
}
