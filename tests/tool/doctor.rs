use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use insta::assert_snapshot;

use crate::slurm::{Daemon, Get, Release, Slurm};
use crate::support::{BmcFault, Node, plugin, wait_until};
use crate::{Ran, configure, install_script, ran, sjoule_unprivileged, with_rapl};

const SOUND: &str = "\
ClusterName=test
PluginDir=site:stock
SlurmdPidFile=slurmd.pid
AcctGatherEnergyType=acct_gather_energy/sjoule
AcctGatherNodeFreq=30
JobAcctGatherType=jobacct_gather/cgroup
AccountingStorageType=accounting_storage/slurmdbd
PrologFlags=Alloc,Contain
SelectType=select/cons_tres
NodeName=n[1-4] CPUs=64
PartitionName=all Nodes=n[1-4] OverSubscribe=EXCLUSIVE
";

const OURS: &str = "site/acct_gather_energy_sjoule.so";

/// Installs a sound Slurm 24.11, with the plugin.
fn install_slurm(node: &Node) {
    node.write("etc/slurm.conf", SOUND);
    install_script(node, "slurmd", "echo slurm-wlm 24.11.5");
    for folder in ["site", "stock"] {
        fs::create_dir(node.path(folder)).unwrap();
    }
    fs::copy(plugin(), node.path(OURS)).unwrap();
}

/// A node on which the doctor finds nothing. Its BMC is read each second, so that the reading is not stale by
/// any period that a test writes into the configuration.
fn sound_node() -> (Slurm, Daemon) {
    let slurm = Slurm::new(&["EnergyIPMIFrequency=1"]);
    install_slurm(&slurm.node);
    slurm.node.add_bmc(400);
    let slurmd = slurm.slurmd_at(400);
    (slurm, slurmd)
}

/// Each finding as "severity check". The exit status must agree with them.
#[track_caller]
fn findings_of(doctor: &Ran) -> Vec<String> {
    let describe = |finding: &serde_json::Value| {
        assert!(finding["message"] != "" && finding["remedy"] != "", "{doctor}");
        ["severity", "check"].map(|field| finding[field].as_str().unwrap()).join(" ")
    };
    let findings: Vec<_> = doctor.json()["findings"].as_array().unwrap().iter().map(describe).collect();
    let has_error = findings.iter().any(|finding| finding.starts_with("error"));
    assert_eq!(doctor.status, Some(has_error.into()), "{doctor}");
    findings
}

#[track_caller]
fn assert_finds(node: &Node, expected: &[&str]) -> Ran {
    let doctor = ran(node, "doctor --json");
    assert_eq!(findings_of(&doctor), expected, "{doctor}");
    doctor
}

#[test]
fn a_sound_node_passes_for_any_user() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    assert_snapshot!("sound", ran(node, "doctor --strict"));
    let mut command = sjoule_unprivileged(node, "doctor --json --state-dir state");
    assert_eq!(findings_of(&Ran::of(&mut command)), [""; 0]);
    fs::set_permissions(node.path("etc/acct_gather.conf"), Permissions::from_mode(0o000)).unwrap();
    assert_eq!(findings_of(&Ran::of(&mut command)), ["warning file"]);
}

#[test]
fn every_finding_has_its_place_and_its_remedy() {
    let node = Node::new();
    install_slurm(&node);
    install_script(&node, "slurmd", "echo slurm 19.05.5");
    node.write(
        "etc/slurm.conf",
        "PluginDir=stock\nSlurmdPidFile=none\nAcctGatherEnergyType=acct_gather_energy/sjoule,acct_gather_energy/gpu\n\
         JobAcctGatherType=jobacct_gather/none\nPrologFlags=Alloc\nSelectType=select/cons_res\nPartitionName=batch\n",
    );
    configure(
        &node,
        "EnergyIPMIFrequncy=30\nEnergyIPMITimeout=0\nProfileHDF5Dir=/x\nEnergyIPMIPassword=hunter2 hunter3=x y",
    );
    let doctor = ran(&node, "doctor");
    assert!(!doctor.to_string().contains("hunter"));
    assert_snapshot!("findings", doctor);
}

#[test]
fn a_password_that_has_slipped_into_another_value_is_not_shown() {
    let node = Node::new();
    for lines in ["EnergyIPMITimeout=10\\\nEnergyIPMIPassword=hunter2", "EnergySource= energyipmik_g=hunter2"]
    {
        configure(&node, lines);
        for command in ["doctor", "probe"] {
            let ended = ran(&node, command);
            ended.ended(1, "=… is not valid");
            assert!(!ended.to_string().contains("hunter2"), "{ended}");
        }
    }
}

#[test]
fn each_mistake_in_slurm_conf_is_found_alone() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    for (right, wrong, finding) in [
        ("PrologFlags=Alloc,Contain", "", "error prolog-flags"),
        ("PrologFlags=Alloc,Contain", "#PrologFlags=Contain", "error prolog-flags"),
        ("jobacct_gather/cgroup", "jobacct_gather/none", "error job-acct-gather"),
        ("/sjoule", "/sjoule,acct_gather_energy/rapl", "error energy-type"),
        ("=EXCLUSIVE", "=EXCLUSIVE TRESBillingWeights=\"CPU=1,energy=0.1\"", "error billing-weights"),
        ("/sjoule", "/SJoule", "error energy-type"),
        ("AcctGatherNodeFreq=30", "", "warning node-freq"),
        ("NodeFreq=30", "NodeFreq=0", "warning node-freq"),
        ("/slurmdbd", "/none", "warning accounting-storage"),
        (" OverSubscribe=EXCLUSIVE", "", "warning shared-nodes"),
        ("ClusterName=test", "AccountingStorageEnforce=limits,NoSteps", "error accounting-enforce"),
        ("ClusterName=test", "AccountingStorageEnforce=nojobs", "error accounting-enforce"),
        ("site:stock", "stock", "error plugin"),
        ("PrologFlags=Alloc,Contain", "Include missing.conf", "error file"),
        ("ClusterName", "\u{feff}ClusterName", "error syntax"),
    ] {
        node.write("etc/slurm.conf", SOUND.replace(right, wrong));
        assert_finds(node, &[finding]);
        assert_eq!(ran(node, "doctor --strict").status, Some(1));
    }
}

#[test]
fn files_are_read_as_slurm_reads_them() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    node.write("etc/parts/test.conf", "prologflags=\"CONTAIN\" # needed\r\n");
    for saved in [
        SOUND.replace('\n', "\r\n"),
        SOUND.to_lowercase(),
        SOUND.replace('=', " = ").trim_end().to_owned(),
        SOUND.replace("Alloc,", "Alloc,\\\r\n").replace(" Over", " \\\n    Over"),
        SOUND.replace("PrologFlags=Alloc,Contain", "include parts/%c.conf"),
        SOUND.replace("Alloc,Contain", "X11"),
        format!("JobAcctGatherType=none\n{SOUND}"),
    ] {
        node.write("etc/slurm.conf", saved);
        assert_finds(node, &[]);
    }
    node.write("etc/slurm.conf", [0xff, 0xfe, b'C', 0]);
    assert_finds(node, &["error file"]).ended(1, "UTF-16");
    ran(node, "doctor --config nowhere.conf").ended(1, "there is no nowhere.conf");
}

#[test]
fn the_configless_cache_is_found() {
    let node = Node::new();
    node.write("cache/slurm/conf/slurm.conf", SOUND);
    // In a mount namespace, with the cache as /run, and an /etc and a /usr/local that have no Slurm.
    let script = "mount --bind cache /run && mount -t tmpfs none /etc && mount -t tmpfs none /usr/local && exec \"$0\" doctor";
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, crate::SJOULE]);
    command.envs(node.command("").get_envs().filter_map(|(name, value)| Some((name, value?))));
    Ran::of(command.env_remove("SLURM_CONF").current_dir(node.path("")))
        .ended(1, "Checked /run/slurm/conf/slurm.conf");
}

#[test]
fn the_files_of_sites_that_used_the_stock_plugins_pass() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    node.write("etc/slurm.conf", format!("{SOUND}AcctGatherProfileType=acct_gather_profile/hdf5\nAcctGatherInterconnectType=acct_gather_interconnect/ofed"));
    for lines in [
        "InterconnectOFEDPort=1",
        "EnergyIPMIFrequency=300\nEnergyIPMIPowerSensors=Node=16,19;Socket0=16\nEnergyIPMIUsername=USER\nEnergyIPMIPassword=PASS",
        "EnergyIPMIFrequency=5s EnergyIPMICalcAdjustment=yes ProfileHDF5Dir=/var/profile",
        "energyipmifrequency=1\nenergyipmitimeout=10\nEnergyIPMIDriverType=OPENIPMI",
    ] {
        configure(node, lines);
        assert_finds(node, &[]);
    }
}

#[test]
fn a_plugin_that_slurm_would_not_load_is_found() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    let ours = fs::read(plugin()).unwrap();
    node.write("stock/acct_gather_energy_sjoule.so", &ours);
    assert_finds(node, &[]);
    node.write("stock/acct_gather_energy_sjoule.so", [&ours[..], b"newer"].concat());
    assert_finds(node, &["warning plugin-shadowed"]);
    node.write(OURS, &ours[..ours.len() / 2]);
    assert_finds(node, &["error plugin"]).ended(1, "is not a whole shared library");

    fs::copy(Release::NEWEST.stock_plugin(), node.path("stock/acct_gather_energy_xcc.so")).unwrap();
    let drop_in = SOUND.replace("/sjoule", "/xcc");
    node.write("etc/slurm.conf", &drop_in);
    assert_finds(node, &["error plugin", "error unknown-key"]).ended(1, "is not sjoule");
    symlink(plugin(), node.path("site/acct_gather_energy_xcc.so")).unwrap();
    assert_finds(node, &[]);
    node.write("etc/slurm.conf", drop_in.replace("site:stock", "stock:site"));
    assert_finds(node, &["error plugin-shadowed", "error unknown-key"]);
}

#[test]
fn without_plugin_dir_slurms_own_folder_is_checked() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    node.write("etc/slurm.conf", SOUND.replace("PluginDir=site:stock", ""));
    node.write("lib/x86_64-linux-gnu/slurm-wlm/libslurmfull.so", "");
    let misnamed = node
        .write("lib/x86_64-linux-gnu/slurm-wlm/libacct_gather_energy_sjoule.so", fs::read(plugin()).unwrap());
    assert_finds(node, &["error plugin"]).ended(1, "rename ");
    fs::rename(&misnamed, misnamed.with_file_name("acct_gather_energy_sjoule.so")).unwrap();
    assert_finds(node, &[]);
}

#[test]
fn shares_of_gpus_need_confined_devices() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    configure(node, "EnergyAttribution=share");
    let shared = SOUND.replace(" OverSubscribe=EXCLUSIVE", "\nTaskPlugin=task/affinity,task/cgroup");
    node.write("etc/slurm.conf", &shared);
    assert_finds(node, &[]);
    node.write("etc/slurm.conf", shared + "GresTypes=gpu");
    assert_finds(node, &["warning constrain-devices"]);
    node.write("etc/cgroup.conf", "constraindevices=Yes");
    assert_finds(node, &[]);
}

#[test]
fn a_missing_ipmi_driver_is_found_where_there_should_be_a_bmc() {
    let node = Node::new();
    install_slurm(&node);
    node.add_gpu(250);
    assert_finds(&node, &["warning sampler", "warning meter"]).ended(0, "only the GPUs have meters");
    configure(&node, "EnergyGPUs=ignore");
    assert_finds(&node, &["error meter", "warning sampler"]);
    node.write("/sys/firmware/dmi/entries/38-0/type", "38");
    node.write("/sys/module/ipmi_si/initstate", "live");
    assert_finds(&node, &["error meter", "warning sampler", "warning kernel-module"])
        .ended(1, "modprobe -a ipmi_devintf`");
    configure(&node, "EnergyGPUs=ignore\nEnergyIPMITimeout=5");
    assert_finds(&node, &["error kernel-module", "error meter", "warning sampler"]);
}

#[test]
fn a_long_period_matters_only_to_a_meter_of_watts() {
    let node = Node::new();
    install_slurm(&node);
    let bmc = node.add_bmc(400);
    configure(&node, "EnergyIPMIFrequency=30");
    assert_finds(&node, &["warning sampler"]);
    bmc.set("xcc", 0);
    assert_finds(&node, &["error long-period", "warning sampler"]);
}

#[test]
fn our_keys_are_found_at_a_site_that_has_gone_back_to_a_stock_plugin() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    node.write("etc/slurm.conf", SOUND.replace("/sjoule", "/rapl"));
    configure(node, "EnergyIPMITimeout=5");
    assert_finds(node, &["error energy-type", "error unknown-key", "error unknown-key"]);
    fs::copy(Release::NEWEST.stock_plugin(), node.path("stock/acct_gather_energy_ipmi.so")).unwrap();
    node.write("etc/slurm.conf", SOUND.replace("/sjoule", "/ipmi"));
    assert_finds(node, &["error plugin", "error unknown-key"]).ended(1, "EnergyStateDir is a key of sjoule");
}

#[test]
fn a_limit_on_energy_in_the_database_gets_a_warning() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    let answer = |qos: &str| {
        let body = format!("case $4 in association) echo 'physics|ada|cpu=9||||';; qos) echo '{qos}';; esac");
        install_script(node, "sacctmgr", &body);
    };
    answer("energy=1|cpu=1||||||");
    assert_finds(node, &[]);
    answer("long|cpu=1,energy=500||||||");
    assert_finds(node, &["warning energy-limit"]).ended(0, "GrpTRESMins of qos long");
    assert_eq!(findings_of(&ran(node, "doctor --json --local")), [""; 0]);
    install_script(node, "sacctmgr", "exit 1");
    assert_finds(node, &[]).ended(0, "were not checked");
}

#[test]
fn what_would_spoil_a_bill_or_a_budget_gets_a_warning() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    let prices = node.write("prices.csv", "time,price\n2025-05-31T22:00Z,0.3\n2025-05-31T23:00Z,0.3\n");
    node.write("/etc/sjoule.conf", format!("Price={} CarbonIntensity=0.38", prices.display()));
    assert_finds(node, &["warning rate-unit", "warning rate-file"])
        .ended(0, "prices.csv has no price after 2025-0");

    let budgets = node.write("budgets.csv", "physics,5,2025-01-01,\n");
    node.write("/etc/sjoule.conf", format!("Budgets={}", budgets.display()));
    assert_finds(node, &["warning budget-enforce"]);
    node.write("etc/slurm.conf", format!("{SOUND}AccountingStorageEnforce=associations,safe"));
    assert_finds(node, &[]);
    install_script(node, "sacctmgr", "case $* in *Name,GrpJobs) printf 'normal|\\nlong|40\\n'; esac");
    node.write("budgets.csv", "physics,much,2025-01-01,\n");
    assert_finds(node, &["warning bad-value", "warning budget-qos"]).ended(0, "the jobs of the QOS long");
}

#[test]
fn the_nodes_own_file_is_checked_and_applied() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    let write = |text: &str, mode| {
        fs::set_permissions(node.write("/etc/sjoule.conf", text), Permissions::from_mode(mode)).unwrap();
    };
    write("\u{feff}EnergyCalibration=1.1\r\nPrice=0.3 PUE=1.2", 0o644);
    assert_eq!(assert_finds(node, &[]).json()["meter"]["calibration"], 1.1);
    for (text, finding, remedy) in [
        ("EnergyCalibraton=1.1", "error unknown-key", "write EnergyCalibration"),
        ("EnergyCalibration=3", "error bad-value", "/etc/sjoule.conf:1"),
        ("PUE=0.5", "error bad-value", "PUE"),
        ("EnergyMaxWatts=5 000", "error syntax", "remove the space"),
        ("EnergyMaxWatts=200", "error max-watts", "twice the node's rating"),
        ("EnergyAttribution=share EnergyIdleWatts=900", "error idle-watts", "remove EnergyIdleWatts"),
        ("EnergyXCCFake=yes", "error fake-meter", "remove EnergyXCCFake"),
    ] {
        write(text, 0o644);
        assert_finds(node, &[finding]).ended(1, remedy);
    }
    write("PEU=1.2", 0o644);
    assert!(ran(node, "report").stderr.contains("PEU is unknown"));
    write("", 0o666);
    assert_finds(node, &["error file"]).ended(1, "chmod go-w");
    write("", 0o644);
    configure(node, "PUE=1.2");
    assert_finds(node, &["error unknown-key"]).ended(1, "move it to /etc/sjoule.conf");
}

#[test]
fn a_folder_that_slurmd_cannot_use_is_an_error() {
    let node = Node::new();
    install_slurm(&node);
    node.add_bmc(400);
    configure(&node, &format!("EnergyRecordDir={}", node.path("records").display()));
    assert_finds(&node, &["error record-dir", "warning sampler"]);
    for folder in ["records", "state"] {
        fs::create_dir(node.path(folder)).unwrap();
        fs::set_permissions(node.path(folder), Permissions::from_mode(0o777)).unwrap();
    }
    assert_finds(&node, &["error state-dir", "warning sampler"]).ended(1, "chmod go-w");
}

#[test]
fn a_meter_of_the_processors_is_partial_and_must_not_hide_the_gpus() {
    let node = Node::new();
    install_slurm(&node);
    node.add_gpu(250);
    with_rapl(&node, || {
        let doctor = assert_finds(&node, &["warning sampler", "warning partial-meter"]);
        assert_eq!(doctor.json()["meter"]["covers"], "processors");
        configure(&node, "EnergyGPUs=ignore");
        assert_finds(&node, &["error gpu-setting", "warning sampler", "warning partial-meter"]);
    });
}

#[test]
fn a_file_with_a_million_bad_lines_gets_a_short_answer() {
    let node = Node::new();
    node.write("etc/slurm.conf", "not a setting\n".repeat(1_000_000));
    let doctor = ran(&node, "doctor --json");
    doctor.ended(1, "the rest was not read");
    assert!(findings_of(&doctor).len() < 30, "{doctor}");
}

#[test]
fn a_meter_that_fails_and_a_slurmd_that_dies_are_errors() {
    let slurm = Slurm::new(&[]);
    let node = &slurm.node;
    install_slurm(node);
    let bmc = node.add_bmc(400);
    let mut slurmd = slurm.slurmd_at(400);
    let mut await_findings = |expected: &[&str]| {
        wait_until(&format!("the doctor finds {expected:?}"), || {
            slurmd.get(Get::NodeEnergyUp);
            findings_of(&ran(node, "doctor --json")) == expected
        });
    };
    bmc.set_fault(BmcFault::Busy);
    await_findings(&["error failing-meter"]);
    ran(node, "doctor").ended(1, "xcc is failing: the BMC is busy (completion code 0xC0)");
    bmc.heal();
    await_findings(&[]);
    slurmd.kill();
    assert_finds(node, &["error stale-meter"]);
}

#[test]
fn the_set_up_of_gpu_limits_is_checked() {
    let (Slurm { node, .. }, _slurmd) = &sound_node();
    configure(node, "EnergyGPUDefaultLimit=250");
    assert_finds(node, &["warning gpu-limits"]);
    configure(node, "EnergyGPULimits=yes");
    assert_finds(node, &["error gpu-limits"]);
    fs::copy(plugin(), node.path("stock/acct_gather_energy_sjoule.so")).unwrap();
    let copy = format!("optional {}", node.path("stock/acct_gather_energy_sjoule.so").display());
    node.write("etc/plugstack.conf", "# optional acct_gather_energy_sjoule.so\ninclude plug*.d/*.conf\n");
    node.write("etc/plugstack.d/.old.conf", "required acct_gather_energy_sjoule.so");
    std::os::unix::fs::symlink(node.path(OURS), node.path("stock/link.so")).unwrap();
    let link = format!("optional {}", node.path("stock/link.so").display());
    let unread = ["error plugstack", "error gpu-limits"];
    for (line, expected) in [
        ("\toptional  acct_gather_energy_sjoule.so # limits", &[][..]),
        ("required acct_gather_energy_sjoule.so\n", &["warning plugstack"]),
        (&copy, &["error plugstack"]),
        (&link, &[]),
        ("optional acct_gather_energy_sjoule.so\r\n", &unread),
        ("acct_gather_energy_sjoule.so", &unread),
        ("include ../plugstack.conf", &["error gpu-limits"]),
    ] {
        node.write("etc/plugstack.d/sjoule.conf", line);
        assert_finds(node, expected);
    }
    node.write("etc/plugstack.conf", "optional acct_gather_energy_sjoule.so");
    node.write("etc/slurm.conf", SOUND.replace("Contain", "RunInJob"));
    assert_finds(node, &["error gpu-limits"]);
}
