//! What every subcommand has in common with a good Unix tool.

use std::fs::{self, File};
use std::process::Command;

use insta::assert_snapshot;

use crate::support::Node;
use crate::{Ran, ran, sjoule};

#[test]
fn the_help_lists_the_commands_with_examples() {
    assert_snapshot!("help", ran(&Node::new(), "--help"));
}

#[test]
fn wrong_usage_is_status_2_and_leaves_stdout_empty() {
    let node = Node::new();
    for arguments in [
        "",
        "frobnicate",
        "gpus --expect 2",
        "gpus --check --pid 1",
        "report --carbon-intensity -1",
        "report --price NaN",
        "replay",
        "trace --seconds 0",
    ] {
        let wrong = ran(&node, arguments);
        assert_eq!((wrong.status, wrong.stdout.as_str()), (Some(2), ""), "{arguments}");
    }
}

#[test]
fn a_closed_pipe_is_a_quiet_end_that_keeps_the_verdict() {
    let node = Node::new();
    node.add_gpu(100);
    node.write("jobs", "JobID|User|ElapsedRaw|NNodes|ConsumedEnergyRaw\n1|u1|9|1|450\n");
    for (arguments, status) in
        [("gpus", 0), ("gpus --check --expect 2", 1), ("report --csv jobs", 0), ("--help", 0)]
    {
        let (_, writer) = nix::unistd::pipe2(nix::fcntl::OFlag::O_CLOEXEC).unwrap();
        let ended = Ran::of(sjoule(&node, arguments).stdout(writer));
        assert_eq!((ended.status, ended.stderr.as_str()), (Some(status), ""), "{arguments}");
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let node = Node::new();
    node.write("jobs", "JobID|User|ConsumedEnergyRaw\n1|u1|450\n");
    for arguments in ["report jobs", "report --json jobs"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        Ran::of(sjoule(&node, arguments).stdout(full)).ended(1, "cannot write to stdout: No space left");
    }
}

#[test]
fn colour_is_for_those_who_want_it() {
    let node = Node::new();
    node.add_gpu(100);
    let is_coloured = |variables: &[(&str, &str)]| {
        Ran::of(sjoule(&node, "gpus --check").envs(variables.iter().copied())).stdout.contains('\x1b')
    };
    assert!(!is_coloured(&[]));
    assert!(is_coloured(&[("CLICOLOR_FORCE", "1")]));
    assert!(!is_coloured(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]));
}

#[test]
fn each_command_gets_a_man_page_and_completions() {
    let node = Node::new();
    ran(&node, "generate out").ended(0, "");
    let help = ran(&node, "--help").stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<_> =
        listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help").collect();
    assert!(commands.contains(&"report"));
    for command in commands {
        let page = fs::read_to_string(node.path(&format!("out/man/sjoule-{command}.1"))).unwrap();
        assert!(page.contains(".SH EXAMPLES"), "{command}");
        for shell in ["sjoule.bash", "_sjoule", "sjoule.fish"] {
            let completions = fs::read_to_string(node.path("out/completions").join(shell)).unwrap();
            assert!(
                completions.contains(command) && !completions.contains("generate"),
                "{command} in {shell}"
            );
        }
    }
    let complete = "source out/completions/sjoule.bash; COMP_WORDS=(sjoule repo) COMP_CWORD=1; \
                    _sjoule sjoule repo sjoule; echo ${COMPREPLY[@]}";
    assert_eq!(
        Ran::of(Command::new("bash").args(["-c", complete]).current_dir(node.path(""))).stdout,
        "report\n"
    );
}
