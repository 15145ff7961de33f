//! The `sjoule` command.

fn main() -> std::process::ExitCode {
    acct_gather_energy_sjoule::tool_main()
}
