//! The map file, the places to look, and bad input.

use crate::lab;
use crate::support::{
    Lab, Running, as_user, deleted, has_function, name_at, parse_hex, parse_map, wait_until,
};
use std::fs;
use std::path::Path;

#[test]
fn functions_are_where_the_process_has_them() {
    let lab = lab!();
    for flags in ["-pie", "-no-pie", "-static"] {
        let app = deleted(&lab, flags);
        lab.sh(&format!("cp /proc/{}/exe copy", app.pid));
        let maps = fs::read_to_string(format!("/proc/{}/maps", app.pid)).unwrap();
        let bias = if flags == "-pie" {
            parse_hex(maps.split('-').next().unwrap())
        } else {
            0
        };
        let map = lab.map(&format!("--pid {}", app.pid));
        let addr = bias + lab.address("copy", "one_quarter");
        assert!(
            map.iter()
                .any(|(start, _, name)| *start == addr && name == "one_quarter")
        );
        assert!(has_function(&map, "puts"));
        assert_eq!(
            name_at(&lab.map(&format!("--binary copy --base {bias:#x}")), addr),
            Some("one_quarter")
        );
    }
}

#[test]
fn cpp_is_shown_as_perf_shows_it_and_rust_without_hashes() {
    let lab = lab!("perf" "g++" "rustc");
    lab.sh("g++ -O1 $F/split.cpp -o cpp; rustc -O $F/split.rs -o legacy; rustc -O -C symbol-mangling-version=v0 $F/split.rs -o v0");
    let app = lab.start("./cpp");
    lab.record(app.pid, "");
    lab.names("perf.data").assert_split_of(
        "engine::Solver<long>::major",
        "engine::Solver<long>::minor",
        98.0,
    );
    let has = |file: &str, style: &str, function: &str| {
        let map = lab.map(&format!("--binary {file} --base 0 {style}"));
        has_function(&map, function)
    };
    assert!(has("cpp", "", "engine::Solver<long>::minor"));
    assert!(has(
        "cpp",
        "--demangle full",
        "engine::Solver<long>::minor(long, char const*)"
    ));
    assert!(has(
        "cpp",
        "--demangle none",
        "_ZN6engine6SolverIlE5minorElPKc"
    ));
    assert!(has("legacy", "", "split::three_quarters") && has("v0", "", "split::three_quarters"));
}

#[test]
fn the_map_is_private_and_never_written_through_a_symlink() {
    let lab = lab!("root");
    let app = deleted(&lab, "");
    let map = app.map_path();
    let run = format!("perfmap-gen --pid {}", app.pid);
    lab.sh(&format!(
        "echo precious > victim; ln -s $PWD/victim {map}; {run}; stat -c '%F %a %u' {map}"
    ))
    .prints("regular file 600 0");
    assert_eq!(lab.read("victim"), "precious\n");
    lab.sh(&format!(
        "{run} --map-mode 644 --map-owner nobody:7; stat -c '%a %U %g' {map}"
    ))
    .prints("644 nobody 7");
    lab.sh("stat -c %a home/.local/state/perfmap-gen")
        .prints("700");
}

#[test]
fn a_stale_map_is_replaced_and_a_jit_s_is_left() {
    let lab = lab!();
    let app = deleted(&lab, "");
    let map = app.map_path();
    let run = format!("perfmap-gen --pid {}", app.pid);
    let text = lab
        .sh(&format!(
            "echo '1000 10 earlier_owner' > {map}; touch -d '1 hour ago' {map}; {run}; cat {map}"
        ))
        .stdout;
    assert!(has_function(&parse_map(&text), "one_quarter"));
    assert!(!text.contains("earlier_owner"));
    lab.sh(&format!("{run} --demangle none")).says("wrote");
    // A JIT that starts later opens the file that we wrote.
    for write in [">>", ">"] {
        lab.sh(&format!(
            "echo '1000 10 jitted' {write} {map}; cp {map} before; {run}; cmp {map} before"
        ))
        .says("it is left as it is");
    }
}

#[test]
fn a_thread_id_stands_for_its_process_even_after_the_main_thread_has_exited() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o libhot.so; cc $F/launch.c -o launch");
    let app = lab.start("./launch thread ./libhot.so");
    app.wait_for_main_thread_to_exit();
    let tid = lab
        .sh(&format!("ls /proc/{0}/task | grep -vx {0}", app.pid))
        .stdout;
    for id in [tid.trim(), &app.pid.to_string()] {
        lab.sh(&format!(
            "rm -f {0}; perfmap-gen --pid {id}; grep ' three_quarters' {0}",
            app.map_path()
        ));
    }
    // perf itself finds no mappings in such a process.
    lab.with_each_perf(|| {
        lab.sh(&format!("perfmap-gen --pid {}", app.pid));
        lab.record(app.pid, "");
        lab.names("perf.data").assert_unnamed();
        lab.injected("")
            .assert_split()
            .assert_in("one_quarter", "/libhot.so");
    });
    lab.sh(&format!(
        "perfmap-gen record -e cpu-clock:u -p {} --duration 0.8",
        app.pid
    ));
    lab.names("perf.data").assert_split();
}

/// Starts a process of `user` that has opened a copy of `good.so`, and deletes that copy.
fn start_with_deleted_library(lab: &Lab, user: &str, redirection: &str) -> Running {
    lab.sh("cp good.so libhot.so");
    let app = lab.start(&format!(
        "{user} ./launch library ./libhot.so {redirection}"
    ));
    lab.sh("rm libhot.so");
    app
}

fn build_id(lab: &Lab, file: &str) -> String {
    let command = format!("readelf -n {file} | awk '/Build ID/ {{ printf $3 }}'");
    lab.sh(&command).stdout
}

#[test]
fn an_ordinary_user_reaches_each_place_without_map_files() {
    let lab = lab!("root" "perf");
    let user = as_user(&lab, 4242, "");
    lab.sh("cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o good.so; cc $F/launch.c -o launch; cc -O1 $F/split.c -o app
        cc -O1 -shared -fPIC -DLIBRARY -DMAJOR=wrong_a -DMINOR=wrong_b $F/split.c -o wrong.so
        mkdir -p sibling/opt/deep symfs$PWD; cp good.so sibling/opt/deep/other-name.so; cp wrong.so sibling/opt; cp good.so symfs$PWD/libhot.so
        cc -static $F/split.c -o sibling/idle");
    let app = lab.start(&format!("{user} ./app"));
    lab.sh(&format!("rm app; {user} perfmap-gen --pid {}", app.pid))
        .says("app: found in exe, verified by inode")
        .says("libc.so.6: found in its own root");

    let holder = start_with_deleted_library(&lab, &user, "7< libhot.so");
    lab.sh(&format!("{user} perfmap-gen --pid {}", holder.pid))
        .says("found in descriptor 7");
    drop((app, holder));

    let app = start_with_deleted_library(&lab, &user, "");
    let sibling = lab.start(&format!("{user} unshare -Ur ./launch root sibling /idle"));
    let map = |options: &str| {
        lab.run(&format!(
            "{user} perfmap-gen --strict --no-save -o - --pid {} {options}",
            app.pid
        ))
    };
    lab.sh("cp wrong.so libhot.so");
    let output = map("").exits(3).says("only a different file was found");
    assert!(!output.stdout.contains("wrong_"));
    let ns = format!("--binary-ns {}", sibling.pid);
    for options in [
        format!("{ns}:/opt/deep/other-name.so"),
        format!("{ns}:/opt"),
        ns.clone(),
        "--binary good.so".into(),
        "--symfs symfs".into(),
    ] {
        map(&options)
            .exits(0)
            .prints(" three_quarters\n")
            .says("verified by build ID");
    }

    lab.sh("mv wrong.so sibling/libhot.so");
    let error = map(&format!("{ns}:/libhot.so")).exits(1).says(&format!(
        "/libhot.so in the mount namespace of pid {} is not a binary that pid {}",
        sibling.pid, app.pid
    ));
    let error = error
        .says(&format!(
            "running:   build ID {}",
            build_id(&lab, "good.so")
        ))
        .says(&format!(
            "candidate: build ID {}",
            build_id(&lab, "libhot.so")
        ));
    assert!(error.stdout.is_empty());
    lab.sh("cp good.so libhot.so");
    map("").exits(0).prints(" three_quarters\n");
}

#[test]
fn the_host_s_file_is_a_last_resort_that_is_verified_and_said_aloud() {
    let lab = lab!("root");
    let user = as_user(&lab, 4242, "");
    lab.sh("cc -O1 $F/split.c -o app");
    let app = lab.start(&format!("{user} EMPTY_NAMESPACE=1 unshare -Ur ./app"));
    let output = lab
        .sh(&format!(
            "{user} perfmap-gen --no-save -o - --pid {}",
            app.pid
        ))
        .prints(" puts\n");
    output.says("libc.so.6: using the host's file at that path, verified by");
}

fn is_zombie(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z"))
}

#[test]
fn a_process_that_cannot_be_mapped_gets_one_clear_message() {
    let lab = lab!("root");
    lab.run("perfmap-gen --pid 4194303")
        .exits(1)
        .says("no process has pid 4194303");
    let parent = lab.spawn("sleep 0.2 & exec sleep 60");
    wait_until("there is a zombie", || {
        parent.family().into_iter().any(is_zombie)
    });
    lab.run(&format!("perfmap-gen --pid {}", parent.family()[0]))
        .exits(1)
        .says("is a zombie");
    if fs::read_to_string("/proc/2/comm").is_ok_and(|comm| comm == "kthreadd\n") {
        lab.run("perfmap-gen --pid 2")
            .exits(1)
            .says("is a kernel thread");
    }
    lab.run(&format!(
        "{} perfmap-gen --pid {}",
        as_user(&lab, 4242, ""),
        parent.pid
    ))
    .exits(1)
    .says("CAP_SYS_PTRACE");
    assert!(!Path::new(&parent.map_path()).exists());
    for usage in [
        "--pid x",
        "--no-save",
        "--base 0",
        "inject -i perf.data",
        "watch",
        "record",
        "--pid 1 gc",
    ] {
        lab.run(&format!("perfmap-gen {usage}")).exits(2);
    }
}

#[test]
fn a_process_that_exits_midway_leaves_a_whole_map_or_none() {
    let lab = lab!();
    lab.sh("cc -O1 $F/split.c -o app");
    for ms in 1..25 {
        let output = lab.run(&format!(
            "rm -f map out; ./app {ms} > out & until [ -s out ]; do :; done; perfmap-gen --no-save --pid $! -o map"
        ));
        let map = lab.read("map");
        if output.status == 0 {
            assert!(
                map.contains(" three_quarters\n") && map.contains(" puts\n"),
                "{}",
                output.stderr
            );
        } else {
            assert!(map.is_empty());
            assert_eq!(output.exits(1).stderr.matches("error:").count(), 1);
        }
    }
}

#[test]
fn a_file_of_the_wrong_kind_is_named_and_left_intact() {
    let lab = lab!();
    lab.sh("seq 1000 > text; cp text original; touch empty");
    lab.run("perfmap-gen --binary text --base 0 -o map")
        .exits(1)
        .says("text: not an ELF file");
    lab.run("perfmap-gen inject -i text --in-place")
        .exits(1)
        .says("text: it is not a perf.data file");
    lab.run("perfmap-gen inject -i empty -o out")
        .exits(1)
        .says("it is empty");
    lab.run("perfmap-gen report")
        .exits(1)
        .says("perf.data: No such file");
    lab.run("perfmap-gen unpack text -o out")
        .exits(1)
        .says("not a tar file");
    for command in ["--binary app --base 0", "unpack app", "report -i app"] {
        lab.run(&format!("cp /bin/true app; perfmap-gen {command} -o ./app"))
            .exits(2)
            .says("would replace");
    }
    lab.sh("cmp text original; test ! -e map; test ! -e out");
}

#[test]
fn map_files_to_merge_are_read_as_people_save_them() {
    let lab = lab!();
    lab.write("anonymous.c", "#include <sys/mman.h>\n__attribute__((constructor)) void f(void) { mmap((void *)0xab0000, 4096, 7, 0x32, -1, 0); }");
    lab.sh("cc -O1 $F/split.c anonymous.c -o app");
    let app = lab.start("./app");
    for text in [
        "ab0000 1f first one\nab0020 a second\n",
        "\u{feff}0xAB0000\t0X1F\tfirst one \r\n\r\n  00ab0020  0A  second",
        "ab0020 a stale\nab0020 a second\nab0000 1f first one\n",
    ] {
        lab.write("a:b.map", text);
        let map = lab.map(&format!("--pid {} --merge ./a:b.map", app.pid));
        assert_eq!(
            map[..2],
            [
                (0xab0000, 0x1f, "first one".into()),
                (0xab0020, 0xa, "second".into())
            ],
            "{text:?}"
        );
    }
    lab.run(&format!(
        "perfmap-gen --pid {} --merge anonymous.c",
        app.pid
    ))
    .exits(1)
    .says("no line of the form START SIZE name");
}
