//! What a sidecar must survive: full disks, power cuts, newer versions, few descriptors and signals.

use crate::lab;
use crate::support::{Lab, MARK, Output, deleted, wait_until};

#[test]
fn a_save_that_failed_on_a_full_disk_is_made_later() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.names("perf.data").assert_unnamed();
    let mut watch = lab.spawn(&format!(
        "mkdir disk; exec unshare --mount bash -ec 'mount -t tmpfs -o size=64m,mode=700 none disk; cat /dev/zero > disk/fill || true
        perfmap-gen watch --store disk/s --no-map --interval 100ms --metrics-file m --pid {} &
        read go; rm disk/fill; wait $!; cp -a disk/s store'",
        app.pid
    ));
    wait_until("the save has failed", || {
        lab.read("m").contains("\nperfmap_gen_unsaved_processes 1")
    });
    watch.send_line();
    wait_until("the save is made", || {
        lab.read("m").contains("\nperfmap_gen_unsaved_processes 0")
    });
    drop(app);
    assert_eq!(watch.wait(), 0, "{}", watch.log());
    lab.injected("--store store").assert_split();
}

#[test]
fn a_process_that_does_not_fit_is_named_once_and_pushes_out_no_other() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.names("perf.data").assert_unnamed();
    lab.sh("echo 'const char bulk[40 << 20] = {1};' > bulk.c; cc -DMAJOR=large $F/split.c bulk.c -o large");
    let large = lab.start("./large");
    let watch = "exec perfmap-gen watch --store s --no-map --interval 50ms --max-size 30M";
    let mut watch = lab.spawn(&format!(
        "rm large; {watch} --pid {},{}",
        app.pid, large.pid
    ));
    watch.wait_for(
        &format!(
            "no room for pid {}, which is running; raise --max-size",
            large.pid
        ),
        1,
    );
    lab.sh("sleep 1.5");
    assert_eq!(watch.stop("TERM"), 0, "{}", watch.log());
    assert_eq!(watch.log().matches("no room").count(), 1, "{}", watch.log());
    assert_eq!(lab.sh("find s -size +30M").stdout, "");
    drop(app);
    lab.injected("--store s").assert_split();
}

#[test]
fn a_snapshot_that_cannot_be_read_keeps_its_binaries() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    let save = format!("perfmap-gen --store s -o map --pid {}", app.pid);
    let objects = lab.sh(&format!("{save}; ls s/objects")).stdout;
    let damaged =
        lab.sh("truncate -s -1 s/boots/*/*-*.json; perfmap-gen gc --store s; ls s/objects");
    assert_eq!(damaged.says("keeps its binaries").stdout, objects);
    lab.sh(&format!("{save}; grep -q '}}$' s/boots/*/*-*.json"));
    lab.sh(r#"echo '{"version": 99, "binaries": "elsewhere"}' | tee s/boots/*/*-*.json > newer"#);
    lab.sh(&save).says("is left as it is");
    let pruned =
        lab.sh("perfmap-gen gc --store s --max-age 0s --max-size 1; cmp newer s/boots/*/*-*.json; ls s/objects");
    assert_eq!(pruned.says("needs a newer").stdout, objects);
}

#[test]
fn what_a_power_cut_has_blanked_is_not_trusted_and_is_mended() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.sh(&format!("perfmap-gen --pid {} -o whole", app.pid));
    lab.record(app.pid, "");
    lab.injected("").assert_split();
    // Each file keeps its size and its time, and loses its last third. Only a new boot has no index.
    let cut = r#"shopt -s nullglob; store=home/.local/state/perfmap-gen; rm $store/index/*
        for file in $store/{objects/*,tables/*,perfmap-gen-store} home/.debug/perfmap-gen/*/*; do
            size=$(stat -c %s $file); touch -r $file time; truncate -s $((size * 2 / 3 - 1)) $file; truncate -s $size $file; touch -r time $file
        done"#;
    lab.sh(&format!(
        "{cut}; perfmap-gen --pid {} -o again; cmp whole again",
        app.pid
    ))
    .says("was damaged");
    lab.sh(&format!("cp /proc/{}/exe original", app.pid));
    drop(app);
    lab.injected("").assert_split();
    lab.sh(
        "for elf in home/.debug/perfmap-gen/*/elf; do cmp -s original $elf && exit; done; false",
    );
    lab.sh(&format!(
        "{cut}; rm -r home/.debug; perfmap-gen inject -o fixed.data"
    ))
    .says("was damaged");
    lab.names("fixed.data").assert_unnamed();
}

/// Builds `host`, which opens, deletes and calls `l/0.so` to `l/2999.so`. The hot function of `l/7.so` is `fn_0007`.
fn build_three_thousand_libraries(lab: &Lab) {
    lab.write(
        "library.c",
        "void fn_0000(void) { for (volatile int i = 0; i < 300000; i++); }",
    );
    lab.write(
        "host.c",
        r#"#include "workload.h"
        #include <dlfcn.h>
        int main(void) {
          static void (*all[3000])(void);
          for (int i = 0; i < 3000; i++) {
            char name[32];
            sprintf(name, "l/%d.so", i);
            void *library = dlopen(name, RTLD_LAZY);
            all[i] = dlsym(library, "entry");
            unlink(name);
          }
          for (ready(0, 0);;) for (int i = 0; i < 3000; i++) all[i]();
        }"#,
    );
    lab.sh("sed -i 's/^/static /; $a void entry(void) { fn_0000(); }' library.c; mkdir l
        cc -shared -fPIC -nostdlib -Wl,--build-id=none library.c -o base.so; cc -I$F host.c -o host");
    let mut library = lab.read_bytes("base.so");
    let at = library
        .windows(7)
        .position(|name| name == b"fn_0000")
        .unwrap();
    for n in 0..3000 {
        library[at..at + 7].copy_from_slice(format!("fn_{n:04}").as_bytes());
        lab.write(&format!("l/{n}.so"), &library);
    }
}

/// Whether `name` is the hot function of that one of the three thousand libraries.
fn is_right(name: &str, library: &str) -> bool {
    // The mark is allowed, since the one scan came before the recording, and a library can be opened anew.
    let name = name.strip_suffix(MARK).unwrap_or(name);
    let Some(number) = name.strip_prefix("fn_") else {
        return false;
    };
    library.ends_with(&format!("/{}.so", number.parse::<u32>().unwrap()))
}

/// Runs a command of ours with 256 descriptors. It must succeed with no warning.
#[track_caller]
fn limited(lab: &Lab, command: &str) -> Output {
    let output = lab.sh(&format!("ulimit -n 256; perfmap-gen {command}"));
    assert!(!output.stderr.contains("warning"), "{}", output.stderr);
    output
}

#[test]
fn three_thousand_libraries_with_256_descriptors() {
    let lab = lab!("root" "perf");
    build_three_thousand_libraries(&lab);
    let host = lab.start("./host");
    let map = limited(&lab, &format!("--pid {} -o -", host.pid)).stdout;
    assert_eq!(map.matches(" fn_").count(), 3000);
    lab.record(host.pid, "-B");
    lab.run(&format!(
        "ulimit -n 9; perfmap-gen --pid {} -o map",
        host.pid
    ))
    .says("open files")
    .says("ulimit");
    drop(host);
    lab.names("perf.data").assert_unnamed();
    limited(&lab, "pack -o all.tar");
    limited(&lab, "report").prints("fn_");
    limited(&lab, "inject -o fixed.data");
    let names = lab.names("fixed.data");
    assert!(
        names.0.len() > 128 && names.share_where(is_right) > 95.0,
        "{names:?}"
    );
    assert_eq!(
        names.share_where(|name, library| name.starts_with("fn_") && !is_right(name, library)),
        0.0
    );
}

#[test]
fn an_interrupted_pack_leaves_no_directory() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh("mkdir out; mkfifo pipe");
    let temporary_files = || std::fs::read_dir(lab.path("out")).unwrap().count();
    for (signal, status, remaining) in [
        ("INT", 130, 0),
        ("TERM", 143, 0),
        ("HUP", 129, 0),
        ("KILL", 137, 1),
    ] {
        // Nobody reads the pipe, so it waits there.
        let mut pack =
            lab.spawn("TMPDIR=$PWD/out exec env --default-signal perfmap-gen pack -o pipe");
        wait_until("it has begun", || temporary_files() == 1);
        lab.sh("sleep 0.2; TMPDIR=$PWD/out perfmap-gen gc");
        assert_eq!(temporary_files(), 1, "a directory in use was swept");
        assert_eq!(
            (pack.stop(signal), temporary_files()),
            (status, remaining),
            "{}",
            pack.log()
        );
    }
    lab.sh("perfmap-gen pack -o out/all.tar; rm out/all.tar");
    assert_eq!(temporary_files(), 0);
}

#[test]
fn processes_that_end_before_a_scan_are_counted() {
    let lab = lab!("perf");
    let mut jobs = lab.start(
        "bash -c 'echo ready; read go; for i in 1 2 3 4 5; do /bin/true; done; echo done; read go'",
    );
    let mut watch = lab.spawn(&format!(
        "exec perfmap-gen watch --no-map --interval 100ms --metrics-file m --pid {}",
        jobs.pid
    ));
    watch.wait_for("watching", 1);
    watch.pause();
    jobs.send_line();
    jobs.wait_for("done", 1);
    watch.resume();
    wait_until("they are counted", || {
        !lab.read("m").is_empty() && !lab.read("m").contains("_missed_total 0")
    });
    watch.stop("TERM");
    assert!(
        lab.read("m").contains("\nperfmap_gen_missed_total 5\n"),
        "{}",
        lab.read("m")
    );
}

#[test]
fn watch_does_not_list_the_store_again_for_each_new_process() {
    let lab = lab!("perf" "strace");
    let busy = lab.start("bash -c 'echo ready; while sleep 0.05; do :; done'");
    let watch = format!(
        "perfmap-gen watch --store s --no-map --interval 50ms --pid {}",
        busy.pid
    );
    lab.sh(&format!(
        "{watch} --once; cd s/boots/*; cp $(ls *-*.json | head -1) 5000001-1.json"
    ));
    lab.run(&format!(
        "strace -f -e trace=%file -o calls timeout 2 {watch} --metrics-file m"
    ))
    .exits(124);
    let saved = lab
        .sh("awk '/^perfmap_gen_snapshots_total/ { print $2 }' m")
        .number();
    assert!(saved >= 3, "{saved}");
    assert_eq!(lab.read("calls").matches("5000001-1.json").count(), 1);
}
