//! The main job: stock perf names a process whose binary it cannot reach.

use crate::lab;
use crate::support::deleted;
use crate::support::{Lab, runscs, skip};

/// With only the map in place, stock perf still has no names. Either mode of `inject` gives it them.
fn assert_both_modes_name_it(lab: &Lab, pid: u32, options: &str, library: &str) {
    lab.with_each_perf(|| {
        lab.sh(&format!("perfmap-gen --pid {pid} {options}"))
            .says("perfmap-gen inject -i perf.data --in-place");
        lab.record(pid, "");
        lab.names("perf.data").assert_unnamed();
        lab.injected("--mode map")
            .assert_split()
            .assert_in("three_quarters", ".map");
        lab.sh("perfmap-gen inject -i perf.data --in-place")
            .says("the binary is available for 100.0%");
        lab.names("perf.data")
            .assert_split()
            .assert_in("three_quarters", library);
        lab.sh("$PERF report --stdio").prints("[.] three_quarters");
    });
}

#[test]
fn in_an_empty_read_only_mount_namespace() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o app");
    let app = lab.start("env EMPTY_NAMESPACE=1 ./app");
    lab.sh("rm app");
    assert_both_modes_name_it(&lab, app.pid, "", "/app");
}

#[test]
fn in_an_empty_mount_namespace_while_the_host_still_has_the_file() {
    let lab = lab!("root" "perf");
    lab.sh("cc -O1 $F/split.c -o app");
    let app = lab.start("env EMPTY_NAMESPACE=1 ./app");
    lab.with_each_perf(|| {
        lab.profile(&app, "").assert_split();
    });
}

#[test]
fn deleted_from_disk() {
    let lab = lab!("perf");
    assert_both_modes_name_it(&lab, deleted(&lab, "").pid, "", "/app");
}

#[test]
fn replaced_by_another_build() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.sh("cc -O1 -DMAJOR=wrong_major -DMINOR=wrong_minor $F/split.c -o app");
    assert_both_modes_name_it(&lab, app.pid, "", "/app");
}

#[test]
fn run_from_a_memfd() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o app; cc $F/launch.c -o launch");
    let app = lab.start("./launch memfd app");
    lab.sh("rm app");
    assert_both_modes_name_it(&lab, app.pid, "", "/memfd:app");
}

#[test]
fn a_static_guest_under_gvisor() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 -static $F/split.c -o rootfs/bin/app");
    let sandbox = lab.container(&runscs()[0], "exec /bin/app");
    assert_both_modes_name_it(
        &lab,
        sandbox.process_mapping("/bin/app"),
        &format!("--binary-ns {}:/bin/app", sandbox.gofer()),
        "/bin/app",
    );
}

#[test]
fn a_deleted_library_needs_no_flag_and_inject_needs_no_process() {
    let lab = lab!("root" "perf");
    lab.with_each_perf(|| {
        lab.sh("cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o libhot.so; cc $F/launch.c -o launch");
        let app = lab.start("./launch library ./libhot.so");
        lab.sh(&format!("rm libhot.so; perfmap-gen --pid {}", app.pid));
        lab.record(app.pid, "");
        lab.sh(&format!(
            "rm -rf before; cp -a home/.local/state/perfmap-gen before; perfmap-gen --pid {}",
            app.pid
        ));
        drop(app);
        lab.names("perf.data").assert_unnamed();
        // The program opened the library itself, and could have swapped it after the first scan.
        lab.injected("--store before").assert_marked_split();
        lab.injected("")
            .assert_split()
            .assert_in("one_quarter", "/libhot.so");
    });
}

#[test]
fn what_perf_gets_right_keeps_every_byte_and_gains_only_an_appendix() {
    let lab = lab!("perf");
    // It never asks for the time, since a sample in a PLT stub or the vDSO would be something to fix.
    lab.sh("cc -O1 -DENDLESS -static $F/split.c -o app; cc -O1 -DENDLESS $F/split.c -o dynamic");
    for program in ["./app", "./dynamic"] {
        let app = lab.start(program);
        lab.sh("sleep 0.1");
        lab.with_each_perf(|| {
            lab.record(app.pid, "");
            lab.names("perf.data").assert_split();
            lab.injected("").assert_split();
            lab.sh("cmp --bytes $(stat -c %s perf.data) perf.data fixed.data");
        });
    }
}

#[test]
fn text_in_anonymous_memory_needs_only_the_map() {
    let lab = lab!("perf");
    for flags in ["", "-no-pie -DPADDING"] {
        lab.sh(&format!("cc -O1 {flags} $F/split.c $F/moved.c -o app"));
        let app = lab.start("./app");
        lab.with_each_perf(|| {
            lab.record(app.pid, "");
            lab.names("perf.data").assert_unnamed();
            lab.sh(&format!("perfmap-gen --pid {}", app.pid))
                .says("perf needs nothing more");
            lab.names("perf.data").assert_split();
            // Where a JIT owns the map, inject does it.
            lab.sh(&format!("echo '1000 10 jitted' > {}", app.map_path()));
            lab.injected("")
                .assert_split()
                .assert_in("three_quarters", "/app");
            lab.sh(&format!("rm {}", app.map_path()));
        });
    }
}

#[test]
fn moved_text_keeps_the_names_of_a_binary_that_was_given_once() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c $F/moved.c -o unstripped; strip unstripped -o app; mkdir away; mv unstripped away");
    let app = lab.start("./app");
    let pid = app.pid;
    lab.sh(&format!("perfmap-gen --pid {pid} --binary away/unstripped"));
    lab.record(pid, "");
    lab.injected("").assert_split();
    for scan in ["", "watch --once"] {
        lab.sh(&format!("perfmap-gen {scan} --pid {pid}"));
        lab.names("perf.data").assert_split();
    }
}

#[test]
fn node_with_large_pages() {
    let lab = lab!("perf" "node");
    let node = lab.start("env NATIVE_ONLY=1 node --use-largepages=on $F/jit.js");
    lab.record(node.pid, "");
    if lab.names("perf.data").share("[unknown]") < 50.0 {
        // Debian's own build keeps V8 in a shared library, which node does not move.
        return skip(&format!("this node did not move its text: {}", node.log()));
    }
    lab.sh(&format!("perfmap-gen --pid {}", node.pid));
    let names = lab.names("perf.data");
    names.assert_named(95.0);
    assert!(names.share_where(|name, _| name.contains("JsonParser")) > 20.0);
}
