//! Every source of symbols, through stock perf.

use crate::lab;
use crate::support::{
    Lab, Names, Running, gos, has_function, name_at, parse_hex, perfs, skip, wait_until,
};
use perfmap_gen::{Options, ProcessAddr, Symbolizer};
use std::net::TcpListener;
use std::ops::Range;

/// Builds `app`, runs it deleted, and checks what each perf calls its samples after `inject`.
#[track_caller]
fn check_names(lab: &Lab, build: &str, command: &str, options: &str, check: impl Fn(&Names)) {
    println!("{build}");
    lab.sh(&format!("rm -rf app* .debug; {build}"));
    let app = lab.start(command);
    lab.sh(&format!("rm app; perfmap-gen --pid {} {options}", app.pid));
    lab.record(app.pid, "");
    drop(app);
    lab.names("perf.data").assert_unnamed();
    lab.sh("perfmap-gen inject -i perf.data -o fixed.data");
    lab.assert_parity("fixed.data");
    for perf in perfs() {
        check(
            &lab.sh(&format!("{perf} script -G -F ip,sym,dso -i fixed.data"))
                .names(),
        );
    }
}

/// The same for a build of `split.c`, whose two functions must have their names.
#[track_caller]
fn assert_split(lab: &Lab, build: &str, options: &str) {
    check_names(lab, build, "./app", options, |names| {
        names.assert_split();
    });
}

/// Leaves DWARF as the only source of names.
const ONLY_DWARF: &str = "strip --keep-section='.debug_*' --keep-section='.zdebug_*' --keep-section=.gnu_debugaltlink app";

#[test]
fn dwarf_in_each_version_and_compression() {
    let lab = lab!("perf");
    for (version, compression) in [
        (4, "none"),
        (5, "none"),
        (5, "zlib"),
        (5, "zlib-gnu"),
        (5, "zstd"),
    ] {
        assert_split(
            &lab,
            &format!(
                "cc -O1 -gdwarf-{version} $F/split.c -o app; {ONLY_DWARF}; objcopy --compress-debug-sections={compression} app"
            ),
            "",
        );
    }
}

#[test]
fn a_cold_part_belongs_to_its_function() {
    let lab = lab!("perf");
    let build =
        format!("cc -O2 -g $F/calls.c -o app; nm app | grep has_cold_part.cold; {ONLY_DWARF}");
    check_names(&lab, &build, "./app cold", "", |names| {
        names.assert_share("has_cold_part", 98.0);
    });
}

#[test]
fn a_dwz_supplement() {
    let lab = lab!("perf" "dwz");
    for flags in ["", "--dwarf-5"] {
        assert_split(
            &lab,
            &format!(
                "cc -O1 -g $F/split.c -o app; cp app twin; dwz {flags} -m common.dwz app twin; {ONLY_DWARF}; ! grep -q three_quarters app"
            ),
            "",
        );
    }
}

#[test]
fn split_dwarf_in_objects_and_in_a_package() {
    let lab = lab!("perf" "llvm-dwp" "clang");
    for compiler in ["gcc -gdwarf-4", "gcc -gdwarf-5", "clang -gdwarf-5"] {
        let build = format!(
            "{compiler} -O1 -gsplit-dwarf -c $F/split.c -o unit.o; cc unit.o -o app; {ONLY_DWARF}"
        );
        assert_split(&lab, &build, "");
        if compiler != "gcc -gdwarf-5" {
            assert_split(
                &lab,
                &format!("{build}; llvm-dwp unit.dwo -o app.dwp; rm unit.dwo"),
                "",
            );
        }
    }
}

/// Builds a stripped `app` with a link to `app.debug`. `$BY_ID` becomes that file's path in a directory of debug files.
const SEPARATE: &str = "cc -O1 -g $FLAGS $F/split.c -o app; objcopy --only-keep-debug app app.debug; strip app
    objcopy --add-gnu-debuglink=app.debug app; BY_ID=.build-id/$(readelf -n app | sed -n 's/.*Build ID: \\(..\\)/\\1\\//p').debug";

/// The two hot functions are told apart, but have only their offsets for names.
fn assert_bounds_only(names: &Names) {
    let mut by_samples = Vec::new();
    for ((name, _), samples) in &names.0 {
        if name.starts_with("app+0x") {
            by_samples.push((samples, name));
        }
    }
    by_samples.sort();
    let (_, major) = by_samples.pop().unwrap();
    let (_, minor) = by_samples.pop().unwrap();
    names.assert_split_of(major, minor, 98.0);
}

#[test]
fn separate_debug_files_by_build_id_and_by_checked_link() {
    let lab = lab!("perf");
    assert_split(&lab, SEPARATE, "");
    assert_split(
        &lab,
        &format!("FLAGS=-Wl,--build-id=none; {SEPARATE}; mkdir .debug; mv app.debug .debug; "),
        "",
    );
    assert_split(
        &lab,
        &format!("{SEPARATE}; install -D app.debug dir/$BY_ID; rm app.debug"),
        "--debug-dir dir",
    );
    assert_split(
        &lab,
        &format!("{SEPARATE}; install -D app.debug flat/any/name; rm app.debug"),
        "--debug-dir flat",
    );
    assert_split(
        &lab,
        &format!("{SEPARATE}; install -D app.debug symfs/usr/lib/debug/$BY_ID; rm app.debug"),
        "--symfs symfs",
    );
    assert_split(
        &lab,
        "cc -O1 $F/split.c -o full; strip full -o app",
        "--binary full",
    );
    for flags in ["", "-Wl,--build-id=none"] {
        let wrong = format!(
            "FLAGS={flags}; {SEPARATE}; cc -O1 -g $FLAGS -DMAJOR=wrong_a -DMINOR=wrong_b $F/split.c -o app.debug"
        );
        check_names(&lab, &wrong, "./app", "", assert_bounds_only);
    }
}

#[test]
fn debug_files_inside_the_target_s_root_and_a_sibling_s() {
    let lab = lab!("root" "perf");
    lab.sh(&format!("FLAGS=-static; {SEPARATE}; cc $F/launch.c -o launch; install -D app root/app; install -D app bare/app; install -D app.debug root/usr/lib/debug/$BY_ID; rm app app.debug"));
    let app = lab.start("./launch root root /app");
    let bare = lab.start("./launch root bare /app");
    lab.with_each_perf(|| {
        lab.profile(&app, "").assert_split();
        lab.profile(&bare, &format!("--binary-ns {}", app.pid))
            .assert_split();
    });
}

#[test]
fn debuginfod_on_loopback_with_its_cache_and_a_time_out() {
    let lab = lab!("perf" "debuginfod" "curl");
    lab.sh(&format!(
        "{SEPARATE}; mkdir served; mv app.debug served; readelf -n app | awk '/Build ID/ {{ printf $3 }}' > id"
    ));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let server = lab.spawn(&format!("exec debuginfod -d :memory: -p {port} -F served"));
    wait_until("debuginfod has the file", || {
        lab.succeeds(&format!(
            "curl -sf -o /dev/null http://127.0.0.1:{port}/buildid/$(cat id)/debuginfo"
        ))
    });
    let app = lab.start("./app");
    let urls = format!(
        "DEBUGINFOD_TIMEOUT=1 DEBUGINFOD_URLS='http://{} http://127.0.0.1:{port}/'",
        silent.local_addr().unwrap()
    );
    let map = lab.map(&format!("--pid {}", app.pid));
    assert!(!has_function(&map, "one_quarter"));
    lab.sh(&format!("{urls} perfmap-gen --pid {}", app.pid))
        .says("is skipped: timeout");
    drop(server);
    lab.record(app.pid, "");
    lab.sh(&format!("cmp served/app.debug home/.cache/debuginfod_client/$(cat id)/debuginfo; rm -r home/.local; {urls} perfmap-gen inject -i perf.data --in-place"));
    lab.names("perf.data").assert_split();
}

#[test]
fn mini_debug_info() {
    let lab = lab!("perf" "xz");
    assert_split(
        &lab,
        "cc -O1 $F/split.c -o app; objcopy --only-keep-debug app mini; strip app; xz -f mini; objcopy --add-section .gnu_debugdata=mini.xz app",
        "",
    );
}

#[test]
fn a_stripped_function_is_one_entry_even_without_section_headers() {
    let lab = lab!("perf" "llvm-objcopy");
    check_names(
        &lab,
        "cc -O1 -s $F/split.c -o app",
        "./app",
        "",
        assert_bounds_only,
    );
    check_names(
        &lab,
        "cc -O1 $F/split.c -o app; llvm-objcopy --strip-sections app",
        "./app",
        "",
        assert_bounds_only,
    );
    assert_split(
        &lab,
        "cc -O1 -rdynamic $F/split.c -o app; llvm-objcopy --strip-sections app",
        "",
    );
    lab.sh("cc -O1 -shared -fPIC -DLIBRARY -fvisibility=hidden $F/split.c -o full; strip full -o libfoo.so");
    let addr = lab.address("full", "one_quarter");
    assert_eq!(
        name_at(&lab.map("--binary libfoo.so --base 0"), addr + 3),
        Some(&*format!("libfoo.so+{addr:#x}"))
    );
}

fn assert_go_split(names: &Names) {
    names
        .assert_named(99.0)
        .assert_split_of("main.threeQuarters", "main.oneQuarter", 90.0);
}

#[test]
fn go_stripped_pie_externally_linked_and_with_cgo() {
    let lab = lab!("perf" "go" "ld.lld");
    for go in gos() {
        for flags in ["-ldflags='-s -w'", "-buildmode=pie -ldflags='-s -w'"] {
            check_names(
                &lab,
                &format!("{go} build {flags} -o app $F/split.go"),
                "./app",
                "",
                assert_go_split,
            );
        }
        for linker in ["bfd", "lld"] {
            let build = format!("CC=gcc CGO_ENABLED=1 {go} build -buildmode=pie -ldflags='-linkmode external -extldflags -fuse-ld={linker}' -o app $F/split.go $F/cgo.go
                strip app; objcopy --rename-section .gopclntab=.merged --rename-section .data.rel.ro.gopclntab=.merged app");
            check_names(&lab, &build, "./app", "", |names| {
                names.assert_split_of("main.threeQuarters", "main.oneQuarter", 30.0);
                assert!(
                    names.share_where(|name, _| name.starts_with("app+0x")) > 30.0,
                    "{names:#?}"
                );
            });
        }
    }
}

#[test]
fn a_visible_go_binary_that_perf_cannot_read() {
    let lab = lab!("perf" "go");
    lab.sh("go build -ldflags='-s -w' -o app $F/split.go");
    let app = lab.start("./app");
    lab.with_each_perf(|| {
        lab.record(app.pid, "");
        lab.names("perf.data").assert_unnamed();
        lab.injected("")
            .assert_split_of("main.threeQuarters", "main.oneQuarter", 90.0);
    });
}

/// Profiles a deleted build of `calls.c`. `mode` says which kind of call it spends its time in.
fn profile_calls(lab: &Lab, flags: &str, mode: &str) -> Names {
    lab.sh(&format!("cc -O1 -fno-builtin {flags} $F/calls.c -o app"));
    let app = lab.start(&format!("./app {mode}"));
    lab.sh("rm app");
    lab.profile(&app, "")
}

#[test]
fn plt_stubs_ifuncs_and_the_vdso() {
    let lab = lab!("perf" "ld.lld" "mold");

    for flags in [
        "",
        "-fcf-protection -Wl,-z,ibtplt",
        "-Wl,-z,now",
        "-fuse-ld=lld",
        "-fuse-ld=mold",
        "-m32 -no-pie -fno-pie",
    ] {
        profile_calls(&lab, flags, "plt")
            .assert_named(99.0)
            .assert_share("abs@plt", 0.5);
    }
    // Position-independent 32-bit stubs find their table through a register.
    let stub = lab
        .sh("cc -m32 $F/split.c -o pie; objdump -d pie | awk '/<puts@plt>:/ { printf $1 }'")
        .stdout;
    assert_eq!(
        name_at(&lab.map("--binary pie --base 0"), parse_hex(&stub)),
        Some("puts@plt")
    );
    for flags in ["", "-static"] {
        profile_calls(&lab, flags, "ifunc")
            .assert_share("implementation", 0.5)
            .assert_share("chosen@plt", 0.5)
            .assert_absent("resolver");
    }
    lab.with_each_perf(|| {
        let names = profile_calls(&lab, "", "vdso");
        names.assert_named(99.0);
        assert!(names.share_where(|_, library| library.contains("vdso")) > 30.0);
    });
}

#[test]
fn every_linker_s_layout() {
    let lab = lab!("perf" "ld.lld" "mold" "musl-gcc");
    for flags in [
        "-fuse-ld=lld",
        "-fuse-ld=lld -no-pie",
        "-fuse-ld=mold",
        "-fuse-ld=lld -Wl,--image-base=0x7000000",
        "-Wl,-z,max-page-size=65536",
        "-fuse-ld=lld -Wl,-z,max-page-size=65536",
        "-Wl,-z,noseparate-code",
        "-m32",
    ] {
        assert_split(&lab, &format!("cc -O1 {flags} $F/split.c -o app"), "");
        assert_split(&lab, &format!("FLAGS='{flags}'; {SEPARATE}"), "");
    }
    let two_segments =
        "cc -O1 -ffunction-sections -c $F/split.c; objcopy --rename-section .text.one_quarter=.far split.o
        cc -Wl,--section-start=.far=0x900000 split.o -o app; test $(readelf -lW app | grep -c 'LOAD.*R E') = 2";
    assert_split(&lab, two_segments, "");
    assert_split(&lab, "musl-gcc -O1 $F/split.c -o app", "");
    assert_split(&lab, "musl-gcc -O1 -static $F/split.c -o app", "");
}

/// `extents.S` spends the same time in each of eight functions. This is one share in percent, within sampling error.
const AN_EIGHTH: Range<f64> = 7.0..19.0;

#[track_caller]
fn assert_an_eighth_each(names: &Names, functions: &[&str]) {
    for function in functions {
        assert!(
            AN_EIGHTH.contains(&names.share(function)),
            "{function}: {names:#?}"
        );
    }
}

#[test]
fn extents_aliases_and_short_names() {
    let lab = lab!("perf");
    let build = "cc -O1 -c $F/extents.S; sed '/^NOINLINE void caller/,/^}/c void caller(void);' $F/split.c | cc -I$F -O1 -x c - -x none extents.o -o app";

    check_names(&lab, build, "./app", "", |names| {
        assert_an_eighth_each(
            names,
            &[
                "sizeless",
                "after_sizeless",
                "sized",
                "after_sized",
                "outer",
                "inner",
                "public_name",
                "f",
            ],
        )
    });
    check_names(
        &lab,
        &format!("{build} -rdynamic -s"),
        "./app",
        "",
        |names| {
            assert_an_eighth_each(names, &["sizeless", "sized", "[unknown]", "public_name"]);
            assert!(AN_EIGHTH.contains(&names.share_where(|name, _| name.starts_with("app+0x"))));
        },
    );
    // perf's map parser drops a name of one letter, unless it is padded.
    lab.sh(build);
    let app = lab.start("./app");
    lab.sh("rm app");
    lab.with_each_perf(|| {
        lab.record(app.pid, "");
        assert_an_eighth_each(&lab.injected("--mode map"), &["f", "outer", "inner"]);
    });
}

/// A short C++ name that would be gigabytes long if demangled, since each substitution doubles the one before it.
fn name_that_explodes() -> String {
    let mut arguments = String::new();
    for level in 0..34 {
        let digit = char::from_digit(level, 36).unwrap().to_ascii_uppercase();
        arguments += &format!("S_IS{digit}_S{digit}_E");
    }
    format!("_Z1fI1AIiE{arguments}Evv")
}

#[test]
fn hostile_and_ambiguous_mangled_names() {
    let lab = lab!("perf");
    // This C++ name ends as Rust's names do, with what looks like a hash.
    let cpp = "_ZN3foo3bar17h0123456789abcdefEv";
    let bomb = name_that_explodes();
    check_names(
        &lab,
        &format!("cc -O1 -DMAJOR={cpp} -DMINOR=one_quarter $F/split.c -o app"),
        "./app",
        "",
        |names| {
            names.assert_split_of("foo::bar::h0123456789abcdef", "one_quarter", 98.0);
        },
    );
    lab.sh(&format!(
        "cc -O1 -DMAJOR={bomb} -DMINOR=one_quarter $F/split.c -o bomb"
    ));
    assert_eq!(
        name_at(
            &lab.map("--binary bomb --base 0 --demangle full"),
            lab.address("bomb", &bomb)
        ),
        Some(&*bomb)
    );
}

#[test]
fn an_aarch64_file() {
    let lab = lab!("clang" "ld.lld" "llvm-objdump");
    lab.write("arm.c", "int imported(int); static __attribute__((noinline)) int local(int x) { return imported(x) * 3; } int exported(int x) { return local(x) + 1; }");
    for flags in ["", "-mbranch-protection=standard"] {
        lab.sh(&format!(
            "clang --target=aarch64-linux-gnu -O1 {flags} -shared -fPIC -nostdlib -fuse-ld=lld arm.c -o arm.so"
        ));
        let map = lab.map("--binary arm.so --base 0xffff00000000");
        let base = 0xffff_0000_0000;
        let local = lab.foreign_address("arm.so", "local");
        assert_eq!(name_at(&map, base + local + 4), Some("local"));
        assert!(!map.iter().any(|(.., name)| name.starts_with('$')));
        let targets = lab
            .sh("llvm-objdump -d arm.so | grep -oP 'bl\\s+0x\\K[0-9a-f]+'")
            .stdout;
        let targets: Vec<_> = targets
            .lines()
            .map(|addr| name_at(&map, base + parse_hex(addr)))
            .collect();
        assert_eq!(targets, [Some("local"), Some("imported@plt")]);
    }
}

#[test]
fn bolt_output() {
    let lab = lab!("perf" "rustc");
    let bolted =
        lab.run("readelf -S $(rustc --print sysroot)/lib/librustc_driver-*.so | grep -c bolt.org");
    if bolted.status != 0 {
        return skip("it needs a rustup toolchain, whose compiler is optimized with BOLT");
    }
    lab.sh("$PERF record $SAMPLING -o perf.data -- $(rustc --print sysroot)/bin/rustc -O $F/split.rs -o app");
    let theirs = lab.names("perf.data");
    // Through a pack, so that every name comes from our own symbol files.
    lab.sh("perfmap-gen pack --symbols-only -o profile.tar; rm -r home; perfmap-gen unpack profile.tar -o ours.data");
    let in_driver = |names: &Names| {
        names
            .share_where(|name, library| library.contains("librustc_driver") && name != "[unknown]")
    };
    assert!(in_driver(&lab.names("ours.data")) >= in_driver(&theirs).max(10.0));
    assert_eq!(
        lab.sh("perfmap-gen parity --json --threshold 1").json()["counts"]["only_perf"],
        0
    );
}

#[test]
fn the_library_gives_lines_and_inlined_calls() {
    let lab = lab!("g++");
    lab.sh("g++ -O1 -g -no-pie $F/split.cpp -o app; objcopy --only-keep-debug app app.debug; cp app full; strip app");
    let app = lab.start("./app");
    let options = Options::default().debug_dir(lab.path(""));
    let symbolizer = Symbolizer::for_process(app.pid, &options).unwrap();
    drop(app);
    let addr = lab
        .sh("objdump -d full --disassemble=_ZN6engine6SolverIlE5majorEl | awk '/imul/ { printf $1 }' | tr -d :")
        .stdout;
    let frames = symbolizer.frames(ProcessAddr(parse_hex(&addr))).unwrap();
    let frames: Vec<_> = frames
        .iter()
        .map(|frame| {
            (
                &*frame.function,
                frame.file.as_ref().unwrap().ends_with("split.cpp"),
                frame.line,
                frame.inlined,
            )
        })
        .collect();
    assert_eq!(
        frames,
        [
            ("inlined_step", true, Some(5), true),
            ("engine::Solver<long>::major", true, Some(8), false)
        ]
    );
}

/// Starts a program that maps `module.o` as it is. Its first function is at the start of its code.
fn start_relocatable(lab: &Lab, flags: &str) -> Running {
    lab.sh(&format!(
        "cc -O1 -g -DOBJECT {flags} -c $F/object.c -o module.o; cc -O1 $F/object.c -o loader"
    ));
    let offset = |name| {
        format!(
            "$(objdump -dF module.o | sed -n 's/^0.* <{name}> (File Offset: \\(.*\\)):$/\\1/p')"
        )
    };
    lab.start(&format!(
        "./loader module.o {} {}",
        offset("three_quarters"),
        offset("one_quarter")
    ))
}

#[test]
fn a_relocatable_file_that_is_mapped_as_it_is() {
    let lab = lab!("root" "perf" "objdump");
    for flags in ["-ffunction-sections", ""] {
        let app = start_relocatable(&lab, flags);
        lab.sh("rm -r home");
        lab.record(app.pid, "");
        lab.our_names("").assert_split();
        lab.injected("").assert_split();

        lab.sh("rm -r module.o home");
        lab.record(app.pid, "");
        lab.names("perf.data").assert_unnamed();
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING -o fixed.data -p {} -- sleep 1",
            app.pid
        ));
        drop(app);
        lab.assert_parity("fixed.data");
        for perf in perfs() {
            let names = lab
                .sh(&format!("{perf} script -G -F ip,sym,dso -i fixed.data"))
                .names();
            names.assert_split().assert_in("three_quarters", "module.o");
        }
    }
    for perf in perfs() {
        // The first function is at address 0, which perf 6.1 expects addr2line to know nothing about.
        lab.sh(&format!(
            "timeout -s KILL 120 {perf} report --stdio --sort sym,srcline -i fixed.data"
        ))
        .prints("three_quarters");
    }
    lab.sh("$PERF annotate --stdio -i fixed.data one_quarter")
        .prints("imul");
}
