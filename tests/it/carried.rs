//! A recording only gains from us: it carries its names, and every rewrite can be taken back.

use crate::lab;
use crate::support::{BOXED, Lab, Names, as_user, deleted, runscs};

/// Our report's stacks and their counts.
#[track_caller]
fn folded(lab: &Lab, input: &str) -> String {
    lab.sh(&format!("perfmap-gen report --format folded -i {input}"))
        .stdout
}

/// perf's own lines for each frame, without the libraries.
#[track_caller]
fn frames(lab: &Lab, perf: &str, input: &str) -> String {
    lab.sh(&format!(
        "{perf} script --no-inline -F comm,ip,sym -i {input}"
    ))
    .stdout
}

/// What perf calls each frame, as `name+0x1f`.
#[track_caller]
fn functions(lab: &Lab, perf: &str, input: &str) -> Vec<String> {
    let script = lab.sh(&format!(
        "{perf} script --no-inline -F ip,sym,symoff -i {input}"
    ));
    // The address is left out, since perf shows it by its place in a symbol file.
    script
        .stdout
        .lines()
        .filter_map(|line| line.trim().split_once(' '))
        .map(|(_, function)| function.to_owned())
        .collect()
}

/// The `0x1f` of `name+0x1f`.
fn offset_in(function: &str) -> Option<&str> {
    function.rsplit_once('+').map(|(_, offset)| offset)
}

/// No name may be lost. Where perf read libc or the vDSO itself, it may have chosen another alias than we do.
#[track_caller]
fn assert_same_functions(before: &[String], after: &[String], own_names: &[&str]) {
    assert_eq!(before.len(), after.len());
    for (before, after) in before.iter().zip(after) {
        if before == after || before == "[unknown]" {
            continue;
        }
        let is_alias = offset_in(before).is_some() && offset_in(before) == offset_in(after);
        let is_own = own_names
            .iter()
            .any(|name| before.starts_with(name) || after.starts_with(name));
        assert!(is_alias && !is_own, "{before} became {after}");
    }
}

/// Copies perf.data to where there is no cache and no store, and expects every name that it had.
#[track_caller]
fn assert_can_be_mailed(lab: &Lab, expected: &[&str]) {
    let by_us = folded(lab, "perf.data");
    let by_perf = functions(lab, "$PERF", "perf.data");
    for name in expected {
        assert!(
            by_us.contains(name) && by_perf.iter().any(|line| line.contains(name)),
            "no {name} in {by_us}"
        );
    }
    lab.sh("rm -rf home mailed.data; cp -r perf.data mailed.data");
    assert_eq!(folded(lab, "mailed.data"), by_us);
    assert_same_functions(
        &by_perf,
        &functions(lab, "perfmap-gen perf", "mailed.data"),
        expected,
    );
    lab.sh("rm -r home; perfmap-gen inject -i mailed.data --in-place");
    assert_same_functions(&by_perf, &functions(lab, "$PERF", "mailed.data"), expected);
    lab.sh("perfmap-gen parity -i mailed.data");
    lab.sh("rm -r home");
    assert_eq!(folded(lab, "mailed.data"), by_us);
}

#[test]
fn a_bare_recording_has_the_names_of_its_samples_and_callers() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O0 -fno-omit-frame-pointer $F/split.c -o original");
    lab.with_each_perf(|| {
        for output in [
            "-o perf.data",
            "-z -o perf.data",
            "--threads -o perf.data",
            "-o - > perf.data",
        ] {
            println!("{output}");
            lab.sh("rm -rf perf.data; cp original app");
            let app = lab.start("./app");
            lab.sh(&format!(
                "rm app; perfmap-gen perf record $SAMPLING -g -p {} {output} -- sleep 0.3",
                app.pid
            ));
            drop(app);
            assert_can_be_mailed(&lab, &["three_quarters", "caller", "main"]);
        }
    });
}

#[test]
fn a_bare_recording_has_the_names_of_jit_code_that_came_and_went() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 -static $F/reuse.c -o original");
    lab.with_each_perf(|| {
        for (how, output) in [("map+fork", "-o perf.data"), ("dump", "-o perf.data"), ("map", "-o - > perf.data")] {
            let workload = format!("{BOXED} sh -c \"$PWD/reuse {how} 500 > /dev/null\"");
            lab.sh(&format!("cp original reuse; perfmap-gen perf record $SAMPLING {output} -- {workload}; rm reuse"));
            assert_can_be_mailed(&lab, &["gen_1", "gen_4"]);
            lab.score_by_address("-i mailed.data").assert(0.0);
        }
    });
}

#[test]
fn a_bare_recording_has_a_sandbox_s_guests_and_its_container() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    for runsc in runscs() {
        lab.rootfs();
        lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
        let sandbox = lab.container(&runsc, "exec /bin/app");
        let id = sandbox.id.clone();
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.5",
            sandbox.sentry()
        ));
        drop(sandbox);
        lab.sh("rm -r rootfs");
        assert_can_be_mailed(&lab, &["three_quarters"]);
        lab.sh(&format!(
            "perfmap-gen report -i mailed.data --container {id} --comms app"
        ))
        .prints("three_quarters");
    }
}

#[test]
fn a_bare_recording_has_the_kernel_s_names() {
    let lab = lab!("root" "perf");
    // Hides all that perf and we could read the kernel's symbols from.
    lab.write(
        "elsewhere",
        "for file in /proc/kallsyms /proc/kcore; do test ! -e $file || mount --bind /dev/null $file; done; exec \"$@\"",
    );
    lab.with_each_perf(|| {
        let record = "record -q --no-bpf-event -e cpu-clock:k -F 4999 -o perf.data";
        lab.sh(&format!(
            "perfmap-gen perf {record} -- timeout 0.3 dd if=/dev/urandom of=/dev/null || true"
        ));
        let by_us = folded(&lab, "perf.data");
        let by_perf = lab.names("perf.data");
        let ((hottest, _), _) = by_perf
            .0
            .iter()
            .max_by_key(|(_, samples)| **samples)
            .unwrap();
        let elsewhere = |command: &str| {
            lab.sh(&format!("unshare --mount sh -e elsewhere {command}"))
                .stdout
        };
        lab.sh("rm -r home");
        Names::parse(&elsewhere("$PERF script -F ip,sym,dso")).assert_unnamed();
        assert_eq!(elsewhere("perfmap-gen report --format folded"), by_us);
        elsewhere("perfmap-gen inject --in-place");
        Names::parse(&elsewhere("$PERF script -F ip,sym,dso"))
            .assert_named(99.0)
            .assert_share(hottest, 5.0);
    });
}

#[test]
fn it_grows_by_the_names_and_not_by_the_binary() {
    let lab = lab!("perf" "node");
    lab.sh("$PERF record $SAMPLING -o perf.data -- node -e 'for (let i = 0; i < 1e6; i++) JSON.parse(`[${i}]`)'");
    lab.sh("perfmap-gen inject -o fixed.data");

    let functions = lab.names("fixed.data").0.len() as u64;
    let growth = lab.size_of("fixed.data") - lab.size_of("perf.data");
    assert!(growth < 4096 + 200 * functions, "{functions} functions");
}

#[test]
fn every_rewrite_is_taken_back_to_the_byte() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        for options in ["-o perf.data", "--buildid-mmap -o perf.data", "--threads -o perf.data", "-o - > perf.data"] {
            lab.sh(&format!("rm -rf *.data; $PERF record $SAMPLING -g -p {} {options} -- sleep 0.2", app.pid));
            for mode in ["auto", "map"] {
                lab.sh(&format!(
                    "rm -rf f.data; perfmap-gen inject --mode {mode} -o f.data; ! diff -rq perf.data f.data"
                ));
                lab.sh("perfmap-gen inject -i f.data --in-place; perfmap-gen inject -i f.data --undo --in-place");
                lab.sh("diff -r perf.data f.data");
            }
        }
        lab.sh("cat perf.data | perfmap-gen inject -i - -o - | perfmap-gen inject --undo -i - -o - | cmp - perf.data");
    });
}

/// Builds `app`, which spends its time in a stripped library, and puts that library's debug file in `debug`.
fn build_partly_stripped(lab: &Lab, flags: &str) {
    lab.sh(&format!(
        "cc -O2 -g -shared -fPIC {flags} $F/partly_stripped.c -o libpart.so
        mkdir -p debug; objcopy --only-keep-debug libpart.so debug/libpart.so.debug; strip libpart.so
        echo 'void exported_top(void); int main(void) {{ exported_top(); }}' | cc -O1 -xc - -xnone $PWD/libpart.so -o app"
    ));
}

#[test]
fn better_evidence_is_used_later_and_worse_loses_nothing() {
    let lab = lab!("perf");
    lab.with_each_perf(|| {
        build_partly_stripped(&lab, "");
        lab.sh("$PERF record $SAMPLING -N --buildid-mmap -o perf.data -- ./app; mkdir -p copies; mv libpart.so copies");
        lab.sh("cp app libpart.so; perfmap-gen inject --in-place");
        lab.names("perf.data").assert_unnamed();
        lab.sh("perfmap-gen inject --in-place --binary copies");
        lab.names("perf.data").assert_share("exported_leaf", 30.0).assert_absent("local_leaf");
        // Only our entry in the cache has the library now.
        lab.sh("perfmap-gen inject --in-place --debug-dir debug");
        for options in ["", "--binary copies", "--binary copies --buildid-dir home/.debug"] {
            lab.names("perf.data").assert_share("exported_leaf", 30.0).assert_share("local_leaf", 30.0);
            lab.sh(&format!("rm -r home; perfmap-gen inject --in-place {options}"));
        }
    });
}

/// The address of each frame of each sample.
#[track_caller]
fn frame_addresses(lab: &Lab, input: &str) -> String {
    let command = format!("$PERF script --no-inline -F ip,sym -i {input} | awk '{{ print $1 }}'");
    lab.sh(&command).stdout
}

/// Asserts that perf names the frames of fixed.data as it does those of perf.data.
fn assert_perf_keeps_its_own_names(lab: &Lab) {
    let alone = frames(lab, "$PERF", "perf.data");
    let with_us = frames(lab, "$PERF", "fixed.data");
    assert_eq!(alone.lines().count(), with_us.lines().count());
    for (alone, with_us) in alone.lines().zip(with_us.lines()) {
        // perf stretches a symbol with no size, such as `_init`, over code that is not its own.
        if alone.contains(" _") {
            continue;
        }
        assert!(
            alone == with_us || alone.ends_with("plt"),
            "{alone} became {with_us}"
        );
    }
    assert_eq!(
        alone.matches("exported_leaf\n").count(),
        with_us.matches("exported_leaf\n").count()
    );
}

#[test]
fn a_binary_that_perf_sees_keeps_perf_s_names_and_stacks_without_our_cache() {
    let lab = lab!("perf" "ld.lld");
    for linker in ["bfd", "lld"] {
        build_partly_stripped(&lab, &format!("-fuse-ld={linker}"));
        lab.with_each_perf(|| {
            for (options, inject) in [
                ("-o perf.data", "perfmap-gen inject -o fixed.data"),
                // The delay skips the program's start. After a sample there, perf 6.12 may fail to unwind libc at all.
                ("-D 30 -F 2999 --call-graph dwarf -o perf.data", "perfmap-gen inject -o fixed.data"),
                ("-D 30 -F 2999 --call-graph dwarf -o - > perf.data", "cat perf.data | perfmap-gen inject -i - -o fixed.data"),
            ] {
                println!("{linker} {options}");
                lab.sh(&format!(
                    "rm -f perf.data; $PERF record $SAMPLING {options} -- ./app; {inject} --debug-dir debug"
                ));
                lab.names("perf.data").assert_absent("local_leaf");
                lab.names("fixed.data").assert_share("local_leaf", 30.0);
                assert!(
                    frame_addresses(&lab, "perf.data") == frame_addresses(&lab, "fixed.data"),
                    "the stacks differ"
                );
                lab.sh("rm -r home");
                assert_perf_keeps_its_own_names(&lab);
            }
        });
    }
}

#[test]
fn a_container_s_library_keeps_perf_s_names_when_we_have_a_debug_file_for_it() {
    let lab = lab!("root" "perf");
    build_partly_stripped(&lab, "");
    lab.sh("echo 'main() { puts(\"ready\"); fflush(0); for (;;) exported_top(); }' | cc -w -xc - -xnone $PWD/libpart.so -o app");
    let app = lab.start(&format!("{BOXED} $PWD/app"));
    lab.with_each_perf(|| {
        lab.record(app.innermost(), "");
        lab.injected("--debug-dir debug")
            .assert_share("local_leaf", 30.0);
        lab.sh("rm -r home");
        lab.names("fixed.data").assert_share("exported_leaf", 30.0);
    });
}

#[test]
fn a_stack_from_a_plt_with_no_unwind_table_stays_whole() {
    let lab = lab!("perf" "ld.lld");
    lab.sh("cc -O1 -fuse-ld=lld $F/plt_faults.c -o app");
    lab.with_each_perf(|| {
        lab.sh("$PERF record -q --no-bpf-event -e page-faults:u -c 1 --call-graph dwarf,1024 -o perf.data -- ./app");
        lab.injected("").assert_share("madvise@plt", 50.0);
        assert!(
            frame_addresses(&lab, "perf.data") == frame_addresses(&lab, "fixed.data"),
            "the stacks differ"
        );
    });
}

#[test]
fn another_user_leaves_a_visible_binary_to_perf_too() {
    let lab = lab!("root" "perf");
    let user = as_user(&lab, 4242, "");
    // perf's link into root's cache changes the program after its samples, and that user cannot see why.
    lab.sh("cc -O1 -DENDLESS $F/split.c -o app; sleep 0.1");
    lab.sh("perfmap-gen perf record $SAMPLING -o perf.data -- timeout 0.3 ./app || true");
    lab.sh("install -o 4242 -m 600 perf.data user4242; chmod 700 home");
    lab.sh(&format!(
        "{user} perfmap-gen inject -i user4242/perf.data --in-place"
    ));
    lab.sh("rm -r home; cp user4242/perf.data mailed.data");
    lab.names("mailed.data").assert_split();
}

#[test]
fn hotspot_names_what_it_names_in_perf_s_own_recording() {
    let lab = lab!("root" "perf" "/usr/lib/x86_64-linux-gnu/libexec/hotspot-perfparser");
    lab.sh("cc -O1 $F/split.c -o original; mkdir bin; cp /bin/true bin/app");
    let app = lab.start(
        "unshare --mount sh -c 'mount -t tmpfs none bin; cp original bin/app; exec bin/app'",
    );
    for options in ["", "-F 999 --call-graph dwarf"] {
        lab.record(app.pid, options);
        lab.injected("").assert_split();
        for input in ["perf.data", "fixed.data"] {
            lab.sh(&format!("/usr/lib/x86_64-linux-gnu/libexec/hotspot-perfparser --input {input} --output parsed"));
            assert!(
                lab.read("parsed").contains("three_quarters"),
                "{input} {options}"
            );
        }
        lab.sh("perfmap-gen inject --undo -i fixed.data -o - | cmp - perf.data");
    }
    lab.sh("perfmap-gen gc --cache --max-age 0; test -z \"$(ls -A home/.debug/perfmap-gen 2> /dev/null)\"");
}

#[test]
fn a_damaged_appendix_is_set_aside_and_a_newer_one_is_refused() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.injected("");
    let whole = lab.read_bytes("fixed.data");
    let report_with_bit_flipped = |from_end: usize| {
        let mut bytes = whole.clone();
        bytes[whole.len() - from_end] ^= 0x40;
        lab.write("changed.data", bytes);
        lab.run("perfmap-gen report -i changed.data")
    };
    report_with_bit_flipped(40)
        .exits(0)
        .says("is damaged")
        .prints("three_quarters");
    report_with_bit_flipped(12)
        .exits(1)
        .says("format version 65");
}

#[test]
fn a_cut_stream_is_a_failure() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    let record = format!("record $SAMPLING -o - -p {} -- sleep 0.3", app.pid);
    lab.sh(&format!(
        "$PERF {record} > piped; perfmap-gen inject -i piped -o fixed"
    ));
    for input in ["piped", "fixed"] {
        for command in [
            "inject -o out",
            "inject --mode map -o out",
            "report",
            "pack -o out",
        ] {
            lab.run(&format!(
                "head -c -3 {input} | tee cut | perfmap-gen {command} -i -"
            ))
            .exits(1)
            .says("is cut short");
        }
    }
    lab.run("head -c -3 piped | perfmap-gen inject -i - -o out")
        .exits(1);
    lab.names("out").assert_split();
    lab.run("perfmap-gen inject -i - -o out < cut").exits(1);
    lab.write(
        "full",
        format!("mount -t tmpfs -o size=32k none small; perfmap-gen perf {record} > small/out"),
    );
    let output = lab
        .run("mkdir small; unshare --mount sh full")
        .says("No space left");
    assert_ne!(output.status, 0);
}
