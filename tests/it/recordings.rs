//! `inject` takes any recording, and changes nothing but mappings.

use crate::lab;
use crate::support::{Lab, Names, deleted, perfs, skip};
use linux_perf_data::linux_perf_event_reader::RecordType;
use linux_perf_data::{PerfFileReader, PerfFileRecord};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::{self, File};

/// Every record that is not about a mapping, and every feature, by an independent reader.
fn all_but_mappings(lab: &Lab, name: &str) -> Vec<Vec<u8>> {
    let file = File::open(lab.path(name)).unwrap();
    let PerfFileReader {
        mut perf_file,
        mut record_iter,
    } = PerfFileReader::parse_file(file).unwrap();
    let mut all = Vec::new();
    for feature in perf_file.features().iter() {
        let data = perf_file.feature_section_data(feature).unwrap_or_default();
        all.push(data.to_vec());
    }
    while let Some(record) = record_iter.next_record(&mut perf_file).unwrap() {
        match record {
            PerfFileRecord::EventRecord { record, .. } => {
                if !matches!(record.record_type, RecordType::MMAP | RecordType::MMAP2) {
                    all.push(record.data.as_slice().to_vec());
                }
            }
            PerfFileRecord::UserRecord(record) => all.push(record.data.as_slice().to_vec()),
        }
    }
    all
}

/// Counts the samples of a pipe-mode recording with the independent reader, as far as that can read it.
fn count_piped_samples(lab: &Lab, name: &str) -> usize {
    let file = File::open(lab.path(name)).unwrap();
    let PerfFileReader {
        mut perf_file,
        mut record_iter,
    } = PerfFileReader::parse_pipe(file).unwrap();
    let mut samples = 0;
    while let Ok(Some(record)) = record_iter.next_record(&mut perf_file) {
        if let PerfFileRecord::EventRecord { record, .. } = record
            && record.record_type == RecordType::SAMPLE
        {
            samples += 1;
        }
    }
    samples
}

/// Our report finds this many samples in the recording.
#[track_caller]
fn assert_sample_count(lab: &Lab, name: &str, expected: usize) {
    let report = lab
        .sh(&format!("perfmap-gen report --json -i {name}"))
        .json();
    assert_eq!(report["samples"], expected);
}

#[test]
fn each_way_of_recording() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        for options in [
            "-g",
            "-z",
            "--threads",
            "--threads -z",
            "--buildid-mmap",
            "--namespaces -d",
            "-k monotonic",
            "-e '{task-clock,page-faults}:u'",
            "--no-timestamp",
        ] {
            println!("{options}");
            lab.sh(&format!("rm -rf *.data; $PERF record $SAMPLING {options} -o perf.data -p {} -- sleep 0.6; cp -r perf.data original.data", app.pid));
            let before = lab.names("perf.data");
            before.assert_unnamed();
            assert_eq!(lab.injected("").assert_split().total(), before.total());
            lab.sh("diff -r perf.data original.data; perfmap-gen inject --in-place; diff -r perf.data fixed.data");
            lab.sh("perfmap-gen inject --in-place; diff -r perf.data fixed.data").says("nothing to rewrite");
            if !options.contains("-z") && !options.contains("--threads") {
                assert!(all_but_mappings(&lab, "original.data") == all_but_mappings(&lab, "fixed.data"));
            }
            assert_sample_count(&lab, "original.data", before.total());
        }
    });
}

#[test]
fn pipe_mode_streams_and_carries_tracepoints() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.write(
        "tracefs",
        "mount -t tracefs none /sys/kernel/tracing 2> /dev/null; exec \"$@\"",
    );
    lab.with_each_perf(|| {
        for options in ["", "-z", "-e sched:sched_stat_runtime"] {
            let record = format!("unshare --mount sh tracefs $PERF record $SAMPLING {options} -p {}", app.pid);
            lab.sh(&format!("{record} -o - -- sleep 0.6 | tee piped | perfmap-gen inject -i - -o - | cat > streamed"));
            lab.sh(&format!("perfmap-gen inject -i piped -o stored; {record} -o perf.data -- sleep 0.6; perfmap-gen inject --in-place"));
            for input in ["- < streamed", "- < stored", "perf.data"] {
                let script = lab.sh(&format!("$PERF script -F event,ip,sym,dso -i {input}"));
                assert_eq!(script.stderr, "", "{options} {input}");
                let (clock, traced): (Vec<_>, Vec<_>) = script.stdout.lines().partition(|line| line.contains("cpu-clock"));
                let without_event = clock.iter().map(|line| line.split_once(":u:").unwrap().1);
                Names::parse(&without_event.collect::<Vec<_>>().join("\n")).assert_split();
                assert_eq!(traced.is_empty(), !options.contains("sched"), "{options} {input}");
            }
            lab.sh("cat streamed | perfmap-gen inject -i - -o - | cmp - streamed");
        }
    });
}

#[test]
fn an_unfinished_file_is_recovered_but_never_replaced_while_perf_writes_it() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        let mut perf = lab.start_recording(&format!("-m 2 -p {}", app.pid));
        lab.sh("until [ $(stat -c %s perf.data) -gt 60000 ]; do sleep 0.05; done");
        lab.run("perfmap-gen inject --in-place")
            .exits(1)
            .says("is still being written");
        perf.signal_group("KILL");
        perf.wait();
        lab.sh(
            "truncate -s -13 perf.data; until perfmap-gen inject --in-place; do sleep 0.1; done",
        )
        .says("is unfinished");
        lab.names("perf.data").assert_split();
    });
}

#[test]
fn hundreds_of_processes_system_wide() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o app");
    lab.write(
        "run",
        "set -e; mount -t tmpfs none /tmp; cp app idle; cp app busy
        for i in $(seq 300); do ./idle > /dev/null & kill -STOP $!; done; ./busy > out & sleep 0.3; rm idle busy
        $PERF record $SAMPLING -a -o perf.data -- sleep 0.5; perfmap-gen inject -o fixed.data",
    );
    lab.with_each_perf(|| {
        lab.sh("unshare --fork --pid --mount-proc --kill-child bash run");
        lab.sh("$PERF script -G -F ip,sym,dso --comms busy -i fixed.data")
            .names()
            .assert_split();
    });
}

#[test]
fn a_recording_from_elsewhere_takes_nothing_from_a_live_pid() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh(r#"release=$(uname -r); sed -i "s/$release/$(tr 0-9 1-90 <<< $release)/g" perf.data"#);
    lab.sh("perfmap-gen inject -o fixed.data")
        .says("another machine or boot");
    lab.names("fixed.data").assert_unnamed();
    lab.record(app.pid, "");
    lab.sh("touch -d 2001-01-01 perf.data; perfmap-gen inject -o fixed.data")
        .says("another machine or boot");
    lab.names("fixed.data").assert_unnamed();
}

#[test]
fn layouts_that_cannot_be_rewritten_are_refused_by_name() {
    let lab = lab!();
    for (magic, name) in [
        ("2ELIFREP", "big-endian"),
        ("PERFFILE", "PERFFILE layout"),
        ("PERFILE2", "header of 0 bytes"),
    ] {
        lab.write("perf.data", [magic.as_bytes(), &[0; 200]].concat());
        lab.run("perfmap-gen inject -o out").exits(1).says(name);
    }
}

fn has_lines(lab: &Lab, input: &str) -> bool {
    let report = lab.run(&format!(
        "timeout 60 $PERF report --stdio -g none --no-children --sort srcline -i {input}"
    ));
    report.stdout.contains("split.c:")
}

/// Stock perf can annotate fixed.data and unwind its stacks. It has source lines too, if this perf shows any.
fn assert_code_stacks_and_lines(lab: &Lab, perf_shows_lines: bool) {
    lab.sh("$PERF annotate --stdio -i fixed.data three_quarters")
        .prints("imul");
    let stacks = lab
        .sh("$PERF script --no-inline -F ip,sym -i fixed.data")
        .stdout;
    let samples = stacks.matches("quarter").count();
    for caller in [" caller\n", " main\n"] {
        assert!(stacks.matches(caller).count() >= samples, "{stacks:.900}");
    }
    if perf_shows_lines {
        assert!(has_lines(lab, "fixed.data"));
    }
}

#[test]
fn annotate_lines_and_dwarf_stacks_work_while_it_runs_and_after() {
    let lab = lab!("root" "perf" "objdump");
    lab.with_each_perf(|| {
        lab.sh(
            "cc -O1 -g $F/split.c -o app; objcopy --only-keep-debug app app.debug; cp app visible",
        );

        lab.sh("$PERF record -N $SAMPLING -o visible.data -- ./visible 100");
        let shows_lines = has_lines(&lab, "visible.data");
        for hide in [
            "rm app",
            "cc -O2 -g -DMAJOR=wrong_a -DMINOR=wrong_b $F/split.c -o new; mv new app",
        ] {
            lab.sh("cp visible app; strip app");
            let app = lab.start("env EMPTY_NAMESPACE=1 ./app");
            lab.sh(&format!(
                "{hide}; perfmap-gen --pid {} --debug-dir .",
                app.pid
            ));
            lab.record(app.pid, "-F 1999 --call-graph dwarf,2048");
            lab.injected("").assert_split();
            assert_code_stacks_and_lines(&lab, shows_lines);
            drop(app);
            assert_code_stacks_and_lines(&lab, shows_lines);
        }
    });
}

#[track_caller]
fn assert_script_and_native_names(names: &Names) {
    for function in ["hotScript", "JsonParser"] {
        let share = names.share_where(|name, _| name.contains(function));
        assert!(share > 5.0, "{names:#?}");
    }
}

#[test]
fn a_container_s_jit_map_works_beside_native_symbols_and_after_exit() {
    let lab = lab!("root" "perf" "node");
    lab.with_each_perf(|| {
        let node = lab.start(
            "unshare --fork --pid --mount-proc sh -c 'mount -t tmpfs none /tmp; exec node --perf-basic-prof $F/jit.js'",
        );
        let pid = node.family()[0];
        lab.sh(&format!("perfmap-gen perf record $SAMPLING -o perf.data -p {pid} -- sleep 0.5"));
        assert_script_and_native_names(&lab.names("perf.data"));
        drop(node);
        assert_script_and_native_names(&lab.names("perf.data"));
    });
}

#[test]
fn the_public_recordings() {
    let lab = lab!("perf");
    let Ok(directory) = std::env::var("TEST_RECORDINGS") else {
        return skip("TEST_RECORDINGS does not name a directory of public recordings");
    };
    let table = fs::read_to_string(format!("{directory}/samples.tsv")).unwrap();
    let counts: BTreeMap<_, _> = table
        .lines()
        .skip(1)
        .map(|line| line.split_once('\t').unwrap())
        .collect();
    for (name, samples) in counts {
        println!("{name}");
        lab.sh(&format!("cp {directory}/{name} in; perfmap-gen inject -i in -o out; cat in | perfmap-gen inject -i - -o - > streamed"));
        for output in ["out", "streamed"] {
            if lab.succeeds(&format!("cmp in {output}")) {
                continue;
            }
            // The one change is to keep perf from a file that this machine has at a recorded path.
            lab.sh(&format!(
                "grep -aq '(unverified)' {output}; perfmap-gen inject --undo -i {output} -o undone"
            ));
            if !name.contains("compressed") {
                lab.sh("cmp in undone");
            }
        }
        // The table has `-` for a recording that perf cannot read.
        let expected = samples
            .parse()
            .unwrap_or_else(|_| count_piped_samples(&lab, "in"));
        assert_sample_count(&lab, "in", expected);
        force_a_rewrite(&lab, expected, samples != "-");
    }
}

/// The path and the recorded build ID of a binary in the output of `explain`.
fn path_and_build_id(binary: &Value) -> Option<(&str, &str)> {
    let path = binary["path"].as_str()?;
    let result = binary["tried"][0]["result"].as_str()?;
    Some((path, result.strip_prefix("build ID ")?))
}

/// Offers a synthesized file for a mapping that has samples, so that records grow, and has perf read the result.
fn force_a_rewrite(lab: &Lab, samples: usize, perf_reads_it: bool) {
    let explained = lab.sh("perfmap-gen explain --json -i in").json();
    let binaries = explained["binaries"].as_array().unwrap();
    let Some((path, id)) = binaries.iter().find_map(path_and_build_id) else {
        return;
    };
    lab.write(
        "all.s",
        ".globl stand_in; .type stand_in, @function; stand_in: .fill 0x1000000, 1, 0x90; .size stand_in, . - stand_in",
    );
    lab.sh(&format!("rm -rf symfs; cc -shared -nostdlib -Wl,-z,noseparate-code,--build-id=0x{id} all.s -o all.so; install -D all.so 'symfs{path}'"));
    lab.sh("perfmap-gen inject -i in -o out --symfs symfs")
        .says("rewrote");
    assert_sample_count(lab, "out", samples);
    lab.sh("perfmap-gen inject --undo -i out -o undone");
    assert_sample_count(lab, "undone", samples);
    println!("  rewritten");
    if perf_reads_it {
        assert_perf_reads_the_same_records(lab);
    }
}

/// Apart from mappings, perf finds as many records of each type in `out` as in `in`.
fn assert_perf_reads_the_same_records(lab: &Lab) {
    let reads = |perf: &String| lab.succeeds(&format!("{perf} report --stats -i in"));
    let Some(perf) = perfs().into_iter().find(reads) else {
        return skip("it needs a newer perf");
    };
    assert_eq!(
        record_counts(lab, &perf, "in"),
        record_counts(lab, &perf, "out")
    );
    // A hardware trace is found through an index of offsets, which a rewrite must keep true.
    assert_eq!(
        trace_packets(lab, &perf, "in"),
        trace_packets(lab, &perf, "out")
    );
}

fn record_counts(lab: &Lab, perf: &str, file: &str) -> String {
    let command = format!(
        "{perf} report --stats -i {file} | grep ' events: ' | grep -vE 'MMAP|TOTAL|COMPRESSED|EVENT_TYPE' | awk '{{ print $1, $3 }}'"
    );
    lab.sh(&command).stdout
}

fn trace_packets(lab: &Lab, perf: &str, file: &str) -> String {
    let command = format!("{perf} report -D -i {file} | grep -c 'PSB$'");
    lab.run(&command).stdout
}
