//! The `sjoule` command.

fn main() {
    acct_gather_energy_sjoule::tool_main()
}
