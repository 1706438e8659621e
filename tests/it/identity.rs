//! The file at a path is not always the file that is mapped.

use crate::lab;
use crate::support::TWO_BUILDS;
use crate::support::{Lab, Names, as_user, deleted};

/// Each of the two builds has its own names, for its own part of the samples.
fn assert_both_builds(names: &Names) {
    names
        .assert_named(99.0)
        .assert_split_of("three_quarters", "one_quarter", 15.0)
        .assert_split_of("other_major", "other_minor", 15.0);
}

fn names_of_pid(lab: &Lab, pid: u32) -> Names {
    lab.sh(&format!(
        "$PERF script -G -F ip,sym,dso --pid {pid} -i fixed.data"
    ))
    .names()
}

#[test]
fn one_path_for_two_files_and_a_third_on_the_host() {
    let lab = lab!("root" "perf");
    for flags in ["-static", "-static -Wl,--build-id=none"] {
        lab.sh(&format!("FLAGS='{flags}'; {TWO_BUILDS}; cc -O1 $FLAGS -DMAJOR=host_a -DMINOR=host_b $F/split.c -o app; install -D right a$PWD/app; install -D other b$PWD/app"));
        lab.with_each_perf(|| {
            let a = lab.start("./launch root a $PWD/app");
            let b = lab.start("./launch root b $PWD/app");
            let pids = [a.pid, b.pid];
            lab.sh(&format!("perfmap-gen --pid {},{}", a.pid, b.pid));
            let mut perf = lab.start_recording(&format!("-p {},{}", a.pid, b.pid));
            lab.sh("sleep 0.6");
            drop((a, b));
            perf.stop("INT");
            assert_both_builds(&lab.injected(""));
            names_of_pid(&lab, pids[0]).assert_split();
            names_of_pid(&lab, pids[1]).assert_split_of("other_major", "other_minor", 98.0);
            // With no snapshot, the host's build must not lend its names.
            lab.sh("rm -r home/.local");
            lab.injected("").assert_absent("host_a");
        });
    }
}

#[test]
fn a_binary_replaced_during_the_recording() {
    let lab = lab!("perf");
    for (flags, replace) in [("", "mv"), ("-Wl,--build-id=none", "mv"), ("-no-pie", "cp")] {
        lab.sh(&format!("FLAGS='{flags}'; {TWO_BUILDS}"));
        let script = format!(
            "sh -c 'cp right app; ./app 400; cp other new; {replace} new app; ./app 400' > out"
        );
        lab.with_each_perf(|| {
            lab.sh(&format!(
                "rm -f app; perfmap-gen perf record $SAMPLING -o perf.data -- {script}"
            ));
            assert_both_builds(&lab.names("perf.data"));
            lab.sh("$PERF report --stdio")
                .prints("[.] three_quarters")
                .prints("[.] other_major");
            // Unwatched, the first run's binary is gone, and must not get the second's names.
            lab.sh(&format!(
                "rm -r app home; $PERF record $SAMPLING -o perf.data -- {script}"
            ));
            let names = lab.injected("");
            assert!(
                names.share("[unknown]") + names.share("three_quarters") > 20.0,
                "{names:#?}"
            );
            names.assert_split_of("other_major", "other_minor", 15.0);
        });
    }
}

#[test]
fn two_visible_builds_with_one_file_name() {
    let lab = lab!("perf");
    lab.sh(&format!(
        "{TWO_BUILDS}; install -D right a/app; install -D other b/app"
    ));
    lab.with_each_perf(|| {
        lab.sh("$PERF record $SAMPLING -o perf.data -- sh -c 'a/app 200; b/app 200'");
        assert_both_builds(&lab.injected(""));
        lab.sh("$PERF report --stdio -i fixed.data")
            .prints("[.] three_quarters")
            .prints("[.] other_major");
        lab.sh("perfmap-gen inject -i fixed.data -o again.data; cmp fixed.data again.data");
    });
}

#[test]
fn one_inode_on_two_filesystems_overlayfs_and_btrfs() {
    let lab = lab!("root" "perf" "mkfs.btrfs");
    let user = as_user(&lab, 4242, "");
    lab.sh(&format!("FLAGS=-Wl,--build-id=none; {TWO_BUILDS}; mkdir a b c lower upper work; truncate -s 128M disk; mkfs.btrfs -q disk"));
    for mounts in [
        "mount -t tmpfs none a; mount -t tmpfs none b; cp right a/app; cp other b/app",
        "mount -o loop disk c; btrfs subvolume create c/a c/b 2> /dev/null || { btrfs subvolume create c/a; btrfs subvolume create c/b; }
         mount --bind c/a a; mount --bind c/b b; cp right a/app; cp other b/app",
        "mount -t tmpfs none lower; mount -t tmpfs none c; cp right lower/app; cp other c/app
         mount -t overlay none -o lowerdir=lower:upper,xino=off a; mount -t overlay none -o lowerdir=c:work,xino=off b",
    ] {
        lab.write("mounts", format!("set -e; {mounts}; test $(stat -c %i a/app) = $(stat -c %i b/app); {user} a/app & {user} b/app & wait"));
        let mut both = lab.start("unshare --mount bash mounts");
        both.wait_for("ready", 2);
        let pids = both.family();
        for (pid, function) in pids.iter().zip([" three_quarters\n", " other_major\n"]) {
            lab.sh(&format!("{user} perfmap-gen --no-save -o - --pid {pid}")).prints(function);
        }
        lab.sh(&format!("perfmap-gen --pid {},{}", pids[0], pids[1]));
        lab.record(format!("{},{}", pids[0], pids[1]), "");
        drop(both);
        assert_both_builds(&lab.injected(""));
        names_of_pid(&lab, pids[0]).assert_split();
    }
}

#[test]
fn odd_bytes_in_a_path_and_a_chroot() {
    let lab = lab!("root" "perf");
    lab.sh(
        r"cc -O1 -static $F/split.c -o app; mkdir jail; cp app jail/$'a b\n\xff\e[31m) (deleted)'",
    );
    let app = lab.start("chroot jail /$(cd jail; echo a)$' b\\n\\xff\\e[31m) (deleted)'");
    let output = lab
        .sh(&format!("perfmap-gen explain --pid {}", app.pid))
        .prints(r"/jail/a b\x0a\xff\x1b[31m)");
    assert!(!output.stdout.contains('\x1b'));
    lab.with_each_perf(|| {
        lab.sh(&format!("perfmap-gen --pid {}", app.pid));
        lab.record(app.pid, "");
        lab.sh("perfmap-gen inject --in-place; $PERF report --stdio --sort symbol")
            .prints("three_quarters");
    });
    // An ordinary user has only the root to go by, which the path in maps includes.
    let user = as_user(&lab, 4242, "");
    lab.sh("cc -O1 -static $F/launch.c -o jail/launch 2> /dev/null; cc -O1 $F/split.c -o jail/app; cp -L --parents $(ldd jail/app | grep -o '/lib[^ ]*') jail");
    let jailed = lab.start("chroot --userspec 4242:4242 jail /app");
    lab.sh(&format!(
        "{user} perfmap-gen --no-save -o - --pid {}",
        jailed.pid
    ))
    .says("jail/lib/x86_64-linux-gnu/libc.so.6: found in its own root");
}

#[test]
fn mappings_that_perf_drops_for_a_path_that_is_not_ascii() {
    let lab = lab!("perf");
    lab.sh("mkdir josé; cd josé; cc -O1 $F/split.c -o app; cc $F/launch.c -o launch; cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o a.so
        cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=other_major -DMINOR=other_minor $F/split.c -o b.so");
    let app = lab.start("josé/app");
    lab.with_each_perf(|| {
        for options in ["", "-z"] {
            lab.record(app.pid, options);
            lab.injected("")
                .assert_split()
                .assert_in("one_quarter", "/josé/app");
            lab.sh("perfmap-gen inject -i fixed.data -o again.data; cmp fixed.data again.data");
        }
        let piped = format!(
            "$PERF record $SAMPLING -o - -p {} -- sleep 0.6 | perfmap-gen inject -i - -o -",
            app.pid
        );
        lab.sh(&format!("{piped} | $PERF script -F ip,sym,dso -i -"))
            .names()
            .assert_split();

        let mut host = lab.start("josé/launch library josé/a.so josé/b.so");
        lab.sh(&format!("perfmap-gen --pid {}", host.pid));
        lab.record(host.pid, "");
        lab.injected("").assert_split();
        host.send_line();
        host.wait_for("ready", 2);
        lab.injected("").assert_absent("other_major");
    });
}

#[test]
fn a_child_that_execs_over_its_inherited_mappings() {
    let lab = lab!("perf");
    lab.with_each_perf(|| {
        lab.sh("cc -O1 -no-pie $F/launch.c -o launch; cc -O1 -no-pie $F/split.c -o app");
        let mut parent = lab.start("./launch later ./app");
        lab.sh(&format!("rm launch; perfmap-gen --pid {}", parent.pid));
        let mut perf = lab.start_recording(&format!("-p {}", parent.pid));
        parent.send_line();
        parent.wait_for("ready", 2);
        lab.sh("rm app; sleep 0.3");
        perf.stop("INT");
        for mode in ["auto", "map"] {
            lab.injected(&format!("--mode {mode}")).assert_named(99.0);
            let child = names_of_pid(&lab, parent.family()[0]);
            child.assert_share("before_exec", 5.0).assert_split_of(
                "three_quarters",
                "one_quarter",
                30.0,
            );
        }
    });
}

#[test]
fn a_reused_pid_lends_no_names() {
    let lab = lab!("root" "perf");
    lab.sh(&format!("FLAGS=-no-pie; {TWO_BUILDS}"));
    // In a pid namespace of our own, each program in turn is pid 2, at one path and address.
    let inside = |script: &str| {
        lab.sh(&format!(
            "unshare --fork --pid --mount-proc bash -ec 'mount -t tmpfs none /tmp; {script}'"
        ))
    };
    let start = |build: &str| {
        format!("{{ cp {build} app; exec ./app; }} > out & sleep 0.3; rm app; test $! = 3")
    };
    inside(&format!(
        "{}; $PERF record $SAMPLING -o perf.data -p 3 -- sleep 0.6",
        start("right")
    ));
    inside(&format!(
        "{}; perfmap-gen --pid 3; perfmap-gen inject -o fixed.data",
        start("other")
    ))
    .says("missing for");
    lab.names("fixed.data").assert_unnamed();
    lab.injected("").assert_unnamed();
}

#[test]
fn a_forged_build_id_changes_nothing_for_others() {
    let lab = lab!("root" "perf");
    lab.sh(&format!(
        "FLAGS='-static -Wl,--build-id=0x{}'; {TWO_BUILDS}; install -D other root/app",
        "ab".repeat(20)
    ));
    lab.with_each_perf(|| {
        let forger = lab.start("./launch root root /app");
        lab.sh(&format!(
            "perfmap-gen --pid {0}; $PERF record -N $SAMPLING -p {0} -o perf.data -- sleep 0.6",
            forger.pid
        ));
        lab.injected("")
            .assert_split_of("other_major", "other_minor", 98.0);
        drop(forger);
        lab.sh("test ! -e home/.debug/.build-id/ab; cp right app");
        let honest = lab.start("./app");
        lab.record(honest.pid, "-N");
        lab.names("perf.data").assert_split();
        lab.sh("rm app");
        lab.profile(&honest, "").assert_split();
    });
}

#[test]
fn explain_says_what_was_found_and_what_to_do() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    let report = lab
        .sh(&format!("perfmap-gen explain --json --pid {}", app.pid))
        .json();
    let row = &report["processes"][0]["binaries"][0];
    assert!(row["path"].as_str().unwrap().ends_with("/app"), "{row}");
    assert_eq!(row["perf_sees"], false, "{row}");
    assert!(row["covered_percent"].as_f64().unwrap() > 90.0, "{row}");
    assert_eq!(row["sources"][0], "symtab", "{row}");
    assert!(row["verified_by"].is_string(), "{row}");
    assert!(row["reason"].is_null(), "{row}");
    lab.record(app.pid, "");
    lab.sh("perfmap-gen explain -i perf.data")
        .prints("SAMPLES")
        .prints("symtab");
    drop(app);
    let text = lab
        .run("perfmap-gen explain --strict -i perf.data")
        .exits(3)
        .prints("app: the binary was not found");
    text.prints("the host: No such file")
        .prints("next: give a copy of the file with --binary");
    assert_eq!(
        lab.sh("perfmap-gen explain --json -i perf.data").json()["binaries"][0]["reason"],
        "not-found"
    );
    lab.sh("cc -O1 $F/split.c -o copy; perfmap-gen inject -o fixed.data --binary copy")
        .says("unverified");
    lab.names("fixed.data").assert_marked_split();
}
