use proptest::prelude::*;

use super::*;

const CLEAN: &str = "\
JobID|JobName|User|Account|Elapsed|NNodes|ConsumedEnergyRaw
1|solve|u1|physics|00:10:00|2|450000
1.batch|batch||physics|00:10:00|1|225000
1.0|mpi||physics|00:09:00|2|400000
2_1|sweep|u2|bio|1-00:00:00|1|
";

/// Each job as "id name user account seconds nodes joules", then the notes.
fn jobs(input: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let mut jobs = Vec::new();
    let notes = read(input.as_ref(), &Needs::default(), |job| {
        let Run { id, name, user, account, seconds, nodes, joules, .. } = job;
        jobs.push(format!("{id} {name} {user} {account} {seconds:?} {nodes:?} {joules:?}"));
        Ok(())
    });
    jobs.extend(notes.map_err(|error| format!("{error:#}"))?);
    Ok(jobs)
}

fn each_line(change: impl Fn(&str) -> String) -> String {
    CLEAN.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn steps_are_not_jobs() {
    assert_eq!(
        jobs(CLEAN).unwrap(),
        ["1 solve u1 physics Some(600) Some(2) Some(450000)", "2_1 sweep u2 bio Some(86400) Some(1) None"]
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let fixed = "\
JobID           JobName      User    Account    Elapsed   NNodes ConsumedEnergyRaw
------------ ---------- --------- ---------- ---------- -------- -----------------
1                 solve        u1    physics   00:10:00        2            450000
1.batch           batch              physics   00:10:00        1            225000
2_1               sweep        u2        bio 1-00:00:00        1
";
    for saved in [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace('|', "\t"),
        CLEAN.replace('|', ";"),
        CLEAN.replace('|', " | "),
        CLEAN.replace('|', "^|^"),
        CLEAN.replace("JobID|JobName", "job id|JOB_NAME"),
        CLEAN.replace("1.0|", "1|").replace("450000", "450000.0"),
        CLEAN.replace("450000\n", "450000|\n"),
        format!("\u{feff}{CLEAN}"),
        format!("Energy by JobID in May\n$ sacct -P -o JobID,ConsumedEnergyRaw\n\n{CLEAN}||||||\n"),
        CLEAN.replace("2_1", &format!("\u{feff}{}\n2_1", CLEAN.lines().next().unwrap())),
        each_line(|line| format!("{line}|")),
        each_line(|line| format!("\"{}\"", line.replace('|', "\",\""))),
        each_line(|line| line.rsplit('|').collect::<Vec<_>>().join("|")),
        fixed.to_owned(),
        CLEAN.replace('|', ",").replacen("physics", "\"physics\n\"", 1),
        CLEAN.replace("\n1|", "\n1.0|").replace("|2|450000", "|2.0|450000.0"),
        CLEAN.replace("450000", "450,000").replace("400000", "4,000,000"),
    ] {
        assert_eq!(jobs(&saved), jobs(CLEAN), "{saved}");
    }
}

#[test]
fn a_file_in_utf_16_reads_the_same() {
    let saved: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(jobs(saved), jobs(CLEAN));
}

#[test]
fn a_number_that_overflows_its_fixed_column_moves_the_rest() {
    let read = jobs(
        "JobID ConsumedEnergyRaw NNodes    Elapsed \n----- ----------------- ------ ---------- \n\
         1     18446744073709499209      2   00:10:00 \n2                   450      1   00:00:03 \n",
    );
    assert_eq!(
        read.unwrap(),
        ["1    Some(600) Some(2) Some(18446744073709499209)", "2    Some(3) Some(1) Some(450)"]
    );
}

#[test]
fn an_id_saved_as_a_number_is_told_from_a_step() {
    let read = jobs(
        "JobID,User,Elapsed,NNodes,ConsumedEnergyRaw\n101.0,u1,0:09,1.0,9.0\n101.0,,0:09,1.0,8.0\n\"1,002\",u1,0:09,1,7\n",
    );
    assert_eq!(read.unwrap(), ["101  u1  Some(9) Some(1) Some(9)", "1002  u1  Some(9) Some(1) Some(7)"]);
}

#[test]
fn a_jobs_name_may_hold_anything() {
    for name in ["a|b|", "new\nline", "two\n\nbreaks", "\"open", "x|JobID|ConsumedEnergyRaw"] {
        let read = jobs(CLEAN.replace("solve", name)).unwrap();
        assert_eq!(read[0], format!("1 {name} u1 physics Some(600) Some(2) Some(450000)"));
        assert_eq!(read.len(), 2);
    }
}

#[test]
fn names_in_latin_1_stay_distinct() {
    let read = jobs(b"JobID|User|ConsumedEnergyRaw\n1|\xe9|0\n2|\xe8|0\n").unwrap();
    assert_eq!(read[..2], ["1  é  None None Some(0)", "2  è  None None Some(0)"]);
}

#[test]
fn the_watts_in_tres_usage_are_never_read_as_joules() {
    let error = jobs("JobID|TRESUsageOutTot\n1|energy=794\n").unwrap_err();
    assert_eq!(error, "line 1: there is no column of joules; add ConsumedEnergyRaw to sacct's --format");
    let read = jobs("JobID|Elapsed|AllocTRES|TRESUsageOutTot\n1|00:09|energy=450,node=3|energy=794\n");
    assert_eq!(read.unwrap(), ["1    Some(9) Some(3) Some(450)"]);
}

#[test]
fn what_cannot_be_read_for_sure_is_refused_with_its_cause() {
    let two_texts = "JobID|JobName|User|Comment|ConsumedEnergyRaw\n1|a|u1|u2|c|450\n";
    for (input, cause) in [
        (&*CLEAN.replace("450000", "450,000"), "line 2: the energy is \"450,000\""),
        (&CLEAN[..CLEAN.len() - 12], "line 5: 5 fields where the header has 7"),
        (&CLEAN.replace("|u1|physics|00:10:00|2|450000", ""), "line 2: 8 fields where the header has 7"),
        (CLEAN.split_once('\n').unwrap().1, "there is no header line"),
        (two_texts, "line 2: 6 fields where the header has 5; save it again"),
        ("JobID|ConsumedEnergyRaw\n1.0|450\n", "there are steps but no jobs"),
        (
            "JobID  ConsumedEnergy\n----- --------------\n1 450 7\n2 4500000\n",
            "line 4: the values are not under",
        ),
        ("JobID  State \n------ -----\n1      DONE\n", "line 1: there is no column of joules"),
        ("JobID|ConsumedEnergyRaw\n1.0|450.0\n1.0|400.0\n", "line 3: 1.0 could be a step or another run"),
        ("JobID|ConsumedEnergyRaw\n1.extern|450\n2|5\n1|\n", "line 2: this .extern row has its job's energy"),
        ("JobID,JobName,User,Start,ConsumedEnergyRaw\n1,a,u1,2025-05-01,7,200\n", "line 2: 6 fields where"),
        ("J\0o\0b\0", "it is in UTF-16"),
        ("", "there is no header line"),
    ] {
        let error = jobs(input).unwrap_err();
        assert!(error.starts_with(cause), "{input}: {error}");
    }
}

#[test]
fn a_row_of_totals_is_not_summed_and_is_mentioned() {
    let read = jobs(format!("{CLEAN}Total||||||450000\n")).unwrap();
    assert_eq!(read[2..], ["ignored 1 line with no job, first line 6"]);
}

proptest! {
    #![proptest_config(sjoule_energy::testing::seeded())]

    #[test]
    fn no_name_changes_a_bill_under_a_delimiter_that_its_owner_cannot_guess(name in "[a-z0-9|,\"#\n\r ]{0,40}") {
        let input = CLEAN.replace('|', "|8214630957|").replace("solve", &name);
        let read = jobs(input).unwrap();
        prop_assert!(read[0].ends_with(" u1 physics Some(600) Some(2) Some(450000)"));
        prop_assert_eq!(read.len(), 2);
    }

    #[test]
    fn damage_never_makes_more_jobs_than_lines(at in 0..CLEAN.len(), noise in prop::collection::vec(any::<u8>(), 0..8)) {
        let mut input = CLEAN.as_bytes().to_vec();
        input.splice(at..=at, noise);
        let mut jobs = 0;
        let _ = read(&input[..], &Needs::default(), |_| {
            jobs += 1;
            Ok(())
        });
        prop_assert!(jobs < input.split(|&byte| byte == b'\n').count());
    }
}
