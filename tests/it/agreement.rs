//! Where perf sees the binary but would be wrong or blind, it gets our symbols; and what it had right, it keeps.

use crate::lab;
use crate::support::{Lab, Names, deleted};

/// Records `command` through `perfmap-gen perf`, and returns stock perf's names, which must agree with ours.
#[track_caller]
fn record_and_name(lab: &Lab, options: &str, command: &str) -> Names {
    lab.record_wrapped(options, command);
    lab.assert_parity("perf.data");
    lab.names("perf.data")
}

#[test]
fn every_workload_in_plain_sight_and_hidden() {
    let lab = lab!("perf" "g++" "rustc" "go");
    let extents = "cc -c $F/extents.S; sed '/^NOINLINE void caller/,/^}/c void caller(void);' $F/split.c | cc -I$F -O1 -x c - -x none extents.o -o app";
    for build in [
        "cc -O1 $F/split.c -o app",
        "cc -O1 -m32 $F/split.c -o app",
        "cc -O1 -m32 -static $F/heap.c -o app",
        "cc -O1 -s $F/split.c -o app",
        "cc -O1 $F/calls.c -o app",
        "g++ -O1 $F/split.cpp -o app",
        "rustc -O -C symbol-mangling-version=v0 $F/split.rs -o app",
        "go build -ldflags=-s -o app $F/split.go",
        extents,
    ] {
        println!("{build}");
        lab.sh(build);
        let argument = if build.contains("calls.c") {
            "plt"
        } else {
            "9000"
        };
        let visible = format!("timeout 0.3 ./app {argument}");
        let hidden = format!("timeout 0.3 ./gone {argument}");
        let both = format!("sh -c '{visible}; cp app gone; (sleep 0.1; rm gone) & {hidden}; true'");
        lab.with_each_perf(|| {
            record_and_name(&lab, "", &both).assert_named(90.0);
        });
    }
}

#[test]
fn a_rebuilt_program_that_keeps_its_build_id() {
    let lab = lab!("perf");
    let build = format!(
        "rm -f app; cc -O1 -Wl,--build-id=0x{} $F/split.c -o app",
        "cd".repeat(20)
    );
    lab.with_each_perf(|| {
        lab.sh(&format!(
            "{build} -DMAJOR=old_major -DMINOR=old_minor; $PERF record $SAMPLING -o perf.data -- ./app 100 > out"
        ));
        lab.sh(&format!("{build}; $PERF record $SAMPLING -o perf.data -- ./app 300 > out"));
        lab.names("perf.data").assert_share("old_major", 50.0);
        record_and_name(&lab, "", "./app 300").assert_split();
    });
}

#[test]
fn a_symbol_whose_size_covers_its_neighbours() {
    let lab = lab!("perf");
    lab.write(
        "blob.s",
        ".text; .globl blob; .type blob, @function; blob: ret; .size blob, 600; .section .note.GNU-stack",
    );
    lab.sh("cc -O1 blob.s $F/split.c -o app");
    lab.with_each_perf(|| {
        record_and_name(&lab, "", "./app 300").assert_split();
    });
}

#[test]
fn the_name_that_a_programmer_would_call() {
    let lab = lab!("perf");
    for flags in ["-static", ""] {
        lab.sh(&format!("cc -O1 {flags} $F/heap.c -o app"));
        lab.with_each_perf(|| {
            // perf chooses among the aliases itself when it sees the binary, so our choice shows only in a pack.
            record_and_name(&lab, "", "./app 300");
            lab.sh("perfmap-gen pack -o all.tar; perfmap-gen unpack all.tar -o there.data");
            lab.names("there.data")
                .assert_share("malloc", 5.0)
                .assert_share("free", 5.0);
        });
    }
}

#[test]
fn a_damaged_entry_of_ours_is_mended() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh(&format!(
        "perfmap-gen --pid {}; perfmap-gen inject -o earlier.data",
        app.pid
    ));
    drop(app);
    for damage in [
        "truncate -s 0 $link/debug",
        "truncate -s -100 $link/debug",
        "sed -i s/three_quarters/three_quartets/ $link/debug",
        "rm -r $(realpath $link)",
        "ln -sfn ../../gone $link",
        "rm $link; mkdir $link",
    ] {
        for input in ["perf.data", "earlier.data"] {
            lab.sh(&format!("for link in $(find home/.debug/.build-id -lname '*perfmap-gen*'); do {damage}; done"));
            lab.sh(&format!("perfmap-gen inject -i {input} -o fixed.data"));
            lab.names("fixed.data").assert_split();
        }
    }
}

#[test]
fn an_inlined_function_from_a_dwz_file() {
    let lab = lab!("perf" "dwz");
    lab.write("shared.h", "extern volatile long sink; struct big { long a, b, c, d, e; };
        static inline __attribute__((always_inline)) void helper(struct big *big) { for (int i = 0; i < 1000000; i++) sink += big->a; }");
    lab.write(
        "app.c",
        "#include \"shared.h\"\nvolatile long sink; struct big big;
        __attribute__((noinline)) void outer(void) { helper(&big); }
        int main(void) { for (;;) { outer(); sink += STEP; } }",
    );
    lab.sh("cc -O2 -g -DSTEP=1 app.c -o app; cp app plain; cc -O2 -g -DSTEP=2 app.c -o twin; dwz -m common -M $PWD/common app twin");
    lab.with_each_perf(|| {
        lab.sh("perfmap-gen perf record $SAMPLING -F 199 --call-graph dwarf -o perf.data -- sh -c 'timeout 0.4 ./app; true'");
        let stacks = lab.sh("$PERF script -F ip,sym --inline | awk '{ print $2 }'").stdout;
        // Not every build of perf shows inlined calls, even for ordinary DWARF.
        let plain = lab.sh("$PERF record $SAMPLING -F 199 --call-graph dwarf -o plain.data -- sh -c 'timeout 0.2 ./plain; true'
            $PERF script -F ip,sym --inline -i plain.data").stdout;
        assert!(stacks.contains("helper\nouter\n") || !plain.contains("helper"), "{stacks:.300}");
        assert!(stacks.contains("outer\nmain\n") && !stacks.contains("outer\nouter\n"), "{stacks:.300}");
        lab.sh("perfmap-gen report --inline").prints("helper (inlined)");
    });
}

#[test]
fn symbols_that_were_put_in_perf_s_cache_are_kept() {
    let lab = lab!("perf");
    lab.with_each_perf(|| {
        lab.sh(
            "cc -O1 $F/split.c -o full; strip full -o app; $PERF buildid-cache --add full; rm full",
        );
        for options in ["", "-g"] {
            record_and_name(&lab, options, "./app 300").assert_split();
        }
    });
}

#[test]
fn a_file_from_perf_inject_jit_keeps_its_names() {
    let lab = lab!("perf" "node");
    lab.with_each_perf(|| {
        lab.sh("$PERF record $SAMPLING -k 1 -o raw.data -- node --perf-prof $F/jit.js 400 > out; $PERF inject --jit -i raw.data -o perf.data");
        let hot = |names: Names| names.share_where(|name, _| name.contains("hotScript"));
        let before = hot(lab.names("perf.data"));
        lab.sh("perfmap-gen inject --in-place; perfmap-gen report").prints("hotScript");
        assert!(before > 5.0 && hot(lab.names("perf.data")) == before);
        lab.sh("rm jit*");
    });
}
