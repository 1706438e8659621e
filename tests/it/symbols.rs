//! Every source of symbols, through stock perf.

use crate::lab;
use crate::support::{Lab, Names, gos, name_at, skip, wait_until};

/// Builds `app`, runs it deleted, and checks what each perf calls its samples after `inject`.
#[track_caller]
fn named(lab: &Lab, build: &str, command: &str, options: &str, check: impl Fn(&Names)) {
    println!("{build}");
    lab.sh(&format!("rm -rf app* .debug; {build}"));
    let app = lab.start(command);
    lab.sh(&format!("rm app; perfmap-gen --pid {} {options}", app.pid));
    lab.record(app.pid, "");
    drop(app);
    lab.names("perf.data").assert_unnamed();
    lab.sh("perfmap-gen inject -i perf.data -o fixed.data");
    lab.assert_parity("fixed.data");
    for perf in crate::support::perfs() {
        check(&Names::parse(&lab.sh(&format!("{perf} script -G -F ip,sym,dso -i fixed.data")).stdout));
    }
}

#[track_caller]
fn split(lab: &Lab, build: &str, options: &str) {
    named(lab, build, "./app", options, |names| _ = names.assert_split());
}

/// Leaves DWARF as the only source of names.
const ONLY_DWARF: &str =
    "strip --keep-section='.debug_*' --keep-section='.zdebug_*' --keep-section=.gnu_debugaltlink app";

#[test]
fn dwarf_in_each_version_and_compression() {
    let lab = lab!("perf");
    for (version, compression) in [(4, "none"), (5, "none"), (5, "zlib"), (5, "zlib-gnu"), (5, "zstd")] {
        split(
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
    let build = format!("cc -O2 -g $F/calls.c -o app; nm app | grep has_cold_part.cold; {ONLY_DWARF}");
    named(&lab, &build, "./app cold", "", |names| _ = names.assert_share("has_cold_part", 98.0));
}

#[test]
fn a_dwz_supplement() {
    let lab = lab!("perf" "dwz");
    for flags in ["", "--dwarf-5"] {
        split(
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
        let build = format!("{compiler} -O1 -gsplit-dwarf -c $F/split.c -o unit.o; cc unit.o -o app; {ONLY_DWARF}");
        split(&lab, &build, "");
        if compiler != "gcc -gdwarf-5" {
            split(&lab, &format!("{build}; llvm-dwp unit.dwo -o app.dwp; rm unit.dwo"), "");
        }
    }
}

const SEPARATE: &str = "cc -O1 -g $FLAGS $F/split.c -o app; objcopy --only-keep-debug app app.debug; strip app
    objcopy --add-gnu-debuglink=app.debug app; BY_ID=.build-id/$(readelf -n app | sed -n 's/.*Build ID: \\(..\\)/\\1\\//p').debug";

fn is_bounds_only(names: &Names) {
    let mut shares: Vec<_> = names
        .0
        .iter()
        .filter(|((name, _), _)| name.starts_with("app+0x"))
        .map(|((name, _), count)| (*count, name))
        .collect();
    shares.sort();
    names.assert_split_of(shares.pop().unwrap().1, shares.pop().unwrap().1, 98.0);
}

#[test]
fn separate_debug_files_by_build_id_and_by_checked_link() {
    let lab = lab!("perf");
    split(&lab, SEPARATE, "");
    split(&lab, &format!("FLAGS=-Wl,--build-id=none; {SEPARATE}; mkdir .debug; mv app.debug .debug; "), "");
    split(&lab, &format!("{SEPARATE}; install -D app.debug dir/$BY_ID; rm app.debug"), "--debug-dir dir");
    split(&lab, &format!("{SEPARATE}; install -D app.debug flat/any/name; rm app.debug"), "--debug-dir flat");
    split(&lab, &format!("{SEPARATE}; install -D app.debug symfs/usr/lib/debug/$BY_ID; rm app.debug"), "--symfs symfs");
    split(&lab, "cc -O1 $F/split.c -o full; strip full -o app", "--binary full");
    for flags in ["", "-Wl,--build-id=none"] {
        let wrong = format!(
            "FLAGS={flags}; {SEPARATE}; cc -O1 -g $FLAGS -DMAJOR=wrong_a -DMINOR=wrong_b $F/split.c -o app.debug"
        );
        named(&lab, &wrong, "./app", "", is_bounds_only);
    }
}

#[test]
fn debug_files_inside_the_target_s_root_and_a_sibling_s() {
    let lab = lab!("root" "perf");
    lab.sh(&format!("FLAGS=-static; {SEPARATE}; cc $F/launch.c -o launch; install -D app root/app; install -D app bare/app; install -D app.debug root/usr/lib/debug/$BY_ID; rm app app.debug"));
    let (app, bare) = (lab.start("./launch root root /app"), lab.start("./launch root bare /app"));
    lab.with_each_perf(|| {
        lab.profile(&app, "").assert_split();
        lab.profile(&bare, &format!("--binary-ns {}", app.pid)).assert_split();
    });
}

#[test]
fn debuginfod_on_loopback_with_its_cache_and_a_time_out() {
    let lab = lab!("perf" "debuginfod" "curl");
    lab.sh(&format!(
        "{SEPARATE}; mkdir served; mv app.debug served; readelf -n app | awk '/Build ID/ {{ printf $3 }}' > id"
    ));
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let server = lab.spawn(&format!("exec debuginfod -d :memory: -p {port} -F served"));
    wait_until("debuginfod has the file", || {
        lab.run(&format!("curl -sf -o /dev/null http://127.0.0.1:{port}/buildid/$(cat id)/debuginfo")).status == 0
    });
    let app = lab.start("./app");
    let urls = format!(
        "DEBUGINFOD_TIMEOUT=1 DEBUGINFOD_URLS='http://{} http://127.0.0.1:{port}/'",
        silent.local_addr().unwrap()
    );
    assert!(!lab.map(&format!("--pid {}", app.pid)).iter().any(|(.., name)| name == "one_quarter"));
    lab.sh(&format!("{urls} perfmap-gen --pid {}", app.pid)).says("is skipped: timeout");
    drop(server);
    lab.record(app.pid, "");
    lab.sh(&format!("cmp served/app.debug home/.cache/debuginfod_client/$(cat id)/debuginfo; rm -r home/.local; {urls} perfmap-gen inject -i perf.data --in-place"));
    lab.names("perf.data").assert_split();
}

#[test]
fn mini_debug_info() {
    let lab = lab!("perf" "xz");
    split(
        &lab,
        "cc -O1 $F/split.c -o app; objcopy --only-keep-debug app mini; strip app; xz -f mini; objcopy --add-section .gnu_debugdata=mini.xz app",
        "",
    );
}

#[test]
fn a_stripped_function_is_one_entry_even_without_section_headers() {
    let lab = lab!("perf" "llvm-objcopy");
    named(&lab, "cc -O1 -s $F/split.c -o app", "./app", "", is_bounds_only);
    named(&lab, "cc -O1 $F/split.c -o app; llvm-objcopy --strip-sections app", "./app", "", is_bounds_only);
    split(&lab, "cc -O1 -rdynamic $F/split.c -o app; llvm-objcopy --strip-sections app", "");
    lab.sh("cc -O1 -shared -fPIC -DLIBRARY -fvisibility=hidden $F/split.c -o full; strip full -o libfoo.so");
    let addr = lab.address("full", "one_quarter");
    assert_eq!(name_at(&lab.map("--binary libfoo.so --base 0"), addr + 3), Some(&*format!("libfoo.so+{addr:#x}")));
}

#[test]
fn go_stripped_pie_externally_linked_and_with_cgo() {
    let lab = lab!("perf" "go" "ld.lld");
    for go in gos() {
        let is_split =
            |names: &Names| _ = names.assert_named(99.0).assert_split_of("main.threeQuarters", "main.oneQuarter", 90.0);
        for flags in ["-ldflags='-s -w'", "-buildmode=pie -ldflags='-s -w'"] {
            named(&lab, &format!("{go} build {flags} -o app $F/split.go"), "./app", "", is_split);
        }
        for linker in ["bfd", "lld"] {
            let build = format!("CC=gcc CGO_ENABLED=1 {go} build -buildmode=pie -ldflags='-linkmode external -extldflags -fuse-ld={linker}' -o app $F/split.go $F/cgo.go
                strip app; objcopy --rename-section .gopclntab=.merged --rename-section .data.rel.ro.gopclntab=.merged app");
            named(&lab, &build, "./app", "", |names| {
                names.assert_split_of("main.threeQuarters", "main.oneQuarter", 30.0);
                assert!(names.share_where(|name, _| name.starts_with("app+0x")) > 30.0, "{names:#?}");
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
        lab.injected("").assert_split_of("main.threeQuarters", "main.oneQuarter", 90.0);
    });
}

#[test]
fn plt_stubs_ifuncs_and_the_vdso() {
    let lab = lab!("perf" "ld.lld" "mold");
    let hot = |flags: &str, mode: &str| {
        lab.sh(&format!("cc -O1 -fno-builtin {flags} $F/calls.c -o app"));
        let app = lab.start(&format!("./app {mode}"));
        lab.sh("rm app");
        lab.profile(&app, "")
    };
    for flags in
        ["", "-fcf-protection -Wl,-z,ibtplt", "-Wl,-z,now", "-fuse-ld=lld", "-fuse-ld=mold", "-m32 -no-pie -fno-pie"]
    {
        hot(flags, "plt").assert_named(99.0).assert_share("abs@plt", 0.5);
    }
    // Position-independent 32-bit stubs find their table through a register.
    let stub = lab.sh("cc -m32 $F/split.c -o pie; objdump -d pie | awk '/<puts@plt>:/ { printf $1 }'").stdout;
    assert_eq!(name_at(&lab.map("--binary pie --base 0"), u64::from_str_radix(&stub, 16).unwrap()), Some("puts@plt"));
    for flags in ["", "-static"] {
        hot(flags, "ifunc")
            .assert_share("implementation", 0.5)
            .assert_share("chosen@plt", 0.5)
            .assert_absent("resolver");
    }
    lab.with_each_perf(|| {
        assert!(hot("", "vdso").assert_named(99.0).share_where(|_, library| library.contains("vdso")) > 30.0)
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
        split(&lab, &format!("cc -O1 {flags} $F/split.c -o app"), "");
        split(&lab, &format!("FLAGS='{flags}'; {SEPARATE}"), "");
    }
    let two_segments =
        "cc -O1 -ffunction-sections -c $F/split.c; objcopy --rename-section .text.one_quarter=.far split.o
        cc -Wl,--section-start=.far=0x900000 split.o -o app; test $(readelf -lW app | grep -c 'LOAD.*R E') = 2";
    split(&lab, two_segments, "");
    split(&lab, "musl-gcc -O1 $F/split.c -o app", "");
    split(&lab, "musl-gcc -O1 -static $F/split.c -o app", "");
}

#[test]
fn extents_aliases_and_short_names() {
    let lab = lab!("perf");
    let build = "cc -O1 -c $F/extents.S; sed '/^NOINLINE void caller/,/^}/c void caller(void);' $F/split.c | cc -I$F -O1 -x c - -x none extents.o -o app";
    let check = |names: &Names, functions: &[&str]| {
        functions
            .iter()
            .for_each(|function| assert!((7.0..19.0).contains(&names.share(function)), "{function}: {names:#?}"));
    };
    named(&lab, build, "./app", "", |names| {
        check(names, &["sizeless", "after_sizeless", "sized", "after_sized", "outer", "inner", "public_name", "f"])
    });
    named(&lab, &format!("{build} -rdynamic -s"), "./app", "", |names| {
        check(names, &["sizeless", "sized", "[unknown]", "public_name"]);
        assert!((7.0..19.0).contains(&names.share_where(|name, _| name.starts_with("app+0x"))));
    });
    // perf's map parser drops a name of one letter, unless it is padded.
    lab.sh(build);
    let app = lab.start("./app");
    lab.sh("rm app");
    lab.with_each_perf(|| {
        lab.record(app.pid, "");
        check(&lab.injected("--mode map"), &["f", "outer", "inner"]);
    });
}

#[test]
fn hostile_and_ambiguous_mangled_names() {
    let lab = lab!("perf");
    // Each substitution doubles the one before it.
    let bomb: String = (0..34)
        .map(|level| format!("S_IS{0}_S{0}_E", char::from_digit(level, 36).unwrap().to_ascii_uppercase()))
        .collect();
    let (cpp, bomb) = ("_ZN3foo3bar17h0123456789abcdefEv", format!("_Z1fI1AIiE{bomb}Evv"));
    named(&lab, &format!("cc -O1 -DMAJOR={cpp} -DMINOR=one_quarter $F/split.c -o app"), "./app", "", |names| {
        names.assert_split_of("foo::bar::h0123456789abcdef", "one_quarter", 98.0);
    });
    lab.sh(&format!("cc -O1 -DMAJOR={bomb} -DMINOR=one_quarter $F/split.c -o bomb"));
    assert_eq!(name_at(&lab.map("--binary bomb --base 0 --demangle full"), lab.address("bomb", &bomb)), Some(&*bomb));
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
        let address = |symbol| {
            u64::from_str_radix(
                &lab.sh(&format!("llvm-nm arm.so | grep ' {symbol}$' | cut -c1-16 | tr -d '\\n'")).stdout,
                16,
            )
            .unwrap()
        };
        assert_eq!(name_at(&map, 0xffff_0000_0000 + address("local") + 4), Some("local"));
        assert!(!map.iter().any(|(.., name)| name.starts_with('$')));
        let targets = lab.sh("llvm-objdump -d arm.so | grep -oP 'bl\\s+0x\\K[0-9a-f]+'").stdout;
        let targets: Vec<_> = targets
            .lines()
            .map(|addr| name_at(&map, 0xffff_0000_0000 + u64::from_str_radix(addr, 16).unwrap()))
            .collect();
        assert_eq!(targets, [Some("local"), Some("imported@plt")]);
    }
}

#[test]
fn bolt_output() {
    let lab = lab!("perf" "rustc");
    let bolted = lab.run("readelf -S $(rustc --print sysroot)/lib/librustc_driver-*.so | grep -c bolt.org");
    if bolted.status != 0 {
        return skip("it needs a rustup toolchain, whose compiler is optimized with BOLT");
    }
    lab.sh("$PERF record $SAMPLING -o perf.data -- $(rustc --print sysroot)/bin/rustc -O $F/split.rs -o app");
    let theirs = lab.names("perf.data");
    // Through a pack, so that every name comes from our own symbol files.
    lab.sh("perfmap-gen pack --symbols-only -o profile.tar; rm -r home; perfmap-gen unpack profile.tar -o ours.data");
    let in_driver =
        |names: &Names| names.share_where(|name, library| library.contains("librustc_driver") && name != "[unknown]");
    assert!(in_driver(&lab.names("ours.data")) >= in_driver(&theirs).max(10.0));
    assert_eq!(lab.sh("perfmap-gen parity --json --threshold 1").json()["counts"]["only_perf"], 0);
}

#[test]
fn the_library_gives_lines_and_inlined_calls() {
    let lab = lab!("g++");
    lab.sh("g++ -O1 -g -no-pie $F/split.cpp -o app; objcopy --only-keep-debug app app.debug; cp app full; strip app");
    let app = lab.start("./app");
    let options = perfmap_gen::Options::default().debug_dir(lab.path(""));
    let symbolizer = perfmap_gen::Symbolizer::for_process(app.pid, &options).unwrap();
    drop(app);
    let addr = lab
        .sh("objdump -d full --disassemble=_ZN6engine6SolverIlE5majorEl | awk '/imul/ { printf $1 }' | tr -d :")
        .stdout;
    let frames = symbolizer.frames(perfmap_gen::ProcessAddr(u64::from_str_radix(&addr, 16).unwrap())).unwrap();
    let frames: Vec<_> = frames
        .iter()
        .map(|frame| (&*frame.function, frame.file.as_ref().unwrap().ends_with("split.cpp"), frame.line, frame.inlined))
        .collect();
    assert_eq!(frames, [("inlined_step", true, Some(5), true), ("engine::Solver<long>::major", true, Some(8), false)]);
}
