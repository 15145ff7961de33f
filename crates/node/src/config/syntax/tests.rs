use proptest::prelude::*;

use super::*;

fn read(files: &[(&str, &str)]) -> Conf {
    Conf::of_files(Dialect::Slurm { cluster: None }, files)
}

// Slurm 22.05 and 26.05 accept each line of this test, and refuse each line of the next.
#[test]
fn what_slurm_accepts_is_read_as_slurm_reads_it() {
    for (text, value) in [
        ("key=a,b", "a,b"),
        ("  Key = a,b  # why\r\n", "a,b"),
        ("Other=1 KEY=\"a b\" Last=2", "a b"),
        ("Key=a,\\\r\nb\r\n", "a,b"),
        ("Key=a,\\ # why\nb", "a,b"),
        ("Key=a\\#b\\\\\nOther=1", "a#b\\"),
        ("# a comment is not continued \\\nKey=a", "a"),
        ("Key=a\nKey=b", "b"),
        ("Key=Node=16;Socket0=19", "Node=16;Socket0=19"),
    ] {
        let conf = read(&[("a.conf", text)]);
        assert_eq!((conf.value("Key"), conf.errors.len()), (Some(value), 0), "{text}");
    }
}

#[test]
fn what_slurm_refuses_is_an_error_that_names_its_line_and_cause() {
    for (text, line, cause) in [
        ("A=1\nKey=\nB=2", 2, "Key has no value"),
        ("Key=a,\\\n  b", 1, "a value has a space"),
        ("; comment", 1, "the line is not Key=Value"),
        ("\u{feff}Key=a", 1, "the file starts with a byte order mark"),
        ("Key\u{a0}=a", 1, "the line has an invisible character"),
        ("  Include b.conf", 1, "Include is indented"),
        ("Include *.conf", 1, "Include takes one file"),
        ("Include a.conf\nInclude a.conf", 1, "the files include each other"),
    ] {
        let errors = read(&[("a.conf", text)]).errors;
        let is_named = |place: &Place, why: &Unusable| place.line == line && why.cause.starts_with(cause);
        assert!(
            matches!(&errors[..], [LineError::Syntax(place, why) | LineError::Stopped(place, why)] if is_named(place, why)),
            "{text}: {errors:?}"
        );
    }
}

#[test]
fn an_include_is_found_beside_the_file_that_names_it() {
    let conf = read(&[
        ("/etc/a.conf", "ClusterName=Big\nKey=1\nINCLUDE d/%c.conf\r\ninclude /gone"),
        ("/etc/d/big.conf", "Include c.conf"),
        ("/etc/d/c.conf", "\nKey=2"),
    ]);
    assert_eq!(
        conf.get("Key").map(|key| format!("{} {}", key.place, key.value)).unwrap(),
        "/etc/d/c.conf:2 2"
    );
    assert!(matches!(&conf.errors[..], [LineError::Include(_, path, _)] if path == Path::new("/gone")));
}

#[test]
fn our_own_file_may_be_saved_by_any_editor_and_half_a_line_is_not_used() {
    let conf = Conf::of_files(Dialect::Sjoule, &[("a.conf", "\u{feff}A=1\rB=1 000\rC=3")]);
    assert_eq!(["A", "B", "C"].map(|key| conf.value(key)), [Some("1"), None, Some("3")]);
    assert!(matches!(&conf.errors[..], [LineError::Syntax(Place { line: 2, .. }, _)]));
}

#[test]
fn reading_stops_early_in_a_file_that_is_not_a_configuration_file() {
    for (line, last) in [("not a setting\n", MOST_ERRORS), ("a=b\n", MOST_SETTINGS + 1)] {
        let conf = read(&[("a.conf", &line.repeat(1_000_000))]);
        assert!(
            matches!(conf.errors.last(), Some(LineError::Stopped(place, _)) if place.line == last),
            "{line}"
        );
    }
}

#[test]
fn a_large_file_that_includes_itself_is_read_once_and_its_nodes_are_not_kept() {
    let text = format!("{}Key=1\nInclude a.conf\n", "NodeName=n CPUs=64\n".repeat(100_000));
    let conf = read(&[("/etc/a.conf", &text)]);
    assert_eq!(conf.settings.len(), 3);
    assert!(matches!(&conf.errors[..], [LineError::Stopped(Place { line: 100_002, .. }, _)]));
}

proptest! {
    #![proptest_config(sjoule_energy::testing::seeded())]

    #[test]
    fn no_error_quotes_a_password(before in "[ \t\"]{0,2}", after in "[ =\"#\\\\é]{0,3}") {
        let conf = read(&[("a.conf", &format!("Password={before}hunter2{after}hunter2{after}"))]);
        let errors = format!("{:?}", conf.errors);
        prop_assert!(!errors.contains("hunter2"));
    }
}
