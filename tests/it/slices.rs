//! `report`: parts of a profile, two profiles compared, and what other tools get.

use crate::lab;
use crate::support::{Lab, Names};
use regex_lite::Regex;

/// Records a program that runs `early` and then `late`, while a second thread runs `aside` under `helper`.
fn record_turns(lab: &Lab) {
    lab.sh("cc -O0 -fno-omit-frame-pointer $F/turns.c -o app
        perfmap-gen perf record $SAMPLING -g -o perf.data -- ./app 800 > out");
}

/// The samples in each of those three functions, and in all.
fn counts(names: &Names) -> [usize; 4] {
    let count = |function: &str| names.count_where(|name, _| name == function);
    [count("early"), count("late"), count("aside"), names.total()]
}

/// These fields of `perf script`, through a shell filter.
fn script_column(lab: &Lab, fields: &str, filter: &str) -> String {
    let output = lab.sh(&format!("$PERF script -G --ns -F {fields} | {filter}"));
    output.stdout.trim().to_owned()
}

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).unwrap().is_match(text)
}

/// Which of `early`, `late` and `aside` a report shows.
fn functions_shown(lab: &Lab, filter: &str, format: &str) -> Vec<&'static str> {
    let report = lab.sh(&format!("perfmap-gen report {filter} --format {format}"));
    let mut shown = vec!["early", "late", "aside"];
    shown.retain(|name| matches(&format!(r"[ ;>]{name}\b"), &report.stdout));
    shown
}

#[test]
fn times_and_threads_select_the_samples_that_perf_selects() {
    let lab = lab!("perf");
    record_turns(&lab);
    let start = script_column(&lab, "time", "sed -n 100p | tr -d :");
    let stop = script_column(&lab, "time", "sed -n 250p | tr -d :");
    let tid = script_column(&lab, "tid,ip,sym", "awk '/aside/ && !n++ { print $1 }'");
    for options in [
        "--time 0%-30%".into(),
        "--time 10%/2,10%/10".into(),
        "--time 40%".into(),
        format!("--time {start},{stop}"),
        format!("--time ',{start} {stop},'"),
        format!("--tid {tid}"),
    ] {
        let expected = counts(
            &lab.sh(&format!("$PERF script -G -F ip,sym,dso {options}"))
                .names(),
        );
        assert_eq!(counts(&lab.our_names(&options)), expected, "{options}");
        lab.sh(&format!("perfmap-gen report {options}"))
            .prints(&format!("# {} samples of event", expected[3]));
    }
    let rows = lab
        .sh("perfmap-gen report --json --sort tid,symbol --symbols aside")
        .json();
    assert_eq!(rows["events"][0]["rows"][0]["tid"].to_string(), tid);
    lab.run("perfmap-gen report --time 5s")
        .exits(2)
        .says("10%-20%");
    lab.sh("$PERF record $SAMPLING --no-timestamp --per-thread -o untimed.data -- ./app 50 > out");
    lab.run("perfmap-gen report -i untimed.data --time 50%")
        .exits(1)
        .says("needs timestamps");
}

#[test]
fn focus_and_ignore_work_in_every_format_and_a_miss_says_what_there_is() {
    let lab = lab!("perf" "go");
    record_turns(&lab);
    for format in [
        "table --no-children",
        "tree",
        "folded",
        "flamegraph",
        "pprof -o out; go tool pprof -top out",
    ] {
        let shown = functions_shown(&lab, "--focus ^help", format);
        assert_eq!(shown, ["aside"], "{format}");
        let shown = functions_shown(&lab, "--focus '^main$' --ignore 'nothing|^late$'", format);
        assert_eq!(shown, ["early"], "{format}");
    }
    // In the C library, perf follows frame pointers further than `report` trusts them. So only `aside` is counted.
    let left = lab
        .sh(r"$PERF script -F ip,sym | awk -v RS= '/^[ \t]*[0-9a-f]+ aside\n[^\n]* helper\n/ { n++ } END { print n }'")
        .stdout;
    lab.sh("perfmap-gen report --focus '^helper$' --symbols aside")
        .prints(&format!("# {} samples of event", left.trim()));
    for (filter, there) in [
        ("--comms nginx", "  app: "),
        ("--pid 1", " (app): "),
        ("--tid 1", " (app): "),
        ("--dsos libz.so", "  app: "),
        ("--symbols parse", "  aside: "),
        ("--focus parse", "  aside: "),
        ("--time 0.1,0.2", "it has "),
    ] {
        let output = lab
            .sh(&format!("perfmap-gen report {filter}"))
            .says("matches no sample in perf.data")
            .says(there);
        output.prints("# 0 samples of event");
    }
    lab.sh("perfmap-gen report --focus helper --symbols early")
        .says("the filters leave no sample");
    assert_eq!(
        lab.sh("perfmap-gen report --focus helper --comms app")
            .stderr,
        ""
    );
}

#[test]
fn a_baseline_from_another_build_and_another_program_name() {
    let lab = lab!("perf");
    lab.sh("flags='-O0 -fno-omit-frame-pointer'; cc $flags $F/split.c -o old
        sed 's/3 \\* length/length \\/ 3/' $F/split.c | cc $flags -DPADDING -I$F -xc - -o new
        objcopy --redefine-sym one_quarter=one_quarter.constprop.0 new
        perfmap-gen perf record $SAMPLING -g -o old.data -- ./old 300 > out; perfmap-gen pack -i old.data -o old.tar.zst
        perfmap-gen perf record $SAMPLING -g -o perf.data -- ./new 600 > out");
    let old = lab.names("old.data");
    let new = lab.names("perf.data");
    lab.sh("rm -r old old.data");
    let report = lab
        .sh("perfmap-gen report --baseline old.tar.zst --json")
        .json();
    let rows = report["rows"].as_array().unwrap();
    for (name, built) in [
        ("three_quarters", "three_quarters"),
        ("one_quarter", "one_quarter.constprop.0"),
    ] {
        let row = rows[..2]
            .iter()
            .find(|row| row["symbol"] == name)
            .unwrap_or_else(|| panic!("{rows:?}"));
        let change = new.share(built) - old.share(name);
        assert!(
            (row["change"].as_f64().unwrap() - change).abs() < 0.01,
            "{row}"
        );
    }
    let table = lab.sh("perfmap-gen report --baseline old.tar.zst").stdout;
    assert!(
        table
            .lines()
            .any(|line| line.trim().starts_with('+') && line.ends_with("  one_quarter")),
        "{table}"
    );
    lab.sh("perfmap-gen report --baseline old.tar.zst -o diff.svg");
    let svg = lab.read("diff.svg");
    // What grew is red, and what shrank is blue.
    for (name, change_and_colour) in [
        ("one_quarter", r"; \+[3-6]\d\.[^>]*><rect[^>]*rgb\(255,"),
        ("three_quarters", r"; -[3-6]\d\.[^>]*><rect[^>]*,255\)"),
    ] {
        let pattern = format!(r"<title>{name} \([^<]*{change_and_colour}");
        assert!(matches(&pattern, &svg), "{name}");
    }
    lab.run("perfmap-gen report --baseline old.tar.zst --format tree")
        .exits(2)
        .says("table, flamegraph");
    lab.run("perfmap-gen report --baseline old.tar.zst -o old.tar.zst")
        .exits(2)
        .says("would replace");
}

#[test]
fn an_output_s_name_chooses_its_format_and_pprof_has_the_program_and_lines() {
    let lab = lab!("perf" "go");
    lab.sh("cc -O1 -g $F/heap.c -o app; cc -O1 -g $F/split.c -o split");
    let app = lab.start("./app");
    lab.record(app.pid, "");
    lab.sh("perfmap-gen report --dsos libc.so.6 -o cpu.pb.gz; go tool pprof -top cpu.pb.gz")
        .prints("File: app\n")
        .prints("malloc");
    lab.sh("perfmap-gen report -o A.SVG; cat A.SVG")
        .prints("<svg");
    lab.sh("perfmap-gen report --merge-threads -o a.folded; perfmap-gen report -o b.folded; grep -c '^app;' b.folded");
    assert!(lab.read("a.folded").contains("malloc") && !lab.read("a.folded").contains("app;"));
    lab.run("perfmap-gen report -o a.html")
        .exits(2)
        .says("flamegraph: .svg");
    assert!(!lab.path("a.html").exists());
    lab.sh("perfmap-gen report --format table -o a.svg; cat a.svg")
        .prints("# Overhead");
    lab.sh("perfmap-gen perf record $SAMPLING -o perf.data -- ./split 100 > out; perfmap-gen report -o cpu.pb.gz");
    let line = lab
        .sh("grep -n 'void MAJOR' $F/split.c | cut -d: -f1")
        .stdout;
    let top = lab
        .sh("go tool pprof -top -lines cpu.pb.gz")
        .prints("File: split\n")
        .stdout;
    assert!(
        top.lines().any(|row| row.contains("three_quarters")
            && row.ends_with(&format!("split.c:{}", line.trim()))),
        "{top}"
    );
}

#[test]
fn ocaml_names_are_those_that_perf_shows() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -DMAJOR=camlList__map_123 -DMINOR='camlStdlib__$2b$2b_7' $F/split.c -o app; $PERF record $SAMPLING -o perf.data -- ./app 300 > out");
    for names in [lab.names("perf.data"), lab.our_names(""), lab.injected("")] {
        names.assert_split_of("List.map_123", "Stdlib.++_7", 90.0);
    }
}
