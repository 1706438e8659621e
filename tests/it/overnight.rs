//! Many recordings at once, and samples that are chosen by the time of day.

use crate::lab;
use crate::support::{Lab, TWO_BUILDS, deleted, wait_until};

/// Two jobs, with a pause between them whose middle is written to `deploy`. Each removes its program when it ends.
const JOBS: &str = "cp right job; ./job 1200; rm job; sleep 0.3; date +%s.%N > deploy; sleep 0.3
    cp other job; ./job 1200; rm job";

/// Records [`JOBS`] in rotated files under `night`. Returns the time of the deploy, as `--since` takes it.
fn record_a_night(lab: &Lab) -> String {
    lab.write("jobs", JOBS);
    lab.sh(&format!(
        "{TWO_BUILDS}; mkdir night
        perfmap-gen perf record $SAMPLING --switch-output=1s -o night/perf.data -- sh jobs > out
        rm right other; test $(ls night | wc -l) -ge 3"
    ));
    format!("@{}", lab.read("deploy").trim())
}

/// The samples that stock perf has in a function, over all the files of a directory.
fn perf_s_count(lab: &Lab, directory: &str, function: &str) -> usize {
    let script = format!(
        "for file in {directory}/perf.data.*; do $PERF script -G -F ip,sym,dso -i $file; done"
    );
    lab.sh(&script)
        .names()
        .count_where(|name, _| name == function)
}

/// Our samples in the main function of the job before the deploy, and in that of the job after it.
#[track_caller]
fn counts(lab: &Lab, options: &str) -> [usize; 2] {
    let names = lab.our_names(options);
    ["three_quarters", "other_major"].map(|function| names.count_where(|name, _| name == function))
}

#[test]
fn a_file_of_one_perf_says_nothing_of_when_those_of_another_begin() {
    let lab = lab!("root" "perf");
    lab.sh(&format!("{TWO_BUILDS}; mkdir night"));
    let short = lab.start("./right");
    let long = lab.start("./other");
    let record = "$PERF record $SAMPLING -k mono -o night/perf.data";
    lab.sh(&format!(
        "{} --timestamp-filename -p {} -- sh -c 'touch began; until [ -e done ]; do sleep 0.05; done' &
        until [ -e began ]; do sleep 0.05; done; sleep 0.5; date +%s.%N > early
        {record} --timestamp-filename -p {} -- sleep 0.3
        sleep 0.1; touch done; wait; mv perf.data.2* night",
        record.replace("night/", ""),
        long.pid,
        short.pid
    ));
    let [later, earlier] = counts(
        &lab,
        &format!("-i night --until @{}", lab.read("early").trim()),
    );
    assert!(later == 0 && earlier > 50, "{later} {earlier}");
}

#[test]
fn rotated_files_are_asked_by_the_clock_also_as_copies_and_as_a_pack() {
    let lab = lab!("root" "perf");
    let deploy = record_a_night(&lab);
    let [before, after] =
        ["three_quarters", "other_major"].map(|function| perf_s_count(&lab, "night", function));
    assert!(before > 300 && after > 300);
    lab.sh("perfmap-gen pack -i night -o night.tar.zst
        cp -r night copy; touch -d '2 years ago' copy/*; echo notes > copy/README; rm -r home");

    for input in [
        "night",
        "night/*",
        "copy",
        "night.tar.zst",
        "night copy night.tar.zst",
    ] {
        assert_eq!(
            counts(&lab, &format!("-i {input}")),
            [before, after],
            "{input}"
        );
        assert_eq!(
            counts(&lab, &format!("-i {input} --until {deploy}")),
            [before, 0],
            "{input}"
        );
        assert_eq!(
            counts(&lab, &format!("-i {input} --since {deploy}")),
            [0, after],
            "{input}"
        );
    }

    // After a reboot, the machine's clocks stand in another relation.
    let local = lab
        .sh(&format!("TZ=XYZ-9 date -d {deploy} '+%F %T.%N'"))
        .stdout;
    let report = lab.sh(&format!(
        "TZ=XYZ-9 unshare --time --monotonic 90000 --boottime 90000 perfmap-gen report -i copy --since '{}'",
        local.trim()
    ));
    assert!(!report.stdout.contains("three_quarters"));
    report
        .prints("other_major")
        .prints(&format!("# Recorded from {}", &local[..19]));

    lab.run("perfmap-gen report -i night --since +1h")
        .exits(1)
        .says("it has recordings from ");
    lab.run("perfmap-gen report -i night --since 25:00")
        .exits(2)
        .says("a time is like 02:00");
    lab.run("TZ=Europe/Pariss perfmap-gen report -i night --since 02:00")
        .exits(2)
        .says("TZ is Europe/Pariss, which is no time zone");
    lab.sh("perfmap-gen explain -i night").prints("/job");

    let rows = lab
        .sh(&format!("perfmap-gen report --json --sort symbol -i night --since {deploy} --baseline-until {deploy}"))
        .json();
    let change = |function: &str| {
        let mut rows = rows["rows"].as_array().unwrap().iter();
        rows.find(|row| row["symbol"] == function).unwrap()["change"]
            .as_f64()
            .unwrap()
    };
    assert!(change("other_major") > 60.0 && change("three_quarters") < -60.0);

    lab.sh("perfmap-gen unpack night.tar.zst -o unpacked");
    assert_eq!(perf_s_count(&lab, "unpacked", "other_major"), after);
}

#[test]
fn a_directory_is_injected_but_for_the_file_that_perf_still_writes() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.sh(&format!(
        "mkdir night; for file in a b; do $PERF record $SAMPLING -o night/$file.data -p {} -- sleep 0.5; done",
        app.pid
    ));
    lab.names("night/a.data").assert_unnamed();
    let mut perf = lab.start(&format!(
        "$PERF record $SAMPLING -o night/c.data -p {} -- sh -c 'echo ready; exec sleep 120'",
        app.pid
    ));
    lab.sh("perfmap-gen inject --in-place -i night")
        .says("night/c.data is skipped, since it is still being written");
    lab.sh("perfmap-gen report -i night")
        .says("still being written")
        .prints("in 2 files");
    perf.stop("INT");
    drop(app);
    lab.names("night/a.data").assert_split();
    lab.names("night/b.data").assert_split();

    // A file outside the span is not read, so damage to its records goes unnoticed.
    lab.sh("rm night/c.data; dd if=/dev/zero of=night/a.data bs=1k seek=2 count=8 conv=notrunc status=none");
    let start = lab.sh("perfmap-gen report --json -i night/b.data").json()["span"]["since"].clone();
    let report = lab.sh(&format!("perfmap-gen report -i night --since {start}"));
    assert!(!report.stderr.contains("a.data"), "{}", report.stderr);
    assert!(
        lab.run("perfmap-gen report -i night")
            .stderr
            .contains("a.data")
    );
}

#[test]
fn of_several_copies_of_a_recording_the_best_counts_once_whatever_its_file_s_time() {
    let lab = lab!("perf");
    lab.sh(
        "cc -O1 $F/split.c -o app; mkdir copies; whole=copies/perf.data.$(date -d '1 minute' +%Y%m%d%H%M%S)00
        $PERF record $SAMPLING --buildid-mmap -k mono -o $whole -- ./app 400 > out
        head -c $(($(stat -c %s $whole) / 2)) $whole > copies/a-half.data; touch -d '1 day ago' $whole",
    );
    let all = perf_s_count(&lab, "copies", "three_quarters");
    assert!(all > 100);
    assert_eq!(counts(&lab, "-i copies --since -1h"), [all, 0]);
    lab.sh("perfmap-gen inject -i copies/perf.data.* -o copies/z.data; rm -r app home");
    assert_eq!(counts(&lab, "-i copies"), [all, 0]);
}

#[test]
fn a_file_whose_perf_was_killed_adds_to_the_event_of_the_others() {
    let lab = lab!("perf");
    // The size of the data is the last thing that perf writes.
    lab.sh(
        "cc -O1 $F/split.c -o app; mkdir night
        for name in a b; do $PERF record -e cpu-clock:upp -k mono -o night/$name.data -- ./app 100 > out; done
        read -r start size < <(od -An -tu8 -j40 -N16 night/a.data); truncate -s $((start + size)) night/a.data
        dd if=/dev/zero of=night/a.data bs=8 seek=6 count=1 conv=notrunc status=none",
    );
    let samples = |inputs: &str| -> u64 {
        let sum = "awk '{ sum += $NF } END { print sum }'";
        let folded = lab.sh(&format!(
            "perfmap-gen report -i {inputs} --format folded | {sum}"
        ));
        folded.stdout.trim().parse().unwrap()
    };
    assert_eq!(
        samples("night"),
        samples("night/a.data") + samples("night/b.data")
    );
}

#[test]
fn joined_files_are_refused_and_so_is_a_time_of_day_for_a_file_with_no_clock() {
    let lab = lab!("perf");
    lab.sh(
        "cc -O1 $F/split.c -o app
        $PERF record $SAMPLING -o plain.data -- ./app 100 > out
        $PERF record $SAMPLING -k mono -o clocked.data -- ./app 100 > out
        $PERF record $SAMPLING -o - -- sh -c './app 100 > out' > stream.data; head -c 1000 stream.data > short
        perfmap-gen inject -i plain.data -o fixed.data; perfmap-gen pack -i plain.data -o pack.tar",
    );
    for file in ["plain.data", "fixed.data", "stream.data", "pack.tar"] {
        lab.run(&format!(
            "cat {file} {file} > joined; perfmap-gen report -i joined"
        ))
        .exits(1)
        .says("`cat`");
    }
    for (cut, second) in [
        ("/ 4", "clocked.data"),
        ("/ 4", "stream.data"),
        ("- 20", "clocked.data"),
    ] {
        lab.run(&format!(
            "(head -c $(($(stat -c %s plain.data) {cut})) plain.data; cat {second}) > joined; perfmap-gen report -i joined"
        ))
        .exits(1)
        .says("`cat`");
    }
    lab.run("(cat plain.data; head -c 20 clocked.data) > joined; perfmap-gen report -i joined")
        .exits(1)
        .says("`cat`");
    lab.run("cat stream.data short | perfmap-gen inject -i - -o out")
        .exits(1)
        .says("`cat`");
    // As if it had come from another machine, where it was made later than this one's clock says.
    lab.sh("rm -r home; touch -d '1 day' plain.data clocked.data");
    lab.run("perfmap-gen report -i plain.data --since -1h")
        .exits(1)
        .says("does not say how perf's clock relates to the time of day");
    lab.sh("perfmap-gen report -i clocked.data plain.data --since -1h --until +1m")
        .says("it is skipped")
        .prints("three_quarters");
}

#[test]
fn once_perf_has_ended_an_interrupt_ends_the_wrapper_and_leaves_whole_files() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    let mut wrapper = lab.start(&format!(
        "perfmap-gen --buildid-dir cache perf record $SAMPLING --switch-output=1s -o perf.data -p {} \
            -- sh -c 'echo ready; sleep 1.2; read line'",
        app.pid
    ));
    // Injecting waits for a store that is being pruned.
    let _pruning = lab.start(
        "flock home/.local/state/perfmap-gen/perfmap-gen-store sh -c 'echo ready; exec sleep 120'",
    );
    wrapper.send_line();
    wait_until("perf has ended", || wrapper.family().is_empty());
    assert_eq!(wrapper.stop("INT"), 130, "{}", wrapper.log());
    lab.sh(
        "for file in perf.data.*; do $PERF report --stats -i $file; done; ! ls -A | grep scratch",
    );
}
