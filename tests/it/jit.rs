//! JIT code has the name that it had when it was sampled.

use crate::lab;
use crate::support::{BOXED, Lab, Score, runscs};

/// A lab with the program `reuse`, a JIT that keeps putting new functions at the addresses of old ones. Its first
/// argument says how it lists them.
fn reuse_lab() -> Option<Lab> {
    let lab = Lab::new(&["root", "perf"])?;
    lab.sh("cc -O1 -fno-omit-frame-pointer $F/reuse.c -o reuse");
    Some(lab)
}

/// The pid with the most samples in perf.data.
#[track_caller]
fn busiest_pid(lab: &Lab) -> String {
    let report = lab.sh("perfmap-gen report --json --sort pid").json();
    report["events"][0]["rows"][0]["pid"].to_string()
}

#[track_caller]
fn record_and_score(lab: &Lab, options: &str, command: &str) -> Score {
    print!("{command}: ");
    lab.record_wrapped(options, command);
    lab.assert_parity("perf.data");
    lab.score_by_address("")
}

#[test]
fn each_way_to_list_code_in_a_container_that_is_gone() {
    let Some(lab) = reuse_lab() else { return };
    lab.with_each_perf(|| {
        lab.sh(&format!(
            "$PERF record $SAMPLING -o perf.data -- {BOXED} $PWD/reuse map 300 > out"
        ));
        assert_eq!(lab.score_by_address("").right, 0);
    });
    for how in [
        "map",
        "dump",
        "moves",
        "buffered",
        "rewritten",
        "renamed",
        "exit",
        "map+fork",
        "dump+fork",
    ] {
        // One pause of the follower contests all of its time, so a run must be much longer than that.
        let workload = format!("{BOXED} $PWD/reuse {how} 2400");
        lab.with_next_perf(|| {
            record_and_score(&lab, "", &workload).assert(95.0);
        });
    }
}

#[test]
fn a_line_that_was_held_back_does_not_leave_its_samples_to_the_function_before() {
    let Some(lab) = reuse_lab() else { return };
    let workload = format!("{BOXED} sh -c \"$PWD/reuse late 1500 > /dev/null\"");
    lab.with_each_perf(|| {
        record_and_score(&lab, "", &workload).assert(0.0);
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING --no-buffering -o - -- {workload} > perf.data"
        ));
        lab.score_by_address("").assert(0.0);
    });
}

#[test]
fn a_runtime_that_holds_lines_back_with_no_sign_gets_no_wrong_plain_name() {
    let lab = lab!("root" "perf");
    // Each function replaces the one before, and its line comes alone. The first has long been listed.
    lab.sh("sed 's/generation % 3/0/' $F/reuse.c | cc -O1 -I$F -x c - -o reuse");
    let jit = lab.start(&format!("{BOXED} $PWD/reuse late 60000"));
    let record = format!("$SAMPLING -p {}", jit.innermost());
    lab.with_next_perf(|| {
        lab.sh(&format!(
            "sleep 0.3; perfmap-gen perf record {record} -o perf.data -- sleep 0.6"
        ));
        lab.score_by_address("").assert(0.0);
        lab.sh(&format!(
            "perfmap-gen perf record {record} --no-buffering -o - -- sleep 0.6 > perf.data"
        ));
        lab.score_by_address("").assert(0.0);
    });
}

#[test]
fn a_jitdump_is_known_by_its_content_whatever_it_is_called() {
    let lab = lab!("root" "perf");
    let keep_header_in_buffer = r"s/^  fflush(list);//";
    for (path, change, how) in [
        ("/tmp/jit-99-%d-aB3dEf", "", "dump"),
        ("/tmp/code of %d.log", "", "dump+fork"),
        ("/tmp/trace", keep_header_in_buffer, "dump"),
    ] {
        lab.sh(&format!(
            "sed 's,/tmp/jit-%d.dump,{path},; {change}' $F/reuse.c | cc -O1 -I$F -x c - -o reuse"
        ));
        record_and_score(&lab, "", &format!("{BOXED} $PWD/reuse {how} 400")).assert(95.0);
        // Nothing watches, and the file is left behind.
        lab.sh(&format!(
            "unshare --mount sh -ec 'mount -t tmpfs none /tmp
             $PERF record $SAMPLING -o perf.data -- ./reuse {how} 300 > out; perfmap-gen inject -o fixed.data'"
        ));
        assert_eq!(lab.score_by_address("").right, 0);
        lab.score_by_address("-i fixed.data").assert(95.0);
    }
}

#[test]
fn a_process_is_saved_before_its_large_copy_of_text_is_compared() {
    let lab = lab!("root" "perf" "jq");
    lab.sh("cc -O1 $F/copied.c -o copied");
    // The child runs until a scan has found the binary of its anonymous code, and then the index of that scan is printed.
    lab.write(
        "start",
        r#"mkfifo started; ./copied > started & read child < started
        first_with_copy='.regions[] | select(.mapping.name == "" and .outcome.Ok) | .first'
        until jq -e "$first_with_copy" home/.local/state/perfmap-gen/boots/*/$child-*.json 2> /dev/null; do sleep 0.1; done
        sleep 0.2; kill $child"#,
    );
    lab.record_wrapped("", "timeout 60 sh start");
    assert_eq!(lab.read("out").lines().next(), Some("1"));
    let mut score = Score::default();
    for (comm, _, function, library) in lab.rows("") {
        if comm == "child" && function != "main" && !library.contains("libc") {
            score.add(&function, function == "in_copy");
        }
    }
    score.assert(100.0);
}

#[test]
fn a_jitdump_with_any_clock_and_in_a_time_namespace() {
    let Some(lab) = reuse_lab() else { return };
    for clock in ["", "-k mono", "-k monotonic_raw", "-k realtime"] {
        for offset in [-5, 86400] {
            let command =
                format!("unshare --time --fork --monotonic {offset} {BOXED} $PWD/reuse dump 700");
            record_and_score(&lab, clock, &command).assert(95.0);
        }
    }
}

#[test]
fn our_own_record_and_watch_follow_a_map_too() {
    let Some(lab) = reuse_lab() else { return };
    lab.sh(&format!(
        "perfmap-gen record -e cpu-clock:u -- {BOXED} $PWD/reuse map 2400 > out"
    ));
    lab.score_by_address("").assert(95.0);
    for how in ["map+fork", "dump+fork"] {
        let jit = lab.start(&format!("{BOXED} $PWD/reuse {how} 5000"));
        // The child alone: it was forked before any scan.
        let child = jit.innermost();
        let mut watch = lab.spawn(&format!("exec perfmap-gen watch --no-map --pid {child}"));
        watch.wait_for("watching", 1);
        lab.record(child, "");
        drop(jit);
        watch.wait();
        lab.injected("");
        lab.score_by_address("-i fixed.data").assert(95.0);
    }
}

#[test]
fn a_child_that_was_forked_earlier_has_what_it_inherited() {
    let lab = lab!("root" "perf");
    lab.sh("sed 's/PERIOD_MS = 80/PERIOD_MS = 60000/' $F/reuse.c | cc -O1 -I$F -x c - -o reuse");
    for how in ["map+fork", "dump+fork"] {
        let jit = lab.start(&format!("{BOXED} $PWD/reuse {how} 60000"));
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.3",
            jit.innermost()
        ));
        lab.score_by_address("").assert(100.0);
    }
}

#[test]
fn a_child_that_has_unmapped_its_code_is_named_by_its_own_map() {
    let lab = lab!("root" "perf");
    // At once the child puts gen_81 where it has inherited gen_0. In the end it unmaps all its code, and waits.
    let changes = r#"s/PERIOD_MS = 80/PERIOD_MS = 1000/; s/first += GENERATIONS;/function = make(first = 81);/
        s/  if (is("exit")) write_whole();/if (is_child) { munmap(arena, PAGES * PAGE); puts("unmapped"); fflush(stdout); pause(); }/
        s/  usleep(30000);/puts("ready"); fflush(stdout); getchar();/"#;
    lab.sh(&format!(
        "sed '{changes}' $F/reuse.c | cc -O1 -I$F -x c - -o reuse"
    ));
    let mut jit = lab.start(&format!("{BOXED} $PWD/reuse map+fork 500"));
    let mut perf = lab.start_recording(&format!("-p {}", jit.innermost()));
    jit.send_line();
    jit.wait_for("unmapped", 1);
    perf.stop("INT");
    let names = lab.injected("");
    let of_child = names.share_where(|name, _| name.starts_with("gen_81"));
    assert!(of_child > 10.0, "{names:#?}");
    lab.score_by_address("-i fixed.data").assert(0.0);
}

#[test]
fn a_worker_that_shares_its_parent_s_code_and_map_has_proven_names() {
    let lab = lab!("root" "perf");
    // As in PHP, the parent only waits, and its child compiles into shared memory and writes to the inherited file.
    let changes = "s/MAP_PRIVATE | MAP_ANON/MAP_SHARED | MAP_ANON/; s/^    open_list();//; s/: ready(argc - 1, argv + 1)/: 0/";
    lab.sh(&format!(
        "sed '{changes}; s/PERIOD_MS = 80/PERIOD_MS = 200/' $F/reuse.c | cc -O1 -I$F -x c - -o php"
    ));
    record_and_score(&lab, "", &format!("{BOXED} $PWD/php map+fork 1400")).assert(90.0);
}

#[test]
fn with_nothing_watching_a_reused_address_is_contested() {
    let Some(lab) = reuse_lab() else { return };
    let host = "unshare --mount bash -ec 'mount -t tmpfs none /tmp; eval \"$0\"'";
    lab.with_each_perf(|| {
        let run = |how: &str| {
            lab.sh(&format!(
                "{host} '$PERF record $SAMPLING -o perf.data -- ./reuse {how} 700 > out; perfmap-gen inject -o fixed.data
                 $PERF script -F comm,ip,sym,dso -i fixed.data > here; perfmap-gen report'"
            ))
        };
        run("map").says("contested").says("perfmap-gen perf record").prints("[contested JIT code]");
        let score = lab.score_by_address("-i fixed.data");
        score.assert(0.0);
        assert!(score.percent(score.contested) > 90.0);
        assert!(!lab.read("here").contains("/tmp/perf-"));
        lab.sh("perfmap-gen report -i fixed.data; perfmap-gen explain -i fixed.data").prints("is contested");
        for how in ["exit", "dump"] {
            run(how);
            lab.score_by_address("-i fixed.data").assert(95.0);
        }
    });
}

#[test]
fn the_map_of_an_earlier_owner_of_the_pid_names_nothing() {
    let lab = lab!("root" "perf");
    lab.sh("sed 's/mmap(NULL, PAGES/mmap((void *)0x10000000, PAGES/' $F/reuse.c | cc -O1 -I$F -x c - -o reuse");
    lab.write("start", "echo '10000000 100000 earlier' > /tmp/perf-$$.map; touch -d '1 hour ago' /tmp/perf-$$.map; exec ./reuse $1 400");
    lab.with_each_perf(|| {
        for recorder in ["perfmap-gen perf", "$PERF"] {
            let script = format!(
                "{recorder} record $SAMPLING -o perf.data -- sh start silent > out; perfmap-gen inject --in-place; $PERF script -F ip,sym"
            );
            let names = lab.sh(&format!("unshare --mount bash -ec 'mount -t tmpfs none /tmp; {script}'")).stdout;
            assert!(!names.contains("earlier"), "{names:.300}");
        }
        // The new owner appends to it.
        record_and_score(&lab, "", "unshare --mount sh -c 'mount -t tmpfs none /tmp; exec sh start map'").assert(90.0);
    });
}

#[test]
fn two_processes_that_append_to_one_map_do_not_get_each_other_s_names() {
    let Some(lab) = reuse_lab() else { return };
    // Each is pid 1 of a namespace of its own, and both have the same addresses.
    let jit = "unshare --pid --fork setarch -R ./reuse map 1000";
    lab.sh(&format!(
        "unshare --mount sh -ec 'mount -t tmpfs none /tmp
         perfmap-gen perf record $SAMPLING -o perf.data -- sh -c \"{jit} 0 & {jit} 99; wait\" > out'"
    ));
    let score = lab.score_by_address("");
    score.assert(0.0);
    assert!(score.percent(score.contested) > 90.0);
}

#[test]
fn names_keep_arriving_in_a_pipe() {
    let Some(lab) = reuse_lab() else { return };
    // Under this name it is taken for a runtime that writes each line at once, so its latest function is proven too.
    lab.sh("cp reuse mono");
    lab.with_each_perf(|| {
        let workload = format!("{BOXED} sh -c \"$PWD/mono map 1500 > /dev/null\"");
        lab.sh(&format!("perfmap-gen perf record $SAMPLING -m 8 -o - -- {workload} > perf.data"));
        lab.score_by_address("").assert(90.0);
        let workload = workload.replace(" map ", " dump ");
        lab.sh(&format!(
            "$PERF record $SAMPLING -m 8 -o - -- {workload} | perfmap-gen inject --store none -i - -o perf.data"
        ));
        lab.score_by_address("").assert(90.0);
    });
}

#[test]
fn code_lines_and_rows_in_stock_perf_and_in_a_pack() {
    let Some(lab) = reuse_lab() else { return };
    lab.with_each_perf(|| {
        lab.sh(&format!("perfmap-gen perf record $SAMPLING -o first.data -- {BOXED} $PWD/reuse dump 300 > out"));
        record_and_score(&lab, "", &format!("{BOXED} $PWD/reuse dump+fork 400"));
        let rows = lab.sh("$PERF report --stdio --sort dso,sym").stdout;
        assert_eq!(rows.matches(" gen_0").count(), 1, "{rows}");
        assert_eq!(lab.sh("grep -l gen_81 -r home/.debug/perfmap-gen | wc -l").stdout, "1\n");
        let paired = lab.sh("$PERF diff first.data perf.data | grep ' gen_2$'").stdout;
        assert!(paired.lines().count() == 1 && paired.matches('%').count() == 2, "{paired}");
        lab.sh("perfmap-gen inject -o again.data; cmp perf.data again.data");
        let pid = busiest_pid(&lab);
        lab.sh(&format!("perfmap-gen report --dsos '[JIT]' --pid {pid}")).prints("gen_0");
        lab.sh("perfmap-gen pack -o all.tar; rm -r home/.debug home/.local; perfmap-gen unpack all.tar -o perf.data");
        lab.score_by_address("").assert(95.0);
        lab.sh("$PERF annotate --stdio gen_2").prints("jne");
        lab.sh("perfmap-gen report --lines -i all.tar").prints("made.js:102");
        // Not every build of perf shows lines, even for ordinary DWARF.
        let plain = lab.sh("cc -O1 -g $F/split.c -o app; $PERF record $SAMPLING -o plain.data ./app 50; $PERF script -F ip,srcline -i plain.data");
        let lines = lab.sh("$PERF script -F ip,sym,srcline").stdout;
        assert!(lines.contains("made.js:102") || !plain.stdout.contains("split.c:"));
    });
}

#[test]
fn a_rescued_file_is_merged_after_its_process_has_gone() {
    let Some(lab) = reuse_lab() else { return };
    for (how, file) in [("exit", "perf-*.map"), ("dump", "jit-*.dump")] {
        lab.sh(&format!("$PERF record $SAMPLING -o perf.data -- {BOXED} sh -c \"$PWD/reuse {how} 600; cp {file} $PWD/rescued\" > out"));
        let pid = busiest_pid(&lab);
        lab.injected(&format!("--merge {pid}:rescued"));
        lab.score_by_address("-i fixed.data").assert(95.0);
        lab.sh(&format!("perfmap-gen report --merge {pid}:rescued"))
            .prints("gen_3");
        lab.run("perfmap-gen report --merge 4000000:rescued")
            .exits(1)
            .says("not in the recording");
        lab.run("perfmap-gen report --merge rescued")
            .exits(2)
            .says("PID:FILE");
        if how == "dump" {
            // Each function takes two records of 4,214 bytes together.
            lab.sh(&format!(
                "head -c 15000 rescued > torn; perfmap-gen report --merge {pid}:torn 2> said; test ! -s said"
            ))
            .prints("gen_2");
            lab.sh(&format!("(head -c $((40 + 3 * 4214)) rescued; head -c 64 /dev/zero) > damaged; perfmap-gen report --merge {pid}:damaged"))
                .says("is damaged")
                .says("3 functions")
                .prints("gen_2");
        }
    }
}

#[test]
fn the_store_grows_with_a_map_and_is_pruned() {
    let lab = lab!("root");
    lab.sh("sed 's/PERIOD_MS = 80/PERIOD_MS = 2/; s/gen_%d/a_function_in_app.js:%d/; s/\\[24\\]/[64]/' $F/reuse.c | cc -O1 -I$F -x c - -o reuse");
    let jit = lab.start(&format!("{BOXED} $PWD/reuse map 60000"));
    let pid = jit.innermost();
    for _ in 0..3 {
        lab.run(&format!(
            "timeout 0.7 perfmap-gen watch --no-map --interval 50ms --store store --pid {pid}"
        ))
        .exits(124);
    }
    let size = |files: &str| lab.sh(&format!("cat {files} | wc -c")).number();
    let map = size(&format!("/proc/{pid}/root/tmp/perf-*.map"));
    let stored = size("store/boots/*/*.jit/*");
    assert!(
        stored > map / 2 && stored <= 2 * map,
        "{stored} bytes for {map}"
    );
    lab.sh(&format!(
        "echo '1000 10 anew' > /proc/{pid}/root/tmp/perf-*.map; perfmap-gen watch --once --no-map --store store --pid {pid}"
    ));
    let logs_left_by_gc = |age: &str| {
        lab.sh(&format!(
            "perfmap-gen gc -q --store store --max-age {age} > /dev/null; ls store/boots/*/*.jit | cut -d. -f3 | uniq"
        ))
    };
    assert_eq!(logs_left_by_gc("1h").stdout, "0\n1\n");
    assert_eq!(logs_left_by_gc("0").stdout, "1\n");
    drop(jit);
    lab.sh("perfmap-gen gc --store store --max-age 0; ! ls store/boots/*/*.jit");
}

#[test]
fn under_gvisor_with_a_tmp_that_the_gofer_serves() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/reuse.c -o rootfs/bin/reuse");
    for runsc in runscs() {
        for how in ["map", "dump"] {
            // With something in it, gVisor leaves /tmp on the root.
            lab.sh("rm -f rootfs/tmp/*; touch rootfs/tmp/keep");
            let runtime = if lab.succeeds(&format!("{runsc} flags 2>&1 | grep overlay2")) {
                format!("{runsc} --overlay2=none")
            } else {
                runsc.clone()
            };
            lab.with_next_perf(|| {
                let sandbox = lab.container(
                    &runtime,
                    &format!(
                        "rm -f /tmp/*-*; reuse {how} 60000 100 > /dev/null & exec reuse {how} 60000"
                    ),
                );
                lab.sh(&format!(
                    "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 1.5",
                    sandbox.sentry()
                ));
                drop(sandbox);
                print!("{runsc} {how}: ");
                lab.score_by_address("").assert(95.0);
                let repeated_rows = lab
                    .sh("$PERF report --stdio --sort dso,sym | grep -o ' gen_.*' | sort | uniq -d");
                assert_eq!(repeated_rows.stdout, "");
            });
        }
    }
}

#[test]
fn under_gvisor_the_advice_gets_a_map_out_of_the_sandbox() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("sed 's/PERIOD_MS = 80/PERIOD_MS = 60000/' $F/reuse.c | cc -O1 -I$F -x c - -o rootfs/bin/reuse");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "exec reuse map 60000");
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.5",
            sandbox.sentry()
        ));
        let report = lab.sh("perfmap-gen report").prints("--merge").stdout;
        // The advice has two parts in backquotes: a command that copies the map out, and options that merge it.
        let advice = report
            .lines()
            .find(|line| line.contains("--merge"))
            .unwrap();
        let parts: Vec<_> = advice.split('`').collect();
        let copy_command = parts[1].replacen("runsc", &runsc, 1);
        let merge_options = parts[3];
        lab.sh(&copy_command);
        drop(sandbox);
        lab.injected(merge_options);
        lab.score_by_address("-i fixed.data").assert(95.0);
    }
}

#[test]
fn a_range_that_is_mapped_again_and_again_costs_no_more_each_time() {
    let Some(lab) = reuse_lab() else { return };
    let flip = "{ mprotect(arena, PAGE, PROT_READ); mprotect(arena, PAGE, 7); function(); }";
    lab.sh(&format!(
        "sed 's/ function();/ {flip}/; s/0xb9, 0, 0, 1, 0/0xb9, 0, 99, 0, 0/' $F/reuse.c | cc -O1 -I$F -x c - -o reuse"
    ));
    record_and_score(&lab, "-m 1024", &format!("{BOXED} $PWD/reuse dump 900")).assert(95.0);
}
