//! Every name is proven, marked as unproven, or unknown.

use crate::lab;
use crate::support::TWO_BUILDS;
use crate::support::{BOXED, Lab, wait_until};

const LIBRARIES: &str = "cc -O1 $FLAGS -shared -fPIC -DLIBRARY $F/split.c -o a.so
    cc -O1 $FLAGS -shared -fPIC -DLIBRARY -DMAJOR=other_major -DMINOR=other_minor $F/split.c -o b.so
    cc -pthread $F/launch.c -o launch";

/// Records `./app` from its start to its end, with plain perf.
fn record_app(lab: &Lab, options: &str) {
    lab.sh(&format!(
        "$PERF record $SAMPLING {options} -o perf.data -- ./app 400"
    ));
}

#[test]
fn an_ordinary_program_gets_no_mark_even_after_a_rebuild() {
    let lab = lab!("perf");
    lab.sh(TWO_BUILDS);
    lab.with_each_perf(|| {
        lab.sh("rm -f app; cp right app; sleep 0.1");
        record_app(&lab, "--buildid-mmap");
        lab.sh("perfmap-gen report").prints("three_quarters\n");
        lab.injected("").assert_split();
        lab.sh("$PERF buildid-cache --add app; rm app; cp other app");
        lab.injected("").assert_split();
    });
}

#[test]
fn a_copy_of_a_program_that_is_in_perf_s_cache_already_gets_no_mark() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o first");
    lab.with_each_perf(|| {
        lab.sh("$PERF buildid-cache --add first; rm -f app; cp first app; sleep 0.1");
        record_app(&lab, "--no-buildid-mmap");
        lab.injected("").assert_split();
    });
}

#[test]
fn a_file_that_was_touched_since_keeps_its_names_with_the_mark_in_every_format() {
    let lab = lab!("perf");
    lab.with_each_perf(|| {
        lab.sh("rm -rf app home; cc -O1 $F/split.c -o app");
        record_app(&lab, "--no-buildid-mmap");
        lab.sh("sleep 0.1; touch app");
        lab.names("perf.data").assert_split();
        lab.injected("").assert_marked_split();
    });
    let summary = lab.run("perfmap-gen inject --strict --json -o fixed.data");
    assert!(
        summary.exits(3).json()["unproven_percent"]
            .as_f64()
            .unwrap()
            > 95.0
    );
    lab.sh("perfmap-gen inject -o fixed.data")
        .says("marked [unproven] for")
        .says("perfmap-gen perf record");
    for format in ["table", "tree", "folded", "flamegraph", "pprof | zcat"] {
        lab.sh(&format!("perfmap-gen report --format {format}"))
            .prints("three_quarters [unproven]");
    }
    let report = lab
        .run("perfmap-gen report --strict --format json")
        .exits(3)
        .json();
    let frames = report["frames"].as_array().unwrap();
    let is_marked = |frame: &serde_json::Value| {
        frame["symbol"] == "three_quarters [unproven]" && frame["unproven"] == true
    };
    assert!(frames.iter().any(is_marked), "{frames:?}");
    lab.run("perfmap-gen explain --strict -i perf.data")
        .exits(3);
}

#[test]
fn the_mark_travels_with_the_name_until_there_is_proof() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -Wl,--build-id=none $F/split.c -o app; install -D app root$PWD/app");
    let app = lab.start("./app");
    lab.record(app.pid, "");
    lab.sh(&format!("perfmap-gen --store aside --pid {}", app.pid));
    drop(app);
    lab.sh("rm app; perfmap-gen inject --symfs root --in-place; perfmap-gen pack -o profile.tar");
    lab.names("perf.data").assert_marked_split();
    lab.injected("").assert_marked_split();
    lab.sh("rm -r home; perfmap-gen unpack profile.tar -o unpacked.data");
    lab.names("unpacked.data").assert_marked_split();
    lab.sh("rm -r home");
    lab.injected("").assert_marked_split();
    lab.injected("--store aside").assert_split();
}

#[test]
fn an_earlier_build_in_perf_s_cache_with_the_same_id_proves_nothing() {
    let lab = lab!("perf");
    lab.sh(&format!(
        "FLAGS=-Wl,--build-id=0x{}; {TWO_BUILDS}; mv other app",
        "cd".repeat(20)
    ));
    record_app(&lab, "");
    lab.sh("mv right app; sleep 0.1");
    record_app(&lab, "");
    lab.sh("rm app");
    lab.names("perf.data").assert_share("other_major", 60.0);
    lab.injected("").assert_absent("other_major");
}

#[test]
fn without_randomization_a_scan_before_an_exec_lends_no_names() {
    let lab = lab!("perf");
    lab.sh(TWO_BUILDS);
    lab.write(
        "exec.c",
        r#"#include <unistd.h>
        __asm__(".text\n.globl launcher\n.type launcher, @function\nlauncher: .fill 2048, 1, 0x90\n.size launcher, 2048");
        int main(void) { char line; write(1, "ready\n", 6); read(0, &line, 1); execl("./right", "right", NULL); }"#,
    );
    lab.sh("cc -w exec.c -o exec");
    let mut app = lab.start("setarch -R ./exec");
    lab.sh(&format!("perfmap-gen --pid {}", app.pid));
    app.send_line();
    app.wait_for("ready", 2);
    lab.record(app.pid, "--buildid-mmap");
    drop(app);
    lab.injected("").assert_split();
}

#[test]
fn a_library_that_was_opened_after_the_recording_lends_no_names() {
    let lab = lab!("perf");
    lab.sh(&format!(
        "FLAGS=-Wl,--build-id=none; {LIBRARIES}; cp a.so plugin.so"
    ));
    let mut host = lab.start("./launch library ./plugin.so ./b.so ./plugin.so");
    lab.sh(&format!("perfmap-gen --pid {}", host.pid));
    host.send_line();
    host.wait_for("ready", 2);
    lab.sh("cp b.so plugin.so");
    host.send_line();
    host.wait_for("ready", 3);
    lab.record(host.pid, "");
    drop(host);
    lab.sh("rm plugin.so");
    lab.injected("").assert_absent("three_quarters");
}

#[test]
fn a_library_whose_record_was_lost_does_not_get_the_names_of_the_one_before() {
    let lab = lab!("perf");
    lab.sh(LIBRARIES);
    let mut host = lab.start("taskset -c 0 ./launch library ./a.so ./b.so");
    lab.write("perf", "#!/bin/sh\necho $$ > perf.pid; exec perf \"$@\"");
    let mut wrapper = lab.start(&format!(
        "env PERF=$(chmod +x perf; realpath perf) perfmap-gen perf record $SAMPLING -m 1 -o perf.data -p {} \
         -- sh -c 'echo ready; exec sleep 120'",
        host.pid
    ));
    lab.sh("sleep 0.2; kill -STOP $(cat perf.pid); sleep 0.3");
    host.send_line();
    host.wait_for("ready", 2);
    lab.sh("sleep 0.3; kill -CONT $(cat perf.pid); sleep 0.6");
    wrapper.stop("INT");
    lab.sh("perfmap-gen inject --undo -o plain.data");
    lab.names("plain.data").assert_share("three_quarters", 60.0);
    lab.names("perf.data").assert_absent("three_quarters");
    lab.sh("perfmap-gen report").prints("perf lost the record");
}

#[test]
fn a_stream_takes_back_the_names_of_a_library_whose_successor_s_record_was_lost() {
    swap_a_library_while_a_stream_loses_records(0);
}

/// The kernel reports a loss only with the next record on the same processor.
#[test]
fn a_stream_does_so_even_if_the_process_moves_and_the_loss_is_never_reported() {
    swap_a_library_while_a_stream_loses_records(1);
}

fn swap_a_library_while_a_stream_loses_records(next_processor: u32) {
    let lab = lab!("perf");
    lab.sh(LIBRARIES);
    lab.with_each_perf(|| {
        let mut host = lab.start("taskset -c 0 ./launch library ./a.so ./b.so");
        lab.write("perf", "#!/bin/sh\necho $$ > perf.pid; exec $PERF \"$@\"");
        lab.sh("rm -f perf.data done");
        let mut pipeline = lab.spawn(&format!(
            "sh perf record $SAMPLING -m 1 -o - -p {} -- sh -c 'until [ -e done ]; do sleep 0.02; done' |
             perfmap-gen inject -i - -o - > perf.data",
            host.pid
        ));
        wait_until("the library's record has gone through", || {
            lab.run("$PERF script -F ip,sym").stdout.contains("three_quarters")
        });
        lab.sh("kill -STOP $(cat perf.pid); sleep 0.3");
        host.send_line();
        host.wait_for("ready", 2);
        lab.sh(&format!("taskset -a -p -c {next_processor} {}", host.pid));
        lab.sh("sleep 0.3; kill -CONT $(cat perf.pid); sleep 1; touch done");
        pipeline.wait();
        drop(host);
        lab.sh("perfmap-gen inject --undo -o plain.data");
        let last_names = |file: &str| {
            lab.sh(&format!("$PERF script -F ip,sym -i {file} | tail -n 300"))
                .stdout
        };
        assert!(last_names("plain.data").contains("three_quarters"));
        assert!(!last_names("perf.data").contains("three_quarters"));
        let report = lab.sh("perfmap-gen report").stdout;
        assert!(!report.contains("three_quarters\n"), "{report}");
    });
}

#[test]
fn text_that_a_program_maps_a_second_time_keeps_its_names() {
    let lab = lab!("perf");
    // V8 does this with its builtins, in a node that is linked at a fixed address.
    lab.write(
        "remap.c",
        r#"#include <fcntl.h>
        #include <sys/mman.h>
        extern char __executable_start;
        __attribute__((aligned(4096))) void builtin(void) { for (volatile long i = 0; i < 300000000; i++); }
        int main(void) {
          int program = open("/proc/self/exe", O_RDONLY);
          long offset = (char *)builtin - &__executable_start;
          ((void (*)(void))mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, program, offset))();
        }"#,
    );
    lab.with_each_perf(|| {
        lab.sh("rm -f app; cc -O1 -no-pie remap.c -o app");
        record_app(&lab, "");
        lab.injected("").assert_share("builtin", 90.0);
    });
}

/// Turns the mapping records of one file in perf.data into reports of a lost record.
fn lose_mappings_of(lab: &Lab, file: &str) {
    const LOST: u8 = 2;
    const MMAP2: u8 = 10;
    let mut data = std::fs::read(lab.path("perf.data")).unwrap();
    let word = |at: usize| u64::from_le_bytes(data[at..at + 8].try_into().unwrap()) as usize;
    let mut position = word(40);
    let end = position + word(48);
    while position < end {
        let size = usize::from(u16::from_le_bytes([data[position + 6], data[position + 7]]));
        let record = &mut data[position..position + size];
        if record[0] == MMAP2 && String::from_utf8_lossy(record).contains(file) {
            record[0] = LOST;
            record[16..24].copy_from_slice(&1_u64.to_le_bytes());
        }
        position += size;
    }
    lab.write("perf.data", data);
}

#[test]
fn a_library_that_was_swapped_while_perf_did_not_listen_does_not_lend_its_names() {
    let lab = lab!("perf");
    lab.sh(LIBRARIES);
    lab.sh("mkfifo control done");
    lab.with_each_perf(|| {
        let mut host = lab.start("./launch library ./a.so ./b.so");
        let mut wrapper = lab.start(&format!(
            "perfmap-gen perf record $SAMPLING --control fifo:control,done -o perf.data -p {} -- sh -c 'echo ready; exec sleep 120'",
            host.pid
        ));
        lab.sh("sleep 0.2; echo disable > control; read < done");
        host.send_line();
        host.wait_for("ready", 2);
        lab.sh("echo enable > control; sleep 0.3");
        wrapper.stop("INT");
        lab.sh("perfmap-gen inject --undo -o plain.data");
        lab.names("plain.data").assert_share("three_quarters", 60.0);
        lab.names("perf.data").assert_absent("three_quarters");
    });
}

#[test]
fn a_library_that_perf_describes_only_at_its_end_gives_no_plain_names_to_earlier_samples() {
    let lab = lab!("perf");
    lab.sh(LIBRARIES);
    lab.with_each_perf(|| {
        let mut host = lab.start("./launch library ./a.so ./b.so");
        let mut perf = lab.start_recording(&format!("--tail-synthesize -p {}", host.pid));
        lab.sh("sleep 0.3");
        host.send_line();
        host.wait_for("ready", 2);
        perf.stop("INT");
        lab.sh("perfmap-gen inject -o fixed.data");
        let script = "$PERF script -F ip,sym -i";
        let plain = "awk 'NR <= 100 && $2 ~ /^other_/ && NF == 2 { n++ } END { print n + 0 }'";
        assert!(lab.sh(&format!("{script} perf.data | {plain}")).number() > 50);
        assert_eq!(
            lab.sh(&format!("{script} fixed.data | {plain}")).number(),
            0
        );
    });
}

#[test]
fn a_stream_that_is_read_late_gets_no_names_from_a_library_that_was_overwritten_since() {
    let lab = lab!("perf");
    lab.sh(&format!(
        "FLAGS=-Wl,--build-id=none; {LIBRARIES}; cp a.so plugin.so"
    ));
    let host = lab.start("./launch library ./plugin.so");
    lab.sh(&format!(
        "$PERF record $SAMPLING -o - -p {} -- sleep 0.3 > stream.data",
        host.pid
    ));
    drop(host);
    lab.sh("sleep 0.1; cp b.so plugin.so; sleep 0.1; cat stream.data | perfmap-gen inject -i - -o - > perf.data");
    lab.names("stream.data").assert_share("other_major", 60.0);
    lab.names("perf.data").assert_absent("other_major");
}

#[test]
fn a_copy_of_a_library_that_the_program_needs_can_be_replaced_like_any_other() {
    let lab = lab!("perf");
    lab.sh(LIBRARIES);
    lab.sh("cp a.so copy.so; cc -pthread $F/launch.c -o launch -Wl,--no-as-needed ./a.so");
    let mut host = lab.start("./launch library ./copy.so ./b.so");
    let mut perf = lab.start(&format!(
        "$PERF record $SAMPLING -o perf.data -p {} -- sh -c 'echo ready; exec sleep 120'",
        host.pid
    ));
    lab.sh(&format!("perfmap-gen --pid {}", host.pid));
    host.send_line();
    host.wait_for("ready", 2);
    lab.sh("sleep 0.3");
    perf.stop("INT");
    drop(host);
    lose_mappings_of(&lab, "/b.so");
    let last_names =
        |file: &str| lab.sh(&format!("$PERF script -F ip,sym -i {file} | tail -n 100"));
    last_names("perf.data").prints(" three_quarters\n");
    lab.injected("");
    let names = last_names("fixed.data").stdout;
    assert!(!names.contains(" three_quarters\n"), "{names}");
}

#[test]
fn a_program_whose_record_was_lost_does_not_get_the_names_of_the_one_that_ran_it() {
    let lab = lab!("perf");
    lab.write(
        "exec.c",
        "#include <unistd.h>
        __attribute__((constructor)) static void run(int argc, char **argv) { execv(argv[1], argv + 1); }",
    );
    lab.sh("cc -O1 -no-pie -DMAJOR=first_major -DMINOR=first_minor $F/split.c -o first -Wl,--no-as-needed \
            $(cc -shared -fPIC exec.c -o exec.so; realpath exec.so)
        cc -O1 -no-pie $F/split.c -o second");
    lab.with_each_perf(|| {
        lab.sh("$PERF record $SAMPLING -o perf.data -- ./first ./second 400");
        lose_mappings_of(&lab, "/second");
        lab.names("perf.data").assert_share("first_major", 30.0);
        let names = lab.injected("");
        names.assert_absent("first_major");
        names.assert_absent("first_minor");
    });
}

#[test]
fn with_no_build_id_a_change_of_mode_gives_the_mark_and_a_write_gives_no_name() {
    let lab = lab!("perf");
    lab.with_each_perf(|| {
        lab.sh("rm -f app; cc -O1 -Wl,--build-id=none $F/split.c -o app");
        record_app(&lab, "");
        lab.sh("sleep 0.1; chmod 700 app");
        lab.injected("").assert_marked_split();
        lab.sh("perfmap-gen explain -i perf.data")
            .prints("app: its names are marked [unproven], since")
            .prints("next: for proof, record again");
        lab.sh("cp app copy; cp copy app");
        lab.injected("").assert_unnamed();
    });
}

#[test]
fn a_baseline_pairs_a_marked_function_with_its_proven_self() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o app");
    record_app(&lab, "");
    lab.sh("mv perf.data old.data; sleep 0.1; touch app");
    record_app(&lab, "");
    let table = lab.sh("perfmap-gen report --baseline old.data --percent-limit 0");
    let rows = Vec::from_iter(
        table
            .stdout
            .lines()
            .filter(|row| row.contains("three_quarters")),
    );
    assert!(
        rows.len() == 1 && rows[0].ends_with("three_quarters [unproven]"),
        "{rows:?}"
    );
}

#[test]
fn code_that_is_mapped_over_a_listed_function_does_not_get_its_plain_name() {
    let lab = lab!("root" "perf");
    lab.write(
        "jit.c",
        r#"#include "workload.h"
        #include <sys/mman.h>
        static void run(char *page, int offset) {
          memcpy(page + offset, "\xb9\0\0\1\0\xff\xc9\x75\xfc\xc3", 10);
          for (long end = now_ms() + 300; now_ms() < end;) ((void (*)(void))(page + offset))();
        }
        int main(void) {
          char path[64], *page = mmap(NULL, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
          sprintf(path, "/tmp/perf-%d.map", getpid());
          FILE *map = fopen(path, "w");
          fprintf(map, "%lx 1000 gen_0\n", (long)page);
          fclose(map);
          usleep(500000);
          run(page, 0);
          usleep(500000);
          run(mmap(page, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), 16);
        }"#,
    );
    lab.sh(&format!(
        "cc -I$F jit.c -o jit; perfmap-gen perf record $SAMPLING -o perf.data -- {BOXED} $PWD/jit"
    ));
    assert!(lab.score_by_address("").assert(10.0).marked > 0);
}

#[test]
fn a_visible_program_with_no_section_headers_gets_our_names() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -rdynamic $F/split.c -o app
        dd if=/dev/zero of=app bs=1 seek=40 count=8 conv=notrunc status=none
        dd if=/dev/zero of=app bs=1 seek=58 count=6 conv=notrunc status=none; sleep 0.1");
    lab.with_each_perf(|| {
        record_app(&lab, "");
        lab.names("perf.data").assert_unnamed();
        lab.injected("").assert_split();
    });
}

#[test]
fn our_map_of_the_program_before_an_exec_is_kept_from_perf() {
    let lab = lab!("perf");
    lab.write(
        "again.c",
        r#"#include <signal.h>
        #include <unistd.h>
        static void again(int _) { execl("./new", "new", NULL); }
        __attribute__((constructor)) static void prepare(void) { signal(SIGUSR1, again); }"#,
    );
    lab.sh("cc -O1 -no-pie $F/split.c $F/moved.c again.c -o new
        cc -O1 -no-pie -DMAJOR=other_major -DMINOR=other_minor $F/split.c $F/moved.c again.c -o old");
    let mut app = lab.start("./old");
    lab.sh(&format!("perfmap-gen --pid {0}; kill -USR1 {0}", app.pid));
    app.wait_for("ready", 2);
    lab.record(app.pid, "");
    // Dropping `app` would remove the map.
    lab.sh(&format!("kill -KILL {}", app.pid));
    lab.names("perf.data").assert_share("other_major", 60.0);
    lab.injected("").assert_absent("other_major");
}
