//! `perfmap-gen perf`, `pack` and `unpack`.

use crate::lab;
use crate::support::{BOXED, Names, deleted, runscs};
use inferno::collapse::Collapse;
use inferno::collapse::perf::Folder;

#[test]
fn record_leaves_a_file_that_bare_perf_resolves_and_ends_as_perf_does() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o original");
    lab.with_each_perf(|| {
        let workload = "sh -c 'cp original app; EMPTY_NAMESPACE=1 ./app 300; rm app; exit 7' > out";
        lab.run(&format!("perfmap-gen perf record $SAMPLING -o perf.data {workload}")).exits(7);
        lab.names("perf.data").assert_split_of("three_quarters", "one_quarter", 95.0);
        let piped = "perfmap-gen perf record $SAMPLING -o - -p $! -- sleep 0.6 | $PERF script -F ip,sym,dso -i -";
        lab.sh(&format!("cp original app; ./app > out & sleep 0.1; rm app; {piped}; kill $!")).names()
            .assert_split();
        assert_eq!(
            lab.run("perfmap-gen perf record --no-such-flag -- true").status,
            lab.run("$PERF record --no-such-flag -- true").status
        );
    });
    lab.run("PERF=/nowhere perfmap-gen perf record true")
        .exits(1)
        .says("set PERF");
}

#[test]
fn ctrl_c_finishes_the_file_and_switched_files_are_fixed_too() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        let interrupt = |prefix: &str| {
            lab.sh("rm -f perf.data");
            let mut perf = lab.spawn(&format!("exec {prefix} record $SAMPLING -m 2 -o perf.data -p {}", app.pid));
            lab.sh("until [ $(stat -c %s perf.data || echo 0) -gt 40000 ]; do sleep 0.05; done");
            perf.signal_group("INT");
            perf.wait()
        };
        assert_eq!(interrupt("$PERF"), interrupt("perfmap-gen perf"));
        lab.names("perf.data").assert_split();
        lab.sh(&format!(
            "rm perf.data; perfmap-gen perf record $SAMPLING --switch-output=1s -o perf.data -p {} -- sleep 1.5",
            app.pid
        ));
        // One of the files may have only a few samples.
        let all = lab.sh("test $(ls perf.data.* | wc -l) -ge 2; for file in perf.data.*; do $PERF script -F ip,sym,dso -i $file; done");
        all.names().assert_split();
    });
}

#[test]
fn perf_s_recording_survives_our_failure() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    let output = lab.sh(&format!("touch blocked; perfmap-gen --buildid-dir blocked/cache perf record -N $SAMPLING -o perf.data -p {} -- sleep 0.6", app.pid));
    output.says("perf.data is as perf left it");
    lab.injected("").assert_split();
}

#[test]
fn readers_work_on_a_recording_that_was_never_injected() {
    let lab = lab!("root" "perf" "objdump");
    lab.sh("cc -O1 -static $F/split.c -o full; install -D full symfs/app; mkdir root; strip full -o root/app; cc $F/launch.c -o launch");
    let app = deleted(&lab, "");
    let contained = lab.start("./launch root root /app");
    lab.with_each_perf(|| {
        lab.record(app.pid, "");
        lab.sh("cp perf.data original; perfmap-gen perf report --stdio")
            .prints("three_quarters");
        lab.sh("perfmap-gen perf script -F ip,sym,dso -iperf.data")
            .names()
            .assert_split();
        lab.sh("perfmap-gen perf annotate --stdio three_quarters; cmp perf.data original")
            .prints("imul");
        lab.record(contained.pid, "");
        lab.sh("$PERF script -F ip,sym,dso --symfs $PWD/symfs")
            .names()
            .assert_unnamed();
        lab.sh("perfmap-gen perf script -F ip,sym,dso --symfs $PWD/symfs")
            .names()
            .assert_split();
    });
}

#[test]
fn in_a_pid_namespace_with_the_outer_proc() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o original");
    let inside = |script: &str| {
        lab.write(
            "inside",
            format!("set -e; mount -t tmpfs none /tmp; cp original app; ./app > out & sleep 0.2; rm app; {script}"),
        );
        lab.run("unshare --fork --pid --mount --kill-child bash inside")
    };
    inside("perfmap-gen --pid $!; cat /tmp/perf-$!.map")
        .exits(0)
        .says("(app): wrote")
        .prints(" three_quarters\n");
    inside(&format!("perfmap-gen --pid {}", std::process::id()))
        .exits(1)
        .says("no process has pid");
    inside("perfmap-gen record -e cpu-clock:u -p $! --duration 0.8").exits(0);
    lab.names("perf.data").assert_split();
    lab.with_each_perf(|| {
        inside("perfmap-gen perf record $SAMPLING -o perf.data -p $! -- sleep 0.6").exits(0);
        lab.names("perf.data").assert_split();
    });
    inside("setpriv --bounding-set -sys_admin perfmap-gen perf record -p $! -- true")
        .exits(1)
        .says("--mount-proc");
}

#[test]
fn a_hidden_process_goes_through_perf_script_and_inferno() {
    let lab = lab!("perf");
    let app = deleted(&lab, "-O0 -fno-omit-frame-pointer");
    lab.with_each_perf(|| {
        let script = lab
            .sh(&format!("perfmap-gen perf record $SAMPLING -g -o perf.data -p {} -- sleep 0.6; $PERF script", app.pid))
            .stdout;
        let mut folded = Vec::new();
        let mut svg = Vec::new();
        Folder::default().collapse(script.as_bytes(), &mut folded).unwrap();
        inferno::flamegraph::from_reader(&mut Default::default(), &folded[..], &mut svg).unwrap();
        assert!(String::from_utf8(folded).unwrap().contains(";main;caller;three_quarters "));
        assert!(String::from_utf8(svg).unwrap().contains("<title>one_quarter ("));
    });
}

/// The hot functions of the workloads in the next test, each with its number of samples.
fn workload_functions(names: Names) -> Vec<(String, usize)> {
    let mut functions = Vec::new();
    for ((name, _), samples) in names.0 {
        if name.starts_with("visible_") || name.contains("quarter") || name.contains("hotScript") {
            functions.push((name, samples));
        }
    }
    functions
}

#[test]
fn a_pack_resolves_on_a_machine_that_has_nothing() {
    let lab = lab!("root" "perf" "node");
    lab.with_each_perf(|| {
        let app = deleted(&lab, "");
        lab.sh("cc -O1 -DMAJOR=visible_major -DMINOR=visible_minor $F/split.c -o visible; cc -O1 -DMAJOR=idle_major -DMINOR=idle_minor $F/split.c -o idle");
        let visible = lab.start("./visible");
        let node = lab.start("node --perf-basic-prof $F/jit.js");
        let idle = lab.start("./idle");
        idle.pause();
        lab.sh(&format!("$PERF record -q --no-bpf-event -e cpu-clock -o perf.data -p {},{},{},{} -- sleep 1", app.pid, visible.pid, node.pid, idle.pid));
        let here = workload_functions(lab.injected(""));
        lab.sh("perfmap-gen pack -o full.tar; perfmap-gen pack --symbols-only -i fixed.data -o small.tar");
        drop((app, visible, node, idle));
        lab.sh("rm -r visible home *.data; ! grep -q idle_major full.tar");
        lab.sh("tar tf full.tar").prints("/elf\n").prints("kallsyms\n");
        assert!(!lab.sh("tar tf small.tar").stdout.contains("/elf\n"));
        for pack in ["small.tar", "full.tar"] {
            lab.sh(&format!("perfmap-gen report -i {pack}")).prints("visible_major").prints("hotScript");
            let touched = lab.sh(&format!("touch before; perfmap-gen unpack {pack} -o perf.data; find . -newer before -type f")).stdout;
            for path in touched.lines() {
                let is_expected = path == "./perf.data" || path.starts_with("./home/.debug/") || path.starts_with("./log");
                assert!(is_expected, "{touched}");
            }
            let there = workload_functions(lab.names("perf.data"));
            assert!(here.len() >= 5 && here.iter().all(|function| there.contains(function)), "{here:?}\n{there:?}");
        }
        lab.sh("$PERF annotate --stdio visible_major").prints("imul");
    });
}

#[test]
fn a_damaged_or_hostile_pack_writes_nothing() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh("perfmap-gen pack -o good.tar; rm -r home; head -c 20000 good.tar > cut.tar; sed s/three_quarters/forged_by_them/g good.tar > forged.tar");
    lab.run("perfmap-gen unpack cut.tar -o out")
        .exits(1)
        .says("cut short");
    lab.run("perfmap-gen unpack forged.tar -o out")
        .exits(1)
        .says("is not what that ID says");
    lab.sh("test ! -e out; test ! -e home/.debug; mkdir deep; echo x > extra; tar rPf good.tar --transform s,^,../, extra; rm extra");
    lab.sh("cd deep; perfmap-gen unpack ../good.tar -o out; test ! -e ../extra");
    lab.names("deep/out").assert_split();
}

#[test]
fn compressed_packs_are_what_tar_reads_and_a_bomb_is_refused() {
    let lab = lab!("perf" "zstd" "gzip");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh("for name in p.tar p.tar.zst p.tar.gz; do perfmap-gen pack -o $name; done");
    drop(app);
    lab.sh("zstd -dc p.tar.zst | cmp - p.tar; gzip -dc p.tar.gz | cmp - p.tar; zstd -19 < p.tar > by-hand");
    for pack in ["p.tar.zst", "p.tar.gz", "by-hand"] {
        lab.sh(&format!(
            "rm -rf home perf.data; perfmap-gen report -i {pack}"
        ))
        .prints("three_quarters");
        lab.sh(&format!(
            "perfmap-gen explain -i {pack}; cat {pack} | perfmap-gen unpack - -o perf.data"
        ));
        lab.names("perf.data").assert_split();
        lab.run(&format!(
            "head -c -3 {pack} > cut; perfmap-gen unpack cut -o out"
        ))
        .exits(1)
        .says("cut short");
    }
    lab.run("gzip -k perf.data; perfmap-gen report -i perf.data.gz")
        .exits(1)
        .says("decompress it first");
    // With so little room, expanding it would fail in another way.
    lab.sh("truncate -s 400M zeros; tar c zeros | zstd -1 > bomb.tar.zst");
    lab.run("ulimit -f 1000; perfmap-gen report -i bomb.tar.zst")
        .exits(1)
        .says("expands beyond the limit");
}

#[test]
fn perf_s_own_options_may_come_first_and_what_is_not_understood_is_said() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    let record = format!("record $SAMPLING -o perf.data -p {} -- sleep 0.3", app.pid);
    lab.sh(&format!(
        "perfmap-gen perf --no-pager --debug verbose=0 --buildid-dir $PWD/mine {record}"
    ));
    lab.sh("$PERF --buildid-dir $PWD/mine script -F ip,sym,dso")
        .names()
        .assert_split();
    lab.record(app.pid, "");
    lab.sh("perfmap-gen perf --debug verbose=1 report --stdio")
        .prints("three_quarters")
        .says("build id event");
    for words in [
        "--no-such-option report",
        "script record nothing-such",
        "diff",
    ] {
        lab.run(&format!("perfmap-gen perf {words} --no-such-flag"))
            .says("does not understand");
    }
    assert_eq!(
        lab.sh("perfmap-gen perf --no-pager evlist; perfmap-gen perf --version")
            .stderr,
        ""
    );
    lab.run("perfmap-gen perf --no-pager")
        .exits(2)
        .says("no command");
}

#[test]
fn script_report_reads_the_fixed_copy_wherever_the_script_puts_its_arguments() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh("mkdir -p core/scripts/python/bin; mv perf.data 'my data'");
    lab.write(
        "core/scripts/python/bin/passes-report",
        "perf script -F ip,sym,dso \"$@\"",
    );
    lab.write(
        "core/scripts/python/bin/keeps-report",
        "test \"$1\" = word && perf script -F ip,sym,dso",
    );
    lab.with_each_perf(|| {
        lab.sh("cp 'my data' perf.data");
        for words in [
            "report passes",
            "rep keeps word",
            "report passes -i 'my data'",
        ] {
            lab.sh(&format!(
                "perfmap-gen perf --exec-path=$PWD/core script {words}"
            ))
            .names()
            .assert_split();
        }
    });
}

#[test]
fn a_recording_of_a_sentry_without_its_guests_gets_a_warning() {
    const WARNING: &str = "but none of its guests";
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("cc -O0 $F/nap.c -o rootfs/bin/nap");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "exec /bin/nap");
        let sentry = sandbox.sentry();
        let options = "record $SAMPLING -F 99";
        lab.sh(&format!(
            "$PERF {options} -o sentry.data -p {sentry} -- sleep 0.1; $PERF {options} -o - -p {sentry} -- sleep 0.1 > stream
            $PERF {options} -o gofer.data -p {} -- true",
            sandbox.gofer()
        ));
        let whole = lab.sh(&format!(
            "perfmap-gen perf {options} -o whole.data -p {sentry} -- sleep 0.1
            perfmap-gen report -i whole.data; perfmap-gen report -i gofer.data"
        ));
        assert!(!whole.stderr.contains(WARNING), "{}", whole.stderr);
        drop(sandbox);
        for command in [
            "inject -i sentry.data --in-place",
            "report -i sentry.data",
            "explain -i sentry.data",
            "inject -i - -o - < stream > fixed",
        ] {
            lab.sh(&format!("perfmap-gen {command}"))
                .says(WARNING)
                .says(&format!("perfmap-gen perf record -p {sentry}"));
        }
    }
}

#[test]
fn symfs_takes_a_layout() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -Wl,--build-id=none $F/split.c -o app; $PERF record -N $SAMPLING -o perf.data -- ./app 300 > out
        install -D app flat/app; install -D app tree/$PWD/app; rm app");
    for symfs in ["flat,flat", "tree,hierarchy"] {
        lab.sh(&format!(
            "perfmap-gen perf script -F ip,sym,dso --symfs {symfs}"
        ))
        .names()
        .assert_marked_split();
    }
}

#[test]
fn our_cache_is_perf_s_whatever_its_settings() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    for setup in [
        "true",
        "chown 4242 home/.perfconfig",
        "export PERF_CONFIG=/dev/null",
        "export PERF_CONFIG_NOGLOBAL=1",
        r#"printf '[buildid]\r\nDir = "%s/cache 2" ; newer\r\n' $PWD >> home/.perfconfig"#,
    ] {
        for inject_and_read in [
            "PERF=$PERF perfmap-gen inject -o fixed.data; $PERF",
            // Without perf its settings are not known, so the default cache applies.
            "PERF=/nowhere perfmap-gen inject -o fixed.data; PERF_CONFIG=/dev/null $PERF",
        ] {
            let script = lab.sh(&format!(
                r"rm -rf home/.debug home/.perfconfig cache*; printf '[buildid]\n\tdir = %s/cache # mine\n' $PWD > home/.perfconfig
                {setup}; {inject_and_read} script -F ip,sym,dso -i fixed.data"
            ));
            println!("{setup}; {inject_and_read}");
            Names::parse(&script.stdout).assert_split();
        }
    }
}

#[test]
fn a_stream_names_jobs_that_end_while_their_binaries_are_still_being_saved() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 -static $F/split.c -o small; head -c 300M /dev/urandom > pad
        cc -O1 -static -DMAJOR=large_major -DMINOR=large_minor $F/split.c -o large; objcopy --add-section .pad=pad large");
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o - -- {BOXED} sh -c \"cp $PWD/large $PWD/small .; ./large 100; ./small 100\" > perf.data"
    ));
    let names = lab.names("perf.data");
    for function in ["large_major", "three_quarters"] {
        assert!(
            names.count_where(|name, _| name == function) > 20,
            "{names:#?}"
        );
    }
}
