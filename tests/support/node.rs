//! A node of stand-in hardware, which a test can change while the product runs on it.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::stat::{Mode, umask};
use nix::time::ClockId;
use tempfile::TempDir;

use super::CBuild;

/// A folder whose `dev` and `sys` hide the machine's own meters from the commands that run on it.
///
/// `paths.c` lists the paths that it replaces. It starts with no hardware, and any user can use it.
pub struct Node {
    root: TempDir,
}

impl Node {
    pub fn new() -> Self {
        // sjoule trusts no folder that the group may write to, and many users have a umask of 002.
        umask(Mode::from_bits_truncate(0o022));
        let node = Self { root: tempfile::Builder::new().prefix("sjoule-").tempdir().unwrap() };
        set_mode(node.root.path(), 0o755);
        for folder in ["dev", "lib"] {
            fs::create_dir(node.path(folder)).unwrap();
        }
        let nvml = Settings::create(node.path("nvml"));
        nvml.set("driver", "550.54.15");
        nvml.set("cuda", 12040);
        nvml.set("count", 0);
        nvml.set("loads", "");
        // Copies, because another user may be unable to reach the checkout.
        for (name, sources) in [
            ("libstand-in.so", &["tests/support/paths.c", "tests/support/bmc.c"][..]),
            ("libnvidia-ml.so.1", &["tests/support/nvml.c"]),
        ] {
            fs::copy(CBuild::library(name, sources).compile(), node.path("lib").join(name)).unwrap();
        }
        // The machine's own is for another processor than the emulated plugin.
        if std::env::var_os("SJOULE_TEST_TARGET").is_some() {
            fs::create_dir_all(node.path("programs/bin")).unwrap();
            let program = CBuild::program("true", &["tests/support/true.c"]).compile();
            std::os::unix::fs::symlink(program, node.path("programs/bin/true")).unwrap();
        }
        node
    }

    /// Where the node keeps `path`, such as `/dev/ipmi0`. Tests may keep their own files here too.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path.trim_start_matches('/'))
    }

    /// Writes a file, such as `/sys/class/powercap/intel-rapl:0/name`, and the folders above it.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// A command that sees this node's hardware.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .env("STAND_IN_NODE", self.root.path())
            .env("LD_PRELOAD", self.path("lib/libstand-in.so"))
            .env("LD_LIBRARY_PATH", self.path("lib"));
        command
    }

    /// Adds a Lenovo BMC that has both the XCC counter and DCMI. As with the real driver, only its
    /// owner may open `/dev/ipmi0`.
    pub fn add_bmc(&self, watts: u64) -> Bmc {
        let bmc = Bmc(Settings::create(self.path("bmc")));
        bmc.0.restart_counter(watts, 1_000_000_000);
        bmc.0.set("requests", "");
        bmc.set("policy", 1);
        for module in ["ipmi_msghandler", "ipmi_si", "ipmi_devintf"] {
            self.write(&format!("/sys/module/{module}/initstate"), "live\n");
        }
        set_mode(&self.write("/dev/ipmi0", ""), 0o600);
        bmc
    }

    /// Adds an A100 at the next index, with the same minor number.
    pub fn add_gpu(&self, watts: u64) -> Gpu {
        self.add_gpu_with_minor(watts, self.nvml().get("count").parse().unwrap())
    }

    /// Adds an A100 at the next index, as `/dev/nvidia<minor>`.
    pub fn add_gpu_with_minor(&self, watts: u64, minor: u32) -> Gpu {
        let index: u32 = self.nvml().get("count").parse().unwrap();
        let gpu = Gpu(Settings::create(self.path(&format!("gpu{index}"))));
        gpu.0.restart_counter(watts, 5_000_000);
        gpu.set("index", index);
        gpu.set("minor", minor);
        gpu.set("uuid", format!("GPU-{:08x}-1111-2222-3333-444455556666", 0xa000_0000 + index));
        gpu.set("pci", format!("0000:{:02x}:00.0", 0x1a + 0x10 * minor));
        for (name, value) in A100 {
            gpu.set(name, value);
        }
        self.nvml().set("count", index + 1);
        self.write("/sys/module/nvidia/initstate", "live\n");
        for device in ["/dev/nvidiactl", &format!("/dev/nvidia{minor}")] {
            set_mode(&self.write(device, ""), 0o666);
        }
        gpu
    }

    /// Adds a device of the PCI class for GPUs, with these files in its folder. If any of them is under
    /// `hwmon/`, `driver` has brought it up.
    pub fn add_card(&self, bus: u8, (vendor, model): (u16, u16), driver: &str, files: &[(&str, &str)]) {
        let address = format!("0000:{bus:02x}:00.0");
        let (device, chip) = (format!("/sys/devices/{address}"), format!("hwmon/hwmon{bus}"));
        let put = |file: &str, text: &str| self.write(&format!("{device}/{file}"), format!("{text}\n"));
        let link = |from: &str, to: &str| {
            fs::create_dir_all(self.path(from).parent().unwrap()).unwrap();
            std::os::unix::fs::symlink(self.path(to), self.path(from)).unwrap();
        };
        put("class", "0x038000");
        put("vendor", &format!("{vendor:#06x}"));
        put("device", &format!("{model:#06x}"));
        link(&format!("/sys/bus/pci/devices/{address}"), &device);
        self.write(&format!("/sys/bus/pci/drivers/{driver}/bind"), "");
        link(&format!("{device}/driver"), &format!("/sys/bus/pci/drivers/{driver}"));
        files.iter().for_each(|(file, text)| _ = put(&file.replace("hwmon", &chip), text));
        if self.path(&device).join(&chip).exists() {
            put(&format!("{chip}/name"), driver);
            link(&format!("{device}/{chip}/device"), &device);
            link(&format!("/sys/class/{chip}"), &format!("{device}/{chip}"));
        }
    }

    /// Makes NVML fail to start, or with `None` lets it start again.
    pub fn fail_nvml(&self, status: Option<NvmlStatus>) {
        self.nvml().set("init", status.map(NvmlStatus::setting).unwrap_or_default());
    }

    /// How many processes have loaded NVML.
    pub fn nvml_loads(&self) -> usize {
        self.nvml().get("loads").len()
    }

    fn nvml(&self) -> Settings {
        Settings(self.path("nvml"))
    }
}

/// How a BMC can fail.
#[derive(Clone, Copy, Debug)]
pub enum BmcFault {
    /// It takes requests and never answers.
    Mute,
    /// It answers with completion code 0xC0.
    Busy,
    /// The call that sends a request does not return until the BMC is healed.
    Stuck,
}

/// The BMC behind a node's `/dev/ipmi0`.
pub struct Bmc(Settings);

impl Bmc {
    /// Changes one of the settings that `bmc.c` reads: `xcc` (0 removes the command),
    /// `delay_ms`, `policy`, `supported_policies` (a mask) or `forgets_policy`.
    pub fn set(&self, name: &str, value: u32) {
        self.0.set(name, value);
    }

    pub fn set_watts(&self, watts: u64) {
        self.0.set_watts(watts);
    }

    /// The true energy, on the counter's scale but without its wrap.
    pub fn joules(&self) -> f64 {
        self.0.millijoules_at(monotonic_micros()) as f64 / 1000.0
    }

    pub fn set_fault(&self, fault: BmcFault) {
        self.0.set("fault", format!("{fault:?}").to_lowercase());
    }

    pub fn heal(&self) {
        self.0.set("fault", "");
    }

    /// The power restore policy: 0 is always off, 1 previous, 2 always on.
    pub fn policy(&self) -> u8 {
        self.0.get("policy").parse().unwrap()
    }

    /// Every request so far, as in `3A 32 04 02 00 00 00`.
    pub fn requests(&self) -> Vec<String> {
        self.0.get("requests").lines().map(str::to_owned).collect()
    }

    /// How many calls have got stuck in it so far.
    pub fn stuck_calls(&self) -> usize {
        self.0.get("stuck_calls").len()
    }
}

/// NVML's failures, by its own numbers.
#[derive(Clone, Copy, Debug)]
pub enum NvmlStatus {
    NotSupported = 3,
    GpuLost = 15,
    VersionMismatch = 18,
}

impl NvmlStatus {
    fn setting(self) -> String {
        format!("error {}", self as u32)
    }
}

/// What a new GPU answers. `nvml.c` shows which call reads each setting.
const A100: [(&str, &str); 20] = [
    ("name", "NVIDIA A100-SXM4-40GB"),
    ("memory", "42949672960 1073741824"),
    ("capability", "8.0"),
    ("cores", "6912"),
    ("clocks", "1095 1095 1215 585"),
    ("max_clocks", "1410 1410 1215 1290"),
    ("utilization", "97 40"),
    ("limit_milliwatts", "400000"),
    ("limit_range", "100000 400000"),
    ("ecc", "1 1"),
    ("corrected_errors", "0"),
    ("uncorrected_errors", "0"),
    ("compute_mode", "0"),
    ("mig", "0 0"),
    ("peer_status", "0"),
    ("power", ""),
    ("energy", ""),
    ("pids", ""),
    ("graphics_pids", ""),
    ("mps_pids", ""),
];

/// One GPU of a node.
pub struct Gpu(Settings);

impl Gpu {
    /// Changes what one call answers.
    pub fn set(&self, name: &str, value: impl Display) {
        self.0.set(name, value);
    }

    /// Makes one call fail: `fail("energy", NotSupported)` gives a GPU from before Volta.
    pub fn fail(&self, name: &str, status: NvmlStatus) {
        self.set(name, status.setting());
    }

    /// Makes one call block until its setting changes.
    pub fn stick_in(&self, name: &str) {
        self.set(name, "stuck");
    }

    /// Makes every call fail, as when the GPU falls off the bus.
    pub fn lose(&self) {
        self.fail("fault", NvmlStatus::GpuLost);
    }

    /// Makes every call block.
    pub fn stick(&self) {
        self.stick_in("fault");
    }

    /// Undoes `lose` and `stick`.
    pub fn heal(&self) {
        self.set("fault", "");
    }

    pub fn set_watts(&self, watts: u64) {
        self.0.set_watts(watts);
    }

    /// The true energy, on the counter's scale.
    pub fn joules(&self) -> f64 {
        self.0.millijoules_at(monotonic_micros()) as f64 / 1000.0
    }

    /// Restarts the energy counter at 0, as reloading the driver does.
    pub fn reset_counter(&self) {
        self.0.restart_counter(self.0.load().0, 0);
    }

    /// Sets the processes that compute on it.
    pub fn set_pids(&self, pids: &[u32]) {
        self.set("pids", pids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "));
    }

    pub fn uuid(&self) -> String {
        self.0.get("uuid")
    }

    /// How many calls have got stuck in it so far.
    pub fn stuck_calls(&self) -> usize {
        self.0.get("stuck_calls").len()
    }
}

/// A device's folder of settings, as `settings.h` reads it.
struct Settings(PathBuf);

impl Settings {
    fn create(folder: PathBuf) -> Self {
        fs::create_dir(&folder).unwrap();
        let settings = Self(folder);
        settings.set("stuck_calls", "");
        settings
    }

    fn get(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap()
    }

    /// Replaces the file whole, so that a running stand-in never sees half of it.
    fn set(&self, name: &str, value: impl Display) {
        let new = self.0.join(format!("{name}.new"));
        fs::write(&new, value.to_string()).unwrap();
        set_mode(&new, 0o666);
        fs::rename(new, self.0.join(name)).unwrap();
    }

    /// The watts, and the millijoules at a time in monotonic microseconds.
    fn load(&self) -> (u64, u64, u64) {
        let load: Vec<u64> = self.get("load").split(' ').map(|number| number.parse().unwrap()).collect();
        (load[0], load[1], load[2])
    }

    fn restart_counter(&self, watts: u64, millijoules: u64) {
        self.set("load", format!("{watts} {millijoules} {}", monotonic_micros()));
    }

    fn millijoules_at(&self, micros: u64) -> u64 {
        let (watts, millijoules, since) = self.load();
        millijoules + watts * micros.saturating_sub(since) / 1000
    }

    fn set_watts(&self, watts: u64) {
        // One timestamp for both the old load and the new, or the time between would be lost.
        let now = monotonic_micros();
        self.set("load", format!("{watts} {} {now}", self.millijoules_at(now)));
    }
}

fn monotonic_micros() -> u64 {
    Duration::from(ClockId::CLOCK_MONOTONIC.now().unwrap()).as_micros().try_into().unwrap()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}
