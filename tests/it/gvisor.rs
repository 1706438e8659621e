//! Guests, stubs and the sentry, on each build of gVisor.

use crate::lab;
use crate::support::{Container, Lab, Names, Output, name_at, parse_map, runscs, skip};
use serde_json::json;

/// Without `inject`, perf has only our map's labels for gVisor's own anonymous code, and the host's vDSO.
#[track_caller]
fn assert_only_labels(names: &Names) {
    let is_named = |name: &str, library: &str| {
        name != "[unknown]" && !name.starts_with("[gvisor ") && library != "[vdso]"
    };
    assert!(names.share_where(is_named) < 5.0, "{names:#?}");
}

/// Maps the sandbox by its sentry, records its stubs, and checks what perf makes of them.
fn profile(lab: &Lab, sandbox: &Container<'_>, options: &str, check: impl Fn(&Names)) {
    lab.record(sandbox.map_stubs(options), "");
    assert_only_labels(&lab.names("perf.data"));
    check(lab.injected("").assert_named(99.0));
    lab.sh("perfmap-gen inject -i fixed.data -o again.data; cmp fixed.data again.data");
}

/// Builds a guest, runs `command` under each build of gVisor, and checks what perf makes of it.
fn profile_guest(build: &str, command: &str, check: impl Fn(&Names)) {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh(build);
    for runsc in runscs() {
        println!("under {runsc}");
        let sandbox = lab.container(&runsc, command);
        lab.with_next_perf(|| profile(&lab, &sandbox, "", &check));
    }
}

/// The samples are those of `split.c`, but for a few in gVisor's own code.
#[track_caller]
fn assert_guest_split(names: &Names) {
    names.assert_split_of("three_quarters", "one_quarter", 96.0);
}

#[track_caller]
fn assert_split_in_app(names: &Names) {
    assert_guest_split(names);
    names.assert_in("three_quarters", "/bin/app");
}

/// The text of the maps that we wrote for these pids, which are separated by commas.
#[track_caller]
fn maps_of(lab: &Lab, pids: &str) -> Output {
    let pids = pids.replace(',', " ");
    lab.sh(&format!(
        "for pid in {pids}; do cat /tmp/perf-$pid.map || true; done"
    ))
}

fn has_systrap(lab: &Lab, runsc: &str) -> bool {
    lab.succeeds(&format!("{runsc} flags 2>&1 | grep -c systrap"))
}

#[test]
fn a_one_page_dynamic_program_with_each_gvisor_and_each_perf() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "exec /bin/app");
        lab.with_each_perf(|| profile(&lab, &sandbox, "", assert_split_in_app));
    }
}

#[test]
fn a_static_program() {
    profile_guest(
        "cc -O1 -static $F/split.c -o rootfs/bin/app",
        "exec /bin/app",
        assert_split_in_app,
    );
}

#[test]
fn hot_loops_on_the_first_page_and_on_adjacent_patched_pages() {
    profile_guest(
        "cc -O1 -fno-toplevel-reorder $F/syscalls.c -o rootfs/bin/app",
        "exec /bin/app patched",
        |names| {
            for function in ["on_first_page", "on_patched_page", "on_next_page"] {
                names
                    .assert_share(function, 25.0)
                    .assert_in(function, "/bin/app");
            }
        },
    );
}

#[test]
fn a_hot_loop_in_libc() {
    profile_guest(
        "cc -O1 $F/syscalls.c -o rootfs/bin/app",
        "exec /bin/app libc",
        |names| {
            names
                .assert_share("strverscmp", 10.0)
                .assert_share("rand_r", 10.0)
                .assert_in("rand_r", "/lib/x86_64-linux-gnu/libc.so.6");
        },
    );
}

#[test]
fn the_guest_s_vdso() {
    // Until the sentry has calibrated its clock, the vDSO only makes system calls.
    profile_guest(
        "cc -O1 $F/syscalls.c -o rootfs/bin/app",
        "sleep 3; exec /bin/app vdso",
        |names| {
            assert!(
                names.share_where(|_, library| library == "/linux-vdso.so.1") > 30.0,
                "{names:#?}"
            );
        },
    );
}

#[test]
fn a_go_guest() {
    // This lab only skips the test if there is no Go.
    let _ = lab!("go");
    profile_guest(
        "go build -ldflags='-s -w' -o rootfs/bin/app $F/split.go",
        "exec /bin/app",
        |names| {
            names.assert_split_of("main.threeQuarters", "main.oneQuarter", 90.0);
        },
    );
}

#[test]
fn the_sentry_under_a_system_call_load() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/syscalls.c -o rootfs/bin/app");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "exec /bin/app load");
        lab.with_each_perf(|| {
            let stubs = sandbox.map_stubs("");
            lab.sh(&format!(
                "$PERF record $SAMPLING -o perf.data -p {},{stubs} -- sleep 1.5",
                sandbox.sentry()
            ));
            assert_only_labels(&lab.names("perf.data"));
            let names = lab.injected("");
            names.assert_named(99.0);
            let in_sentry =
                names.share_where(|name, _| name.starts_with("gvisor.dev/gvisor/pkg/sentry/"));
            assert!(in_sentry > 5.0, "{names:#?}");
            if has_systrap(&lab, &runsc) {
                names.assert_share("[gvisor stub]", 0.1);
                // The label covers address 0, which perf 6.1 expects addr2line to know nothing about.
                lab.sh("timeout -s KILL 120 $PERF report --stdio --sort sym,srcline --dsos '[gvisor stub]' -i fixed.data")
                    .prints("[gvisor stub]");
                maps_of(&lab, &stubs).prints(" [gvisor syscall trampoline]\n");
            }
        });
    }
}

const TWO_PROGRAMS: &str =
    "cc -O1 $FLAGS -DMAJOR=first_major -DMINOR=first_minor $F/split.c -o rootfs/bin/first
    cc -O1 $FLAGS -DMAJOR=second_major -DMINOR=second_minor $F/split.c -o rootfs/bin/second";
const IN_TURN: &str = "echo ready; read go; /bin/first 700; /bin/second 700; echo over; read go";

fn profile_two_programs_in_turn(lab: &Lab, runsc: &str) {
    let mut sandbox = lab.container(runsc, IN_TURN);
    let mut perf = lab.start(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sh -c 'echo ready; exec sleep 120'",
        sandbox.sentry()
    ));
    sandbox.process.send_line();
    sandbox.process.wait_for("over", 1);
    perf.stop("INT");
    drop(sandbox);
    print!("{}", perf.log());
    lab.names("perf.data")
        .assert_named(99.0)
        .assert_split_of("first_major", "first_minor", 15.0)
        .assert_split_of("second_major", "second_minor", 15.0)
        .assert_in("first_major", "/bin/first")
        .assert_in("second_major", "/bin/second");
    // Both have the same code at the same address, so only the order in time shows a mix-up.
    let order = lab.sh("$PERF script -F ip,sym -i perf.data | grep -oE 'first_|second_' | uniq");
    assert_eq!(order.stdout, "first_\nsecond_\n");
}

#[test]
fn a_shell_that_runs_two_programs_in_turn() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    for flags in ["-static", "-no-pie"] {
        for runsc in runscs() {
            println!("{flags} under {runsc}");
            lab.sh(&format!("FLAGS={flags}; {TWO_PROGRAMS}"));
            lab.with_next_perf(|| profile_two_programs_in_turn(&lab, &runsc));
        }
    }
}

#[test]
fn a_program_that_nobody_saw_never_takes_a_later_one_s_names() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh(&format!("FLAGS=-no-pie; {TWO_PROGRAMS}"));
    for runsc in runscs() {
        let mut sandbox = lab.container(
            &runsc,
            "echo ready; read go; /bin/first 500; echo over; read go; /bin/second",
        );
        let mut perf = lab.start_recording(&format!("-p {}", sandbox.map_stubs("")));
        sandbox.process.send_line();
        sandbox.process.wait_for("over", 1);
        perf.stop("INT");
        sandbox.process.send_line();
        sandbox.process.wait_for("ready", 3);
        lab.injected("")
            .assert_absent("second_major")
            .assert_share("[unknown]", 80.0);
        lab.run("perfmap-gen inject --strict -i perf.data -o fixed.data")
            .exits(3)
            .says("gone before it could be verified");
    }
}

#[test]
fn a_sandbox_that_forks_while_we_attach() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh(&format!("FLAGS=-static; {TWO_PROGRAMS}"));
    for runsc in runscs() {
        for recorder in ["record -e cpu-clock:u", "perf record $SAMPLING"] {
            let sandbox = lab.container(&runsc, "echo ready; /bin/first 2500; /bin/second");
            lab.sh(&format!(
                "perfmap-gen {recorder} -o perf.data -p {} -- sleep 3.5",
                sandbox.sentry()
            ));
            lab.names("perf.data")
                .assert_named(99.0)
                .assert_share("first_major", 3.0)
                .assert_share("second_major", 3.0);
        }
    }
}

#[test]
fn two_sandboxes_at_once() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    for runsc in runscs() {
        lab.rootfs();
        lab.sh(&format!("FLAGS=-no-pie; {TWO_PROGRAMS}"));
        let first = lab.container(&runsc, "exec /bin/first");
        let second = lab.container(&runsc, "exec /bin/second");
        lab.with_next_perf(|| {
            let ours = first.map_stubs("");
            let theirs = second.map_stubs("");
            lab.record(format!("{ours},{theirs}"), "");
            lab.injected("")
                .assert_named(99.0)
                .assert_share("first_major", 10.0)
                .assert_share("second_major", 10.0);
            let by_pid = |pids: &str| {
                lab.sh(&format!(
                    "$PERF script -F ip,sym --pid {pids} -i fixed.data"
                ))
                .stdout
            };
            assert!(!by_pid(&ours).contains("second_") && !by_pid(&theirs).contains("first_"));
        });
    }
}

/// Starts a sandbox, and checks that `explain` says this about its program.
fn start_and_explain<'a>(lab: &'a Lab, runtime: &str, script: &str, said: &str) -> Container<'a> {
    let sandbox = lab.container(runtime, script);
    let sentry = sandbox.sentry();
    lab.sh(&format!("perfmap-gen explain --pid {sentry}"))
        .prints(said);
    lab.sh(&format!("perfmap-gen --strict --pid {sentry}"));
    sandbox
}

#[test]
fn a_binary_written_by_the_guest() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    for runsc in runscs() {
        let overlays: &[_] = if has_systrap(&lab, &runsc) {
            &["--overlay2=root:self", "--overlay2=root:memory"]
        } else {
            &["--overlay"]
        };
        for overlay in overlays {
            for flags in ["-static", ""] {
                println!("{flags} under {runsc} {overlay}");
                lab.sh(&format!(
                    "cc -O1 {flags} $F/split.c -o app; gzip -c app > rootfs/app.gz"
                ));
                let script = "gunzip -c /app.gz > /bin/app; chmod +x /bin/app; exec /bin/app";
                let sandbox = start_and_explain(
                    &lab,
                    &format!("{runsc} {overlay}"),
                    script,
                    "/guest-binary-",
                );
                assert!(!lab.path("rootfs/bin/app").exists());
                lab.with_next_perf(|| profile(&lab, &sandbox, "", assert_guest_split));
            }
        }
    }
}

#[test]
fn a_binary_that_lies_in_pieces_in_a_memory_overlay() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    // The other build has the same layout, so any of its pages would fit in place of the right one.
    lab.sh("cc -O1 -static -Wl,--build-id=0x1111111111111111 $F/split.c -o app
        cc -O1 -static -Wl,--build-id=0x2222222222222222 -DMAJOR=wrong_quarters -DMINOR=bad_quarter $F/split.c -o other
        split -d -a 3 -b 8k app rootfs/app.; split -d -a 3 -b 8k other rootfs/other.");
    for runsc in runscs() {
        let overlay = if has_systrap(&lab, &runsc) {
            "--overlay2=root:memory"
        } else {
            "--overlay"
        };
        let script = "for piece in /app.*; do cat $piece >> /bin/app; cat /other${piece#/app} >> /bin/other; done
            chmod +x /bin/app; exec /bin/app";
        let sandbox = start_and_explain(
            &lab,
            &format!("{runsc} {overlay}"),
            script,
            "pieces of memfd:runsc-memory",
        );
        lab.with_next_perf(|| profile(&lab, &sandbox, "", assert_guest_split));
    }
}

#[test]
fn a_binary_in_an_erofs_image() {
    let lab = lab!("root" "perf" "runsc" "busybox" "mkfs.erofs");
    let Some(runsc) = runscs().into_iter().find(|runsc| has_systrap(&lab, runsc)) else {
        return skip("it needs a gVisor from 2024 or later");
    };
    lab.rootfs();
    lab.sh("cc -O1 -static $F/split.c -o rootfs/bin/app; mkdir rootfs/sys; mkfs.erofs -E noinline_data root.erofs rootfs; rm -r rootfs/*");
    let annotations = json!({
        "dev.gvisor.spec.rootfs.source": lab.path("root.erofs"),
        "dev.gvisor.spec.rootfs.type": "erofs",
        "dev.gvisor.spec.rootfs.overlay": "memory",
    });
    let sandbox = lab.container_with(&runsc, "exec /bin/app", annotations);
    lab.with_next_perf(|| profile(&lab, &sandbox, "", assert_guest_split));
}

#[test]
fn two_programs_with_the_same_code_are_told_apart_or_left_unknown() {
    let lab = lab!("root" "runsc" "busybox");
    lab.rootfs();
    lab.sh(&format!("FLAGS=-Wl,--build-id=none; {TWO_PROGRAMS}"));
    let sandbox = lab.container(&runscs()[0], "/bin/first 1 > /dev/null; exec /bin/second");
    let maps = maps_of(&lab, &sandbox.map_stubs("")).stdout;
    for line in maps.lines() {
        assert!(
            !line.ends_with("first_major") && !line.ends_with("second_major"),
            "{line}"
        );
    }
    lab.sh(&format!("perfmap-gen explain --pid {}", sandbox.sentry()))
        .prints("does not match one binary clearly")
        .prints("/bin/first: holds the same bytes");
    let hint = format!("--binary-ns {}:/bin/second", sandbox.gofer());
    let maps = maps_of(&lab, &sandbox.map_stubs(&hint)).stdout;
    assert!(maps.contains("second_major") && !maps.contains("first_major"));
}

#[test]
fn explain_shows_the_sandbox_as_a_tree_and_the_map_route_reaches_workers() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "/bin/app; true");
        let tree = lab
            .sh(&format!("perfmap-gen explain --pid {}", sandbox.sentry()))
            .prints(&format!(
                "sentry {}\n├─ gofer {}",
                sandbox.sentry(),
                sandbox.gofer()
            ));
        let tree = tree.prints(": runs /bin/app").prints(": runs /bin/sh");
        assert_eq!(tree.stdout.contains("─ worker "), has_systrap(&lab, &runsc));
        lab.sh(&format!("perfmap-gen --pid {}", sandbox.sentry()))
            .says(&format!("perf record -p {},", sandbox.sentry()));
        lab.record(sandbox.map_stubs(""), "");
        lab.injected("--mode map")
            .assert_split_of("three_quarters", "one_quarter", 96.0);
    }
}

#[test]
fn the_kvm_platform_gets_a_clear_message() {
    // A stand-in with a KVM sentry's command line: the real one needs nested virtualization.
    let lab = lab!();
    lab.sh("cc $F/split.c -o app");
    let sentry = lab.start("-a runsc-sandbox ./app 120000 --platform=kvm boot sandbox");
    lab.sh(&format!("perfmap-gen --pid {}", sentry.pid))
        .says("only the sentry can be named");
    let sentry = lab.start("-a runsc-sandbox ./app 120000 --platform slimvm boot sandbox");
    lab.sh(&format!("perfmap-gen --pid {}", sentry.pid))
        .says("slimvm platform");
}

#[test]
fn a_sidecar_inside_the_sandbox_maps_a_sibling_and_the_host_merges_it() {
    let lab = lab!("root" "perf" "runsc" "busybox");
    for runsc in runscs() {
        lab.rootfs();
        lab.sh("cc -O1 -no-pie $F/split.c -o app; gzip -c app > rootfs/app.gz; cp $(command -v perfmap-gen) rootfs/bin
            cp -L --parents $(ldd rootfs/bin/perfmap-gen | grep -o '/lib[^ ]*') rootfs");
        let script = "gunzip -c /app.gz > /tmp/app; chmod +x /tmp/app; /tmp/app > /tmp/out & until [ -s /tmp/out ]; do sleep 0.1; done
            perfmap-gen -q --pid $! && cat /tmp/perf-$!.map && echo ready && wait";
        let sandbox = lab.container(&runsc, script);
        let log = sandbox.process.log();
        let map = log.strip_suffix("ready\n").unwrap();
        assert_eq!(
            name_at(&parse_map(map), lab.address("app", "one_quarter")),
            Some("one_quarter")
        );
        lab.write("guest.map", map);
        lab.with_next_perf(|| profile(&lab, &sandbox, "--merge guest.map", assert_guest_split));
    }
}
