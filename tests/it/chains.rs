//! Call chains from frame pointers, and what the summaries say of callers. The workloads' sources say who calls whom.

use crate::lab;
use crate::stacks::{STACK_START, Synthesized, share, synthesize};
use crate::support::records::{
    MAIN_THREAD, context, field, kind, misc, mmap_with_build_id, pipe_header, record, words,
};
use crate::support::{Lab, gos};
use regex_lite::Regex;

const USE_DWARF: &str = "record with --call-graph dwarf";

/// Builds `callers.c` as `app`, with a frame pointer in every function but `frameless`.
fn build(lab: &Lab, frameless: &str, flags: &str) {
    lab.sh(&format!(
        "sed 's/^NOINLINE void {frameless}(/__attribute__((optimize(\"omit-frame-pointer\"))) &/' $F/callers.c |
        cc -O1 -fno-omit-frame-pointer {flags} -I$F -xc - -o app"
    ));
}

/// The function that stock perf most often shows just above `function`.
fn perf_s_caller_of(lab: &Lab, function: &str) -> String {
    let script = format!(
        "$PERF script -F ip,sym | awk 'after {{ print $2 }} {{ after = $2 == \"{function}\" }}' |
        sort | uniq -c | sort -n | awk 'END {{ printf $2 }}'"
    );
    lab.sh(&script).stdout
}

#[test]
fn a_chain_is_cut_where_perf_skips_a_caller_with_a_table_and_without() {
    let lab = lab!("perf");
    for flags in [
        "",
        "-g -fno-asynchronous-unwind-tables",
        "-fno-asynchronous-unwind-tables",
    ] {
        for (frameless, true_caller, kept) in
            [("hot", "middle", "hot"), ("middle", "main", "middle;hot")]
        {
            build(&lab, frameless, flags);
            lab.record_wrapped("-g", "./app 100 stale");
            assert_ne!(perf_s_caller_of(&lab, frameless), true_caller);
            let cut = format!(r"^app;\[cut\];{kept}$");
            assert!(share(&lab, ";hot", &cut) >= 95, "{frameless} {flags}");
        }
    }
}

#[test]
fn our_recorder_gives_stock_perf_the_caller_that_a_chain_skips_and_keeps_no_stack_memory() {
    let lab = lab!("perf");
    for (frameless, true_caller) in [("hot", "middle"), ("middle", "main")] {
        build(&lab, frameless, "");
        lab.with_each_perf(|| {
            lab.sh("perfmap-gen record -e cpu-clock:u -g -- ./app 100 stale");
            assert_eq!(perf_s_caller_of(&lab, frameless), true_caller);
            assert!(share(&lab, ";hot", r"^app;[^\[]*;main;middle;hot$") >= 95);
            assert!(!lab.sh("$PERF evlist -v").stdout.contains("STACK_USER"));
        });
    }
}

#[test]
fn our_recorder_leaves_a_later_recording_to_the_same_name_alone() {
    let lab = lab!("perf");
    build(&lab, "hot", "");
    let record = "perfmap-gen record -e cpu-clock:u -g --";
    let second = format!("{record} ./app 100 stale; cp perf.data second.data");
    lab.run(&format!(
        "{record} sh -c 'until test -e perf.data; do sleep 0.01; done; {second}'"
    ))
    .exits(1)
    .says("perf.data was renamed during the recording");
    lab.sh("cmp perf.data second.data; perfmap-gen inject --in-place -i perf.data.old");
}

#[test]
fn each_summary_gives_the_share_and_its_advice_gives_whole_stacks() {
    let lab = lab!("perf");
    build(&lab, "middle", "");
    let cause = "/app: it keeps no frame pointer there";
    for command in [
        "perf record --no-bpf-event -e cpu-clock:u -g -o perf.data -- ./app 200 stale",
        "inject -o fixed.data --strict",
        "perf record --no-bpf-event -e cpu-clock:u -g -o - -- sh -c './app 200 stale > out' > piped",
        "report -o flame.svg",
    ] {
        let output = lab.sh(&format!("perfmap-gen {command}"));
        output
            .says("% of the stacks are cut")
            .says(cause)
            .says(USE_DWARF);
    }
    for command in ["report", "report --no-children", "explain -i perf.data"] {
        let output = lab.sh(&format!("perfmap-gen {command}"));
        output
            .prints("% of the stacks are cut")
            .prints(cause)
            .prints(USE_DWARF);
    }
    for command in ["inject -o fixed.data", "explain -i perf.data"] {
        let stacks = &lab.sh(&format!("perfmap-gen --json {command}")).json()["stacks"];
        assert!(stacks["cut_percent"].as_f64().unwrap() > 80.0, "{stacks}");
        assert_eq!(stacks["cut"][0]["reason"], "no-frame-pointer");
    }

    // The cuts travel with the recording.
    let folded = "perfmap-gen report --format folded";
    let with_binary = lab.sh(folded).stdout;
    lab.sh("mv app elsewhere; rm -r home");
    assert_eq!(lab.sh(folded).stdout, with_binary);

    lab.sh("mv elsewhere app");
    lab.record_wrapped("-F 499 --call-graph dwarf", "./app 200 stale");
    assert_eq!(share(&lab, ";hot", "^app;_start;.*;main;middle;hot"), 100);
}

#[test]
fn a_chain_that_reaches_the_c_library_s_start_is_whole_even_if_that_has_no_name() {
    let lab = lab!("perf" "objcopy");
    build(&lab, "none", "");
    // Without these two sections, nothing leads to the library's debug file.
    lab.sh("mkdir bare; objcopy -R .note.gnu.build-id -R .gnu_debuglink $(cc -print-file-name=libc.so.6) bare/libc.so.6");
    for libraries in ["none", "bare"] {
        for (mode, top) in [("stale", "main"), ("thread", "worker")] {
            let app = format!("env LD_LIBRARY_PATH=$PWD/{libraries} ./app 100 {mode}");
            lab.record_wrapped("-g", &app);
            let whole = format!(r"^app;([^;\[]+;)+{top};middle;hot$");
            assert!(share(&lab, ";hot", &whole) >= 95, "{libraries} {mode}");
        }
    }
}

#[test]
fn a_function_that_aligns_its_stack_has_a_frame_and_a_very_deep_chain_is_cut() {
    let lab = lab!("perf");
    lab.write(
        "deep.c",
        r#"#include "workload.h"
        long end;
        NOINLINE void hot(void) { while (now_ms() < end) BURN(1000000); }
        NOINLINE void aligned(int size) {
          volatile char fixed[64] __attribute__((aligned(64))), sized[size];
          fixed[0] = sized[0] = 0;
          hot();
        }
        NOINLINE void down(int depth) { depth ? down(depth - 1) : aligned(end & 7 | 1); }
        int main(int argc, char **argv) { end = ready(argc, argv); down(atoi(argv[2])); }"#,
    );
    lab.sh("cc -O0 -fno-omit-frame-pointer -I$F deep.c -o app");
    lab.record_wrapped("-g", "./app 100 0");
    assert!(share(&lab, ";hot", r"^app;[^\[]*;main;down;aligned;hot$") >= 95);
    lab.record_wrapped("-g", "./app 100 5000");
    assert!(share(&lab, ";hot", r"^app;\[cut\];down;.*;aligned;hot$") >= 95);
    lab.sh("perfmap-gen report").prints("perf_event_max_stack");
}

#[test]
fn no_caller_is_skipped_after_an_aligned_frame_is_left_or_in_the_return_from_a_signal() {
    let lab = lab!("root" "perf");
    lab.write(
        "edges.c",
        r#"#include "workload.h"
        #include <signal.h>
        volatile long count;
        NOINLINE void tiny(int signal) { count++; }
        NOINLINE void aligned(int size) {
          volatile char fixed[64] __attribute__((aligned(64))), sized[size];
          fixed[0] = sized[0] = 0;
          tiny(0);
        }
        NOINLINE void raiser(void) { raise(SIGUSR1); count++; }
        NOINLINE void middle(void) { for (int i = 0; i < 200; i++) aligned(count & 7 | 1); raiser(); count++; }
        int main(int argc, char **argv) {
          signal(SIGUSR1, tiny);
          for (long end = ready(argc, argv); now_ms() < end;) middle();
        }"#,
    );
    lab.sh("cc -O2 -fno-omit-frame-pointer -I$F edges.c -o app");
    lab.sh("perfmap-gen perf record -q --no-bpf-event -e cpu-clock -F 9999 -g -o perf.data -- ./app 400");
    let folded = lab.sh("perfmap-gen report --format folded");
    let folded = folded.prints(";main;middle;aligned").stdout;
    for skipped in [";main;aligned", ";middle;[libc", ";middle;libc"] {
        assert!(!folded.contains(skipped), "{skipped} in\n{folded}");
    }
}

#[test]
fn stripped_go_is_cut_only_in_a_function_with_no_frame_and_whole_with_a_copy_of_the_stack() {
    let lab = lab!("perf" "go");
    // `oneQuarter` gets a frame, and `threeQuarters` still has none.
    lab.sh("sed '/^func oneQuarter/a alsoRun()' $F/split.go > split.go");
    let whole = "^app;runtime.goexit[^;]*;runtime.main;main.main;main.[a-zA-Z]+$";
    for go in gos() {
        lab.sh(&format!("{go} build -ldflags='-s -w' -o app split.go"));
        let app = lab.start("./app");
        let record = |options: &str| {
            lab.sh(&format!(
                "perfmap-gen perf record $SAMPLING {options} -o perf.data -p {} -- sleep 0.3",
                app.pid
            ))
        };
        record("-g");
        assert_eq!(perf_s_caller_of(&lab, "main.threeQuarters"), "runtime.main");
        assert!(
            share(&lab, "threeQuarters", r"^app;\[cut\];main.threeQuarters$") >= 95,
            "{go}"
        );
        assert!(share(&lab, "oneQuarter", whole) >= 90, "{go}");
        record("--call-graph dwarf,2048");
        assert!(share(&lab, "Quarter", whole) >= 95, "{go}");
    }
}

#[test]
fn the_advice_for_go_gives_whole_stacks_in_its_leaves_and_on_its_system_stack() {
    let lab = lab!("perf" "go");
    lab.sh("cp $F/garbage.go .");
    for go in gos() {
        lab.sh(&format!("{go} build -ldflags='-s -w' -o app garbage.go"));
        for call_graph in ["fp", "dwarf,2048"] {
            lab.sh(&format!(
                "perfmap-gen perf record --no-bpf-event -e cpu-clock:u --call-graph {call_graph} -o perf.data -- ./app"
            ))
            .says("next: record with `perfmap-gen record -g`");
        }
        let output = lab.sh("perfmap-gen record -e cpu-clock:u -g -- ./app");
        assert!(!output.stderr.contains("record with"), "{}", output.stderr);
        assert_eq!(perf_s_caller_of(&lab, "main.count"), "main.main", "{go}");
        let start = "^app;runtime.goexit[^;]*";
        let in_leaf = format!("{start};runtime.main;main.main;main.count");
        assert!(share(&lab, "main.count", &in_leaf) >= 95, "{go}");
        let in_collector =
            format!("{start}(;[^;]*wrap1)?;runtime.gcBgMarkWorker;runtime.systemstack;");
        assert!(
            share(&lab, "gcBgMarkWorker.func2", &in_collector) >= 90,
            "{go}"
        );
    }
}

#[test]
fn go_s_signals_and_duff_calls_skip_and_repeat_no_caller_with_the_binary_or_without() {
    let lab = lab!("perf" "go");
    lab.sh("cp $F/faults.go .");
    let untrue =
        Regex::new(r"main.outer;(\[|runtime.sig)|main.fill;main.fill|\[cut\];runtime.duff")
            .unwrap();
    for go in gos() {
        lab.sh(&format!(
            "{go} build -o app faults.go; perfmap-gen record -e cpu-clock:u -F 9999 -g -- ./app"
        ));
        for state in ["true", "rm -r app home"] {
            let folded = lab.sh(&format!("{state}; perfmap-gen report --format folded"));
            let folded = folded
                .prints(";main.outer;main.fill")
                .prints("runtime.sigtramp")
                .stdout;
            assert!(!untrue.is_match(&folded), "{go}, after {state}:\n{folded}");
        }
    }
}

#[test]
fn go_s_assembly_that_reuses_the_frame_pointer_is_cut_and_whole_with_a_copy_of_the_stack() {
    let lab = lab!("perf" "go");
    lab.write(
        "hash.go",
        r#"package main
        import ("crypto/sha1"; "crypto/sha256"; "time")
        func main() {
            data := make([]byte, 1<<20)
            for start := time.Now(); time.Since(start) < 400*time.Millisecond; { sha256.Sum256(data); sha1.Sum(data) }
        }"#,
    );
    lab.sh("go build -ldflags='-s -w' -o app hash.go");
    let whole = r"app;runtime.goexit[^;]*;runtime.main;main.main;crypto/sha";
    lab.sh("perfmap-gen perf record $SAMPLING -g -o perf.data -- ./app");
    assert_eq!(
        share(
            &lab,
            "block",
            &format!(r"^({whole}|app;\[cut\];crypto/sha)")
        ),
        100
    );
    lab.sh("perfmap-gen perf record $SAMPLING --call-graph dwarf,2048 -o perf.data -- ./app");
    assert!(share(&lab, "block", &format!("^{whole}")) >= 95);
}

#[test]
fn a_coroutine_does_not_join_the_stack_that_made_it() {
    let lab = lab!("perf");
    lab.write(
        "coroutine.c",
        r#"#include "workload.h"
        #include <ucontext.h>
        ucontext_t first, second;
        char stack[1 << 16];
        NOINLINE void body(void) { for (;; swapcontext(&second, &first)) BURN(100000); }
        int main(int argc, char **argv) {
          getcontext(&second);
          second.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
          makecontext(&second, body, 0);
          for (long end = ready(argc, argv); now_ms() < end;) swapcontext(&first, &second);
        }"#,
    );
    lab.sh("cc -O2 -fno-omit-frame-pointer -I$F coroutine.c -o app");
    lab.sh("perfmap-gen perf record $SAMPLING -g -o perf.data -- ./app 300");
    assert_eq!(share(&lab, "body", r"^app;\[cut\];body$"), 100);
}

/// Built record by record: `leaf` has no frame, `framed` has one, and `spiller` saves x29 only to use it for a value.
#[test]
fn on_aarch64_the_link_register_gives_a_leaf_its_caller() {
    let lab = lab!("clang" "ld.lld" "llvm-nm");
    let save = "stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset x29, -16; .cfi_offset x30, -8";
    let mut source = String::new();
    for (name, body) in [
        ("leaf", "nop".to_owned()),
        ("framed", format!("{save}; mov x29, sp; bl leaf")),
        ("spiller", format!("{save}; mov x29, 7; bl leaf")),
        ("top", ".cfi_undefined x30; bl framed".to_owned()),
    ] {
        source += &format!(
            ".globl {name}; .type {name}, %function; {name}: .cfi_startproc; {body}; ret; .cfi_endproc; .size {name}, . - {name}\n"
        );
    }
    lab.write("arm.s", source);
    lab.sh(&format!(
        "clang --target=aarch64-linux-gnu -nostdlib -static -fuse-ld=lld -Wl,-e,top,--build-id=0x{} arm.s -o arm",
        "11".repeat(20)
    ));
    let [leaf, framed, spiller, top] =
        ["leaf", "framed", "spiller", "top"].map(|name| lab.foreign_address("arm", name));

    let fields = field::IP | field::TID | field::CALLCHAIN | field::REGS_USER;
    let only_x30 = 1 << 30;
    let attr = [1 | 96 << 32, 0, 1, fields, 0, 0, 0, 0, 0, 0, only_x30, 0];
    let arch_feature = [&words(&[6])[..], &12u32.to_le_bytes(), b"aarch64\0\0\0\0\0"].concat();
    for (ip, link, expected) in [
        (leaf, framed + 12, ":7;top;framed;leaf 1\n"),
        (leaf, spiller + 12, ":7;[cut];spiller;leaf 1\n"),
        (framed + 12, framed + 12, ":7;top;framed 1\n"),
    ] {
        let sample = [ip, MAIN_THREAD, 3, context::USER, ip, top + 4, 2, link];
        let recording = [
            pipe_header(),
            record(kind::HEADER_ATTR, 0, words(&attr)),
            record(kind::HEADER_FEATURE, 0, arch_feature.clone()),
            mmap_with_build_id(leaf & !0xffff, 0, b"/arm\0\0\0\0"),
            record(kind::SAMPLE, misc::USER, words(&sample)),
        ];
        lab.write("perf.data", recording.concat());
        let folded = lab.sh("perfmap-gen report --format folded --binary arm");
        assert_eq!(folded.stdout, expected);
    }
}

#[test]
fn a_tracepoint_whose_callers_lack_their_binary_is_not_complete() {
    let lab = lab!("root" "perf");
    lab.write(
        "waits.c",
        "#include <unistd.h>\nvoid waits(void) { usleep(1000); }\nint main(void) { for (int i = 0; i < 100; i++) waits(); }",
    );
    // The filter takes only the sleeps. A task that is preempted in the middle of its exec has no mapped caller.
    lab.sh("cc -O0 -static waits.c -o app
        unshare --mount sh -c 'mount -t tracefs none /sys/kernel/tracing
        $PERF record -q -N --no-bpf-event --buildid-mmap -e sched:sched_switch --filter prev_state==1 -g -o perf.data -- ./app'
        mkdir kept; mv app kept");
    let missing = "/app: the binary was not found";
    lab.run("perfmap-gen inject --strict -o fixed.data")
        .exits(3)
        .says("samples are in the kernel")
        .says("perf names 0.0% of the callers in user space")
        .says(missing);
    for command in ["explain -i perf.data", "report", "report --no-children"] {
        let output = lab.run(&format!("perfmap-gen --strict {command}"));
        output.exits(3).prints(missing);
    }
    let explained = lab.sh("perfmap-gen --json explain -i perf.data").json();
    let row = &explained["binaries"][0];
    assert!(
        row["samples"] == 0 && row["callers"].as_u64() > Some(50),
        "{row}"
    );
    let report = lab.sh("perfmap-gen report --json").json();
    assert_eq!(
        report["events"][0]["unknown_callers"][0]["reason"],
        "not-found"
    );

    lab.sh("perfmap-gen inject --strict -o fixed.data --binary kept/app")
        .says("perf names 100.0% of the callers in user space");
    lab.sh("perfmap-gen explain --strict -i perf.data --binary kept/app");
}

#[test]
fn in_a_large_recording_the_share_is_estimated_and_one_missing_caller_is_still_found() {
    const GONE: u64 = 0x7000_0000;
    let lab = lab!();
    let fields = field::IP | field::TID | field::CALLCHAIN;
    let Synthesized {
        start, hot, main, ..
    } = synthesize(&lab, &[64 << 32, 0, 1, fields, 0, 0, 0, 0]);
    let mut gone = mmap_with_build_id(GONE, 0, b"/gone\0\0\0");
    // It gets another build ID, whose last byte comes before the flags and the path.
    let id_end = gone.len() - 17;
    gone[id_end] = 0x22;
    let mut recording = [start, gone].concat();
    for number in 0..20_000 {
        // Every fourth sample is at a function's first instruction, before it has made its frame.
        let ip = if number % 4 == 0 { hot } else { hot + 8 };
        let caller = if number == 10_001 { GONE + 5 } else { main + 9 };
        let sample = [ip, MAIN_THREAD, 4, context::USER, ip, caller, STACK_START];
        recording.extend(record(kind::SAMPLE, misc::USER, words(&sample)));
    }
    lab.write("perf.data", recording);
    for command in [
        "inject -o fixed.data",
        "inject -i - -o fixed.data < <(cat perf.data)",
    ] {
        let output = lab.run(&format!(
            "perfmap-gen --strict --json --binary app {command}"
        ));
        let summary = output.exits(3).json();
        let cut = summary["stacks"]["cut_percent"].as_f64().unwrap();
        assert!((24.0..26.0).contains(&cut), "{summary}");
        assert_eq!(summary["stacks"]["estimated"], true);
        assert_eq!(summary["callers"]["missing"][0]["path"], "/gone");
    }
}

#[test]
fn explain_advises_by_the_samples_and_not_by_the_share_of_text_that_has_names() {
    let lab = lab!("perf");
    // Nearly all of the library's text has a name. Hardly any of the program's has, but the part that is sampled does.
    lab.sh(r#"padding() { echo "__asm__(\".text; $1; .fill 99999, 1, 0xcc; .size padding, . - padding\");"; }
        { cat $F/partly_stripped.c; padding '.globl padding; .type padding, @function; padding:'; } |
            cc -O1 -s -shared -fPIC -I$F -xc - -o libpart.so
        { padding 'padding:'; echo 'void exported_top(void); int main(void) { for (volatile int i = 0; i < 30000000; i++); exported_top(); }'; } |
            cc -O1 -s -rdynamic -xc - -xnone $PWD/libpart.so -o app"#);
    let app = "perfmap-gen perf record $SAMPLING -o perf.data -- ./app";
    lab.sh(app);
    let explained = lab.sh("perfmap-gen --json explain -i perf.data").json();
    let rows = explained["binaries"].as_array().unwrap();
    let row_of = |name: &str| {
        let mut rows = rows.iter();
        rows.find(|row| row["path"].as_str().unwrap().ends_with(name))
            .unwrap()
    };
    let library = row_of("/libpart.so");
    assert!(library["named_percent"].as_f64() > Some(90.0), "{library}");
    assert!(
        library["unnamed_samples"].as_u64() > Some(0) && library["next_step"].is_string(),
        "{library}"
    );
    let program = row_of("/app");
    assert!(program["named_percent"].as_f64() < Some(10.0), "{program}");
    assert_eq!(
        program["next_step"].is_string(),
        program["unnamed_samples"] != 0
    );

    let text = lab.sh("perfmap-gen explain -i perf.data").stdout;
    let first_advice = text.lines().find(|line| line.contains(": no name for "));
    assert!(first_advice.unwrap().contains("/libpart.so"), "{text}");
}
