//! The options that choose the jobs of a bill: its files, its period and its filters.

use std::path::PathBuf;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use sjoule_billing::bill::{BillTerms, Cluster, Input};
use sjoule_billing::run_energy::DEFAULT_MAX_WATTS;
use sjoule_billing::slurm::accounts::AccountTree;
use sjoule_billing::slurm::config::{self, Visible};
use sjoule_billing::slurm::sacct;
use sjoule_billing::time::{self, BillingPeriod};

use super::site::Defaults;
use super::{cluster, rates};

const USUAL_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(clap::Args)]
#[group(id = "jobs")]
pub struct Arguments {
    /// Saved output of sacct, or - for stdin
    #[arg(value_name = "FILE", long_help = format!("Saved output of sacct, or - for stdin\n\nBest made with: sacct -aDP -S TIME -o {}", sacct::FORMAT))]
    files: Vec<PathBuf>,
    /// The period's start, in any form that sacct takes; by default 30 days ago, and none for files
    #[arg(short = 'S', long, value_name = "TIME", value_parser = time::parse)]
    since: Option<Timestamp>,
    /// The period's end, which it does not include; by default now, and none for files
    #[arg(short = 'E', long, value_name = "TIME", value_parser = time::parse)]
    until: Option<Timestamp>,
    /// Split each job over the time in which it ran, and do not bill all of it at its end
    #[arg(long)]
    prorate: bool,
    /// Only the jobs of these users
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    user: Vec<String>,
    /// Only the jobs of these accounts
    #[arg(short = 'A', long, value_name = "NAMES", value_delimiter = ',')]
    account: Vec<String>,
    /// Accounts include their sub-accounts, as sacctmgr has them
    #[arg(long)]
    pub tree: bool,
    #[command(flatten)]
    rates: rates::Arguments,
    /// A job that averages more than this on each node is impossible
    #[arg(long, value_name = "WATTS", default_value_t = DEFAULT_MAX_WATTS, value_parser = clap::value_parser!(u32).range(1..))]
    max_watts: u32,
    #[command(flatten)]
    cluster: cluster::Arguments,
}

impl Arguments {
    pub fn read(&self, defaults: &Defaults) -> anyhow::Result<(BillTerms, Cluster)> {
        let input = if self.files.is_empty() {
            Input::Sacct { now: time::now() }
        } else {
            Input::Files(self.files.clone())
        };
        let (zone, now) = (TimeZone::system(), input.now());
        let rates = self.rates.load(defaults)?;
        let period =
            BillingPeriod::new(self.since.or(now.map(|now| now - USUAL_PERIOD)), self.until.or(now), &zone)?;
        let mut cluster = self.cluster.read(!input.is_saved());
        if config::own_name().is_some_and(|name| self.user == [name]) {
            cluster.visible = Visible::All;
        }
        let terms = BillTerms {
            input,
            users: self.user.clone(),
            accounts: self.account.clone(),
            tree: self.tree.then(|| AccountTree::read(cluster.name.as_deref(), &self.account)).transpose()?,
            period,
            zone,
            prorate: self.prorate,
            rates,
            max_watts: self.max_watts,
            ..BillTerms::default()
        };
        Ok((terms, cluster))
    }
}
