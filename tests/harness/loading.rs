//! Loading, configuration and unloading.

use super::*;

#[test]
fn one_binary_loads_in_every_series() {
    let years = [20, 21, 22, 23, 23, 24, 24, 25, 25, 26, 26];
    let months = [11, 8, 5, 2, 11, 5, 11, 5, 11, 5, 11];
    for ((major, minor), api) in years.into_iter().zip(months).zip(36..) {
        let slurm = Slurm::of_release(Release([major, minor, 7], api), &[]);
        let mut slurmctld = slurm.spawn(Role::Slurmctld, &[]);
        assert_eq!(slurmctld.try_load(&slurm.plugin), "acct_gather_energy/sjoule", "{major}.{minor}");
        slurmctld.configure(&slurm.conf);
        assert_eq!(slurmctld.logged("error"), [""; 0], "{major}.{minor}");
        slurmctld.stop();
    }
}

#[test]
fn on_an_unknown_series_it_loads_accepts_its_keys_logs_one_error_and_gives_no_energy() {
    // The last is out of step with the half-yearly releases, so its number cannot be guessed.
    for release in [Release([20, 2, 7], 35), Release([27, 5, 3], 47), Release([28, 2, 1], 48)] {
        for has_stock_plugin in [true, false] {
            let slurm = Slurm::of_release(release, &["EnergySource=xcc", "EnergyIPMIFrequency=never"]);
            let bmc = slurm.node.add_bmc(400);
            if !has_stock_plugin {
                fs::remove_file(slurm.node.path("lib/auth_munge.so")).unwrap();
            }
            for (role, errors) in [(Role::Slurmctld, 1), (Role::Slurmd, 1), (Role::Slurmstepd, 0)] {
                let mut daemon = slurm.start(role);
                // The stand-in aborts if a get writes to its record.
                for call in ["set 8", "set 3", "set 2", "update", "get 0", "get 1", "get 6", "get 7"] {
                    assert_eq!(daemon.call(call), "-1", "{release:?}: {call}");
                }
                assert_eq!(daemon.get(Get::SensorCount), [1]);
                assert_eq!(daemon.list("conf_values"), [""; 0]);
                assert_eq!(daemon.logged("error").len(), errors, "{release:?}: {role:?}");
                assert_eq!(errors_with(&daemon, "is not supported, only 20.11 to 26.11"), errors);
                assert!(daemon.plugin_threads().is_empty());
                daemon.stop();
            }
            assert!(bmc.requests().is_empty() && !slurm.node.path("state").exists());
        }
    }
}

#[test]
fn the_version_comes_from_a_loaded_plugin_of_the_hosts_series() {
    let release = Release([24, 11, 3], 42);
    let slurm = Slurm::of_release(release, &[]);
    // What is installed is a later release than the one that runs.
    fs::copy(Release([24, 11, 4], 42).stock_plugin(), slurm.node.path("lib/auth_munge.so")).unwrap();
    let mut slurmd = slurm.spawn(Role::Slurmd, &[]);
    for loaded in [Release([23, 2, 1], 39), release, Release([25, 5, 2], 43)] {
        slurmd.call(&format!("load_stock {}", loaded.stock_plugin().display()));
    }
    slurmd.load(&slurm.plugin);
    slurmd.stop();
}

#[test]
fn with_no_stock_plugin_the_version_comes_from_the_text_in_slurms_library() {
    let slurm = Slurm::of_release(Release([24, 11, 4], 42), &[]);
    fs::remove_file(slurm.node.path("lib/auth_munge.so")).unwrap();
    slurm.node.add_bmc(400);
    slurm.slurmd_at(400).stop();
}

#[test]
fn where_nothing_tells_the_version_it_claims_the_first_release_of_the_series() {
    for (release, name) in [(Release([24, 11, 0], 42), b"24.11.0"), (Release([27, 5, 0], 47), b"27.05.0")] {
        let slurm = Slurm::of_release(release, &[]);
        fs::remove_file(slurm.node.path("lib/auth_munge.so")).unwrap();
        let mut library = fs::read(slurm.node.path("lib/libslurmfull.so")).unwrap();
        while let Some(at) = library.windows(name.len()).position(|text| text == name) {
            library[at] = b'x';
        }
        slurm.node.write("lib/libslurmfull.so", library);
        slurm.start(Role::Slurmctld).stop();
    }
}

#[test]
fn installed_as_xcc_it_says_that_there_is_no_bmc() {
    let mut slurm = Slurm::new(&[]);
    let drop_in = slurm.node.path("lib/acct_gather_energy_xcc.so");
    std::os::unix::fs::symlink(&slurm.plugin, &drop_in).unwrap();
    slurm.plugin = drop_in;
    let mut slurmd = slurm.start(Role::Slurmd);
    wait_until("the missing BMC is an error", || errors_with(&slurmd, "modprobe") == 1);
    slurm.node.add_bmc(400);
    slurmd.await_watts(400);
    slurmd.stop();
}

#[test]
fn every_key_of_slurms_own_plugins_is_registered_once() {
    let ours = "Source GPUs Attribution IdleWatts MaxWatts StateDir XCCFake";
    let ipmi = "AssumeBmcOwner AuthenticationType BridgeSensors CalcAdjustment CipherSuiteId DisableAutoProbe \
        DiscreteReading DriverAddress DriverDevice DriverType EntitySensorNames Frequency \
        IgnoreNonInterpretableSensors IgnoreScanningDisabled InterpretOemData k_g k_g_len Password PowerSensors \
        PrivilegeLevel ProtocolVersion RegisterSpacing RereadSdrCache RetransmissionTimeout SessionTimeout \
        SharedSensors Timeout Username Variable WorkaroundFlags";
    let keys = ours.split(' ').map(|key| format!("Energy{key}"));
    let keys: Vec<String> = keys.chain(ipmi.split(' ').map(|key| format!("EnergyIPMI{key}"))).collect();
    // One release for each size of `s_p_options_t`.
    for release in [Release([22, 5, 8], 38), Release([23, 2, 0], 39)] {
        let slurm = Slurm::of_release(release, &[]);
        let mut slurmctld = slurm.spawn(Role::Slurmctld, &[]);
        slurmctld.load(&slurm.plugin);
        let registered = slurmctld.list("conf_options");
        for key in &keys {
            assert_eq!(registered.iter().filter(|found| found.eq_ignore_ascii_case(key)).count(), 1, "{key}");
        }
    }
}

#[test]
fn settings_are_shown_but_secrets_are_neither_shown_nor_logged() {
    let slurm =
        Slurm::new(&["energyipmifrequency=17", "EnergyIPMIPassword=hunter2", "EnergyIPMIk_g=0xfeedface"]);
    slurm.node.add_bmc(400);
    for mut daemon in [slurm.start(Role::Slurmctld), slurm.slurmd_at(400)] {
        let values = daemon.list("conf_values");
        assert!(values.iter().any(|pair| pair.starts_with("EnergyIPMIFrequency=17")), "{values:?}");
        let everything = values.concat() + &daemon.log();
        assert!(!everything.contains("hunter2") && !everything.contains("feedface"), "{everything}");
        daemon.stop();
    }
}

#[test]
fn a_bad_value_gets_one_error_and_the_default() {
    let slurm = Slurm::new(&["EnergyIPMIFrequency=%n%s"]);
    slurm.node.add_bmc(400);
    let slurmd = slurm.slurmd_at(400);
    let errors = slurmd.logged("error");
    assert!(
        matches!(&errors[..], [error] if error.contains("EnergyIPMIFrequency") && error.contains("%n%s"))
    );
    slurmd.stop();
}

#[test]
fn without_an_acct_gather_conf_the_defaults_are_shown() {
    let slurm = Slurm::new(&[]);
    let mut slurmctld = slurm.spawn(Role::Slurmctld, &[]);
    slurmctld.load(&slurm.plugin);
    slurmctld.call("conf_set_without_file");
    assert!(slurmctld.list("conf_values").contains(&"EnergySource=auto".to_owned()));
    slurmctld.stop();
}

#[test]
fn slurmctld_and_clients_touch_no_hardware_and_start_no_thread() {
    let slurm = Slurm::new(&[]);
    let bmc = slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    for role in [Role::Slurmctld, Role::Client] {
        let mut daemon = slurm.start(role);
        daemon.set(Set::Reconfig);
        daemon.call("update");
        daemon.call(&format!("get {}", Get::NodeEnergyUp as u8));
        assert!(daemon.plugin_threads().is_empty());
        daemon.stop();
    }
    assert_eq!((bmc.requests().len(), slurm.node.nvml_loads()), (0, 0));
    assert!(!slurm.node.path("state").exists());
}

#[test]
fn threads_are_named_and_block_signals_and_descriptors_close_on_exec() {
    let slurm = Slurm::new(&[]);
    slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);
    let slurmd = slurm.slurmd_at(400);
    let mut slurmstepd = slurm.slurmstepd(&slurmd);
    slurmstepd.set(Set::StepPtr);

    // A thread or a descriptor may be gone by the time that it is read.
    let fields = |files: Vec<std::path::PathBuf>, name: &str| -> Vec<String> {
        let texts = files.into_iter().filter_map(|file| fs::read_to_string(file).ok());
        texts
            .filter_map(|text| Some(text.lines().find_map(|line| line.strip_prefix(name))?.trim().to_owned()))
            .collect()
    };
    let statuses = || slurmd.plugin_threads().into_iter().map(|thread| thread.join("status")).collect();
    wait_until("every thread has our name", || {
        let names = fields(statuses(), "Name:");
        !names.is_empty() && names.iter().all(|name| name.starts_with("sjoule"))
    });
    // SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGPIPE, SIGTERM and SIGCHLD, which Slurm's own threads await.
    let slurms_signals = [1, 2, 10, 12, 13, 15, 17].map(|signal| 1u64 << (signal - 1)).iter().sum::<u64>();
    for mask in fields(statuses(), "SigBlk:") {
        assert_eq!(u64::from_str_radix(&mask, 16).unwrap() & slurms_signals, slurms_signals);
    }
    // Whatever the test runner left open is inherited by every daemon, and is not the plugin's.
    let inheritable = |daemon: &Daemon| {
        let flags = fields(daemon.proc_entries("fdinfo"), "flags:");
        flags
            .iter()
            .filter(|flags| i32::from_str_radix(flags, 8).unwrap() & nix::libc::O_CLOEXEC == 0)
            .count()
    };
    let without_plugin = inheritable(&slurm.start(Role::Client));
    assert_eq!([inheritable(&slurmd), inheritable(&slurmstepd)], [without_plugin; 2]);
}

#[test]
fn reloading_under_a_step_loses_nothing_and_leaves_nothing_behind() {
    let slurm = Slurm::of_release(Release([22, 5, 8], 38), &[]);
    let bmc = slurm.node.add_bmc(400);
    let truth = || bmc.joules();
    let mut slurmd = slurm.spawn(Role::Slurmd, &[]);
    let descriptors = slurmd.proc_entries("fd").len();
    slurm.load_into(&mut slurmd);
    slurmd.await_watts(400);
    let mut step = Step::begin(slurm.slurmstepd(&slurmd), &truth);
    for _ in 0..3 {
        let total = slurmd.energy(Get::NodeEnergyUp).joules;
        slurmd.unload();
        wait_until("the threads end", || slurmd.plugin_threads().is_empty());
        wait_until("the descriptors close", || slurmd.proc_entries("fd").len() == descriptors);
        slurm.load_into(&mut slurmd);
        slurmd.set(Set::Reconfig);
        slurmd.await_watts(400);
        assert!(slurmd.energy(Get::NodeEnergyUp).joules >= total);
    }
    step.run_and_check(400);
    step.end();
    assert_eq!(slurmd.logged("error"), [""; 0]);
    slurmd.stop();
}

#[test]
fn loading_reloading_and_unloading_are_clean_under_valgrind() {
    let mut slurm = Slurm::new(&["EnergyGPUs=separate", "EnergyIPMIPassword=secret", "EnergyMaxWatts=many"]);
    slurm.under_valgrind = true;
    slurm.node.add_bmc(400);
    slurm.node.add_gpu(250);

    let mut slurmctld = slurm.start(Role::Slurmctld);
    assert!(!slurmctld.list("conf_values").is_empty());
    slurmctld.stop();

    let mut slurmd = slurm.start(Role::Slurmd);
    let mut slurmstepd = slurm.slurmstepd(&slurmd);
    slurmstepd.call("profile_energy");
    slurmstepd.set(Set::Profile);
    slurmstepd.set(Set::StepPtr);
    wait_until("the step has energy, and slurmd shows 650 W", || {
        slurmstepd.energy(Get::NodeEnergyUp).joules > 0 && slurmd.shows_watts(650)
    });
    slurm.reload(&mut slurmd);
    slurmd.set(Set::Reconfig);
    slurmd.await_watts(650);
    for what in [Get::JoulesTask, Get::Struct, Get::LastPoll, Get::SensorCount, Get::NodeEnergy] {
        slurmd.get(what);
    }
    slurmstepd.set(Set::Profile);
    slurmstepd.stop();
    slurmd.stop();
}
