//! `record`, `report` and `parity`.

use crate::lab;
use crate::support::records::{
    MAIN_THREAD, field, kind, misc, mmap_with_build_id, pipe_header, record, words,
};
use crate::support::{
    Lab, Names, as_user, deleted, has_function, parse_hex, parse_map, perfs, runscs,
};
use serde_json::Value;
use std::fs;

/// Four standard errors, in percentage points, of the difference between two measures of a 75% share. Our recording
/// has two events that sample the same work, so only half of its samples are independent.
fn sampling_error(with_ours: &Names, with_perf: &Names) -> f64 {
    let variance = 0.75 * 0.25 * (2.0 / with_ours.total() as f64 + 1.0 / with_perf.total() as f64);
    400.0 * variance.sqrt()
}

#[test]
fn stock_perf_reads_our_recording_and_both_recorders_agree() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o original");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        lab.sh("cp original job; PERF=/nowhere perfmap-gen record -e cpu-clock:u -o own.data -- sh -c 'exec 3< job; rm job; /proc/self/fd/3 1000; true'").says("0 lost");
        lab.sh(&format!("perfmap-gen record -e cpu-clock:u,task-clock:u -c 200000 -g -o attached.data -p {} --duration 1", app.pid));
        lab.names("own.data").assert_split();
        let with_ours = lab.names("attached.data");
        let with_perf = lab.profile(&app, "");
        with_ours.assert_split();
        let difference = with_ours.share("three_quarters") - with_perf.share("three_quarters");
        assert!(difference.abs() < sampling_error(&with_ours, &with_perf));
    });
    lab.run("perfmap-gen record -- sh -c 'exit 5'").exits(5);
    lab.run("perfmap-gen record -- ./nothing")
        .exits(1)
        .says("cannot run ./nothing");
    lab.sh("perfmap-gen report -i attached.data --event task-clock")
        .prints("of event 'task-clock:u'");
}

#[test]
fn ctrl_c_finishes_the_file_a_kill_leaves_a_readable_one_and_losses_are_counted() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    let start = |options: &str| {
        lab.sh("rm -f perf.data");
        let record = lab.spawn(&format!(
            "exec perfmap-gen record -e cpu-clock:u {options} -p {}",
            app.pid
        ));
        lab.sh("until [ $(stat -c %s perf.data || echo 0) -gt 20000 ]; do sleep 0.05; done");
        record
    };
    assert_eq!(start("").stop("INT"), 0);
    lab.names("perf.data").assert_split();
    assert_eq!(start("").stop("KILL"), 137);
    lab.names("perf.data").assert_unnamed();
    lab.our_names("").assert_split();
    let mut record = start("-m 1");
    lab.sh(&format!(
        "kill -STOP {0}; sleep 0.3; kill -STOP {1}; kill -CONT {0}; sleep 0.2",
        record.pid, app.pid
    ));
    // The program has stopped, so no later record brings the kernel's report of this loss.
    assert_eq!(record.stop("INT"), 0);
    assert!(record.log().contains("the kernel dropped"));
    let report = lab.sh("perfmap-gen report --json").json();
    assert!(report["lost"].as_u64().unwrap() > 100);
}

#[test]
fn an_ordinary_user_falls_back_and_a_refusal_names_the_setting() {
    let lab = lab!("root");
    let user = as_user(&lab, 4242, "");
    lab.sh("cc -O1 $F/split.c -o app");
    let paranoid: i32 = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    let record = |options: &str| {
        lab.run(&format!(
            "cd user4242; {} perfmap-gen record {options}",
            user.replace("$PWD", "$OLDPWD")
        ))
    };
    if paranoid <= 2 {
        let output = record("-g -- ../app 200").exits(0);
        assert_eq!(output.stderr.contains("user space only"), paranoid == 2);
        let event = lab
            .sh("perfmap-gen report --json -i user4242/perf.data")
            .json()["events"][0]["name"]
            .to_string();
        assert_eq!(
            output.stderr.contains("cpu-clock is used"),
            event.contains("cpu-clock")
        );
    }
    if paranoid >= 2 {
        record("-e cpu-clock:k -- true")
            .exits(1)
            .says("kernel.perf_event_paranoid")
            .says("CAP_PERFMON");
    }
}

#[test]
fn a_sandbox_by_its_sentry_and_a_container_by_its_id() {
    let lab = lab!("root" "perf" "runsc" "runc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
    for runtime in runscs().into_iter().chain(["runc".into()]) {
        let container = lab.container(&runtime, "exec /bin/app");
        let target = if runtime == "runc" {
            format!("--container {:.8} --runtime-root state", container.id)
        } else {
            format!("-p {}", container.sentry())
        };
        lab.sh(&format!(
            "perfmap-gen record -e cpu-clock:u {target} --duration 500ms"
        ));
        drop(container);
        lab.names("perf.data").assert_named(99.0).assert_split_of(
            "three_quarters",
            "one_quarter",
            90.0,
        );
        lab.our_names("")
            .assert_named(99.0)
            .assert_split_of("three_quarters", "one_quarter", 90.0);
    }
}

#[test]
fn stacks_by_frame_pointers_and_by_dwarf_with_inlined_calls_and_lines() {
    let lab = lab!("perf" "g++");
    let folded = |options: &str| lab.sh(&format!("perfmap-gen report --format folded {options}"));
    lab.sh("cc -O0 -fno-omit-frame-pointer $F/split.c -o app; perfmap-gen record -g -e cpu-clock:u -- ./app 300");
    folded("").prints(";main;caller;three_quarters ");
    let report = lab.sh("perfmap-gen report --json --sort symbol").json();
    let rows = report["events"][0]["rows"].as_array().unwrap();
    let caller = rows.iter().find(|row| row["symbol"] == "caller").unwrap();
    assert!(
        caller["children_percent"].as_f64().unwrap() > 95.0
            && caller["self_percent"].as_f64().unwrap() < 2.0,
        "{caller}"
    );
    lab.sh("perfmap-gen report --format tree")
        .prints("        caller\n")
        .prints("          three_quarters\n");
    let filtered = lab
        .sh("perfmap-gen report --no-children --symbols one_quarter --comms app --dsos app")
        .prints("one_quarter");
    assert!(!filtered.stdout.contains("three_"));

    lab.sh("g++ -O1 -g -fomit-frame-pointer $F/split.cpp -o app");
    for recorder in [
        "perfmap-gen record -e cpu-clock:u",
        "$PERF record $SAMPLING -z",
    ] {
        lab.sh(&format!(
            "{recorder} -F 999 --call-graph dwarf -o perf.data -- ./app 400"
        ));
        folded("")
            .prints("app;_start;__libc_start_main;")
            .prints(";main;engine::Solver<long>::major ");
        folded("--inline").prints(";main;engine::Solver<long>::major;inlined_step ");
        folded("--inline --lines")
            .prints(";main (split.cpp:17);engine::Solver<long>::major (split.cpp:8);inlined_step (split.cpp:5) ");
    }
    lab.sh("cp app copy; perfmap-gen record -e cpu-clock:u -F 499 --call-graph dwarf -o own.data -- sh -c 'exec 3< copy; rm copy; /proc/self/fd/3 300'");
    for perf in perfs() {
        lab.sh(&format!("{perf} script --no-inline -F ip,sym -i own.data"))
            .prints(" main\n");
    }
}

/// A recording as from an Arm machine, built record by record: `leaf` has no frame, and `middle` has no frame pointer.
#[test]
fn an_aarch64_stack_is_unwound() {
    let lab = lab!("clang" "ld.lld" "llvm-nm");
    lab.write("arm.s", ".irp name, leaf, middle, top\n.globl \\name\n.type \\name, %function\n.endr
        leaf: .cfi_startproc; nop; ret; .cfi_endproc; .size leaf, . - leaf
        middle: .cfi_startproc; sub sp, sp, 48; .cfi_def_cfa_offset 48; str x30, [sp, 32]; .cfi_offset x30, -16; bl leaf; ret; .cfi_endproc; .size middle, . - middle
        top: .cfi_startproc; .cfi_undefined x30; bl middle; ret; .cfi_endproc; .size top, . - top");
    lab.sh(&format!("clang --target=aarch64-linux-gnu -nostdlib -static -fuse-ld=lld -Wl,-e,top,--eh-frame-hdr,--build-id=0x{} arm.s -o arm", "11".repeat(20)));
    let leaf = lab.foreign_address("arm", "leaf");
    let middle = lab.foreign_address("arm", "middle");
    let top = lab.foreign_address("arm", "top");

    // The event samples x29, x30, sp and pc, and 64 bytes of the stack.
    let fields = field::IP | field::TID | field::CALLCHAIN | field::REGS_USER | field::STACK_USER;
    let register_mask = 0xf << 29;
    let attr = [
        1 | 96 << 32,
        0,
        1,
        fields,
        0,
        0,
        0,
        0,
        0,
        0,
        register_mask,
        64,
    ];
    let arch_feature = [&words(&[6])[..], &12u32.to_le_bytes(), b"aarch64\0\0\0\0\0"].concat();

    // The call chain is empty. `leaf` returns by x30, and `middle` has saved its return address at sp + 32.
    let head = words(&[leaf, MAIN_THREAD, 0]);
    let abi_and_registers = words(&[2, 0x9000, middle + 12, 0x8000, leaf]);
    let stack = words(&[64, 0, 0, 0, 0, top + 4, 0, 0, 0, 64]);

    let recording = [
        pipe_header(),
        record(kind::HEADER_ATTR, 0, words(&attr)),
        record(kind::HEADER_FEATURE, 0, arch_feature),
        mmap_with_build_id(leaf & !0xffff, 0, b"/arm\0\0\0\0"),
        record(
            kind::SAMPLE,
            misc::USER,
            [head, abi_and_registers, stack].concat(),
        ),
    ];
    lab.write("perf.data", recording.concat());
    lab.sh("perfmap-gen report --format folded --binary arm")
        .prints(";top;middle;leaf 1\n");
}

#[test]
fn hostile_names_stay_text_in_every_format() {
    let lab = lab!("go" "chromium");
    let name = "<script>document.title='pwned'</script>;a\nb\x1b[31m&\"c 12";
    let shown = name.replace('\n', "\\x0a").replace('\x1b', "\\x1b");
    lab.write("name", name);
    lab.sh("cc -O1 $F/split.c -o app; objcopy --redefine-sym three_quarters=placeholder_$(printf %052d 0) app");
    let mut bytes = lab.read_bytes("app");
    let at = bytes
        .windows(12)
        .position(|window| window == b"placeholder_")
        .unwrap();
    bytes[at..at + 64].copy_from_slice(format!("{name:\0<64}").as_bytes());
    lab.write("app", bytes);
    lab.sh("perfmap-gen record -g -e cpu-clock:u -- ./app 300");
    for format in ["table", "tree"] {
        lab.sh(&format!("perfmap-gen report --format {format}"))
            .prints(&shown);
    }
    lab.our_names("").assert_share(&shown, 60.0);
    let folded = shown.replace(';', ":").replace("c 12", "c_12");
    lab.sh("perfmap-gen report --format folded")
        .prints(&format!(";{folded} "));
    assert!(has_function(&lab.map("--binary app --base 0"), &shown));
    lab.sh("perfmap-gen report --format pprof -o cpu.pb.gz; go tool pprof -top cpu.pb.gz")
        .prints("Type: cpu")
        .prints(&shown)
        .prints("one_quarter");

    let sandbox = "$([ $(id -u) != 0 ] || echo --no-sandbox)";
    let page = lab.sh(&format!("perfmap-gen report --format flamegraph -o flame.svg
        chromium --headless {sandbox} --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
        --disable-sync --user-data-dir=$PWD/browser --virtual-time-budget=2000 --dump-dom file://$PWD/flame.svg"));
    let page = page
        .prints("&lt;script&gt;document.title")
        .prints("<title>one_quarter (")
        .stdout;
    assert!(!page.contains("parsererror"));
    assert!(!page.contains(">pwned<"));
    assert_eq!(page.matches("<script").count(), 1);
    lab.sh(
        "for i in 1 2 3; do perfmap-gen report --format json | true; done 2>&1 | cmp - /dev/null",
    );
}

/// A copy of kallsyms in upper-case hex, in which `new_address` moves each symbol. It gets the address and the rest of
/// the line.
fn moved_kallsyms(text: &str, line_end: &str, new_address: impl Fn(u64, &str) -> u64) -> String {
    let mut moved = String::new();
    for line in text.lines() {
        let (addr, rest) = line.split_once(' ').unwrap();
        let addr = new_address(parse_hex(addr), rest);
        moved += &format!("{addr:016X}\t{rest}{line_end}");
    }
    moved
}

/// The same recording, as if KASLR had put the kernel elsewhere at that boot.
fn with_kernel_moved(mut recording: Vec<u8>, kallsyms: &str) -> Vec<u8> {
    let text_line = kallsyms.lines().find(|line| line.ends_with(" _text"));
    let base = parse_hex(&text_line.unwrap()[..16]);
    let kernel = base..base + (1 << 27);
    for word in recording.chunks_exact_mut(8) {
        let value = u64::from_le_bytes(word.try_into().unwrap());
        if kernel.contains(&value) {
            word.copy_from_slice(&(value + 0x20_0000).to_le_bytes());
        }
    }
    recording
}

/// With these options our report leaves the kernel unnamed, and gives this cause.
#[track_caller]
fn assert_kernel_unknown(lab: &Lab, options: &str, cause: &str) {
    lab.sh(&format!("perfmap-gen report {options}"))
        .says(cause)
        .prints(cause);
    lab.our_names(options).assert_share("[unknown]", 80.0);
}

fn in_kernel(mut names: Names) -> Names {
    names
        .0
        .retain(|(_, library), _| library == "[kernel.kallsyms]");
    names
}

#[test]
fn kernel_frames_are_right_or_unknown() {
    let lab = lab!("root" "perf");
    lab.sh("$PERF record -q --no-bpf-event -e cpu-clock -o perf.data -- dd if=/dev/urandom of=/dev/null bs=64k count=1500 2> /dev/null; cat /proc/kallsyms > kallsyms");
    let right = lab.our_names("");
    right.assert_named(99.0);
    assert!(right.share_where(|_, library| library == "[kernel.kallsyms]") > 80.0);
    let kallsyms = lab.read("kallsyms");

    // Another boot of the same kernel, in a file that has been through Windows.
    let shifted = moved_kallsyms(&kallsyms, "\r\n\r\n", |addr, _| {
        addr.wrapping_sub(0x60_0000)
    });
    lab.write("shifted", format!("\u{feff}{}", shifted.trim_end()));
    assert_eq!(lab.our_names("--kallsyms shifted"), right);

    lab.write("zeroed", moved_kallsyms(&kallsyms, "\n", |_, _| 0));
    assert_kernel_unknown(&lab, "--kallsyms zeroed", "kptr_restrict");

    // Another build starts at the same address, but has its functions elsewhere.
    let other = moved_kallsyms(&kallsyms, "\n", |addr, rest| {
        if rest.ends_with("_text") {
            addr
        } else {
            addr.wrapping_add(0x340)
        }
    });
    lab.write("other", other);
    assert_kernel_unknown(&lab, "--kallsyms other", "another build");
    lab.sh("cc $F/split.c -o vmlinux");
    assert_kernel_unknown(&lab, "--vmlinux vmlinux", "another build");

    let rebooted = with_kernel_moved(lab.read_bytes("perf.data"), &kallsyms);
    lab.write("rebooted.data", rebooted);
    lab.sh("rm -r home");
    assert_kernel_unknown(&lab, "-i rebooted.data", "KASLR");
    assert_eq!(
        in_kernel(lab.our_names("-i rebooted.data --kallsyms kallsyms")),
        in_kernel(right)
    );
}

#[test]
fn bpf_programs_that_are_loaded_before_and_during_the_recording() {
    let lab = lab!("root" "perf");
    lab.sh("cc $F/bpf.c -o app");
    let app = lab.start("./app");
    for target in [
        format!("-p {} --duration 0.8", app.pid),
        "-- ./app 400".into(),
    ] {
        lab.sh(&format!(
            "perfmap-gen record -e cpu-clock {target}; perfmap-gen parity"
        ));
        let names = lab.our_names("");
        assert!(
            names
                .share_where(|name, _| name.starts_with("bpf_prog_") && name.ends_with("_multiply"))
                > 50.0,
            "{names:#?}"
        );
    }
}

/// Maps two pages of the kernel or of a module, which perf gives the pid -1.
fn kernel_mmap(start: u64, offset: u64, name: &str) -> Vec<u8> {
    let mut body = words(&[u32::MAX.into(), start, 0x2000, offset]);
    body.extend(format!("{name:\0<32}").bytes());
    record(kind::MMAP, misc::KERNEL, body)
}

/// A recording built record by record, since a test cannot count on loading a module.
#[test]
fn a_module_is_named_only_by_the_symbols_of_its_own_boot() {
    let lab = lab!();
    let text = 0xffff_ffff_8100_0000;
    let module = 0xffff_ffff_c000_0000;
    let fields = field::IP | field::TID;
    let recording = [
        pipe_header(),
        record(
            kind::HEADER_ATTR,
            0,
            words(&[1 | 64 << 32, 0, 1, fields, 0, 0, 0, 0]),
        ),
        kernel_mmap(text, text, "[kernel.kallsyms]_text"),
        kernel_mmap(module, 0, "/lib/modules/nf-nat.ko.xz"),
        record(
            kind::SAMPLE,
            misc::KERNEL,
            words(&[text + 0x110, MAIN_THREAD]),
        ),
        record(
            kind::SAMPLE,
            misc::KERNEL,
            words(&[module + 0x10, MAIN_THREAD]),
        ),
    ];
    lab.write("perf.data", recording.concat());
    for (shift, expected) in [(0, "translate"), (0x20_0000, "[nf_nat]")] {
        let text = text + shift;
        let start = text + 0x100;
        let end = text + 0x2000;
        lab.write(
            "kallsyms",
            format!("{text:x} T _text\n{start:x} T schedule\n{end:x} T _etext\n{module:x} t translate\t[nf_nat]\n"),
        );
        lab.sh("perfmap-gen report --format folded --kallsyms kallsyms")
            .prints(";schedule 1\n")
            .prints(&format!(";{expected} 1\n"));
    }
}

#[track_caller]
fn parity(lab: &Lab, file: &str) -> Value {
    lab.sh(&format!("perfmap-gen parity --json -i {file}"))
        .json()
}

/// The fraction of the samples for which `parity` had this outcome.
fn fraction(parity: &Value, outcome: &str) -> f64 {
    parity["counts"][outcome].as_f64().unwrap() / parity["samples"].as_f64().unwrap()
}

#[test]
fn parity_on_real_programs_plain_and_hidden() {
    let lab = lab!("root" "perf" "g++" "rustc" "go" "node");
    lab.sh("cc -O1 $F/split.c -o c; g++ -O1 $F/split.cpp -o cpp; rustc -O $F/split.rs -o rust; go build -o golang $F/split.go; cp $(command -v node) js");
    let programs = [
        "c",
        "cpp",
        "rust",
        "golang",
        "js --perf-basic-prof $F/jit.js",
    ];
    for hidden in [false, true] {
        lab.sh("mkdir -p run; cp c cpp rust golang js run");
        let running = programs.map(|program| lab.start(&format!("run/{program}")));
        lab.sh(if hidden { "rm -r run" } else { "true" });
        let pids = running
            .each_ref()
            .map(|program| program.pid.to_string())
            .join(",");
        lab.with_each_perf(|| {
            lab.sh(&format!("$PERF record -q --no-bpf-event -e cpu-clock -o perf.data -p {pids} -- sleep 1; perfmap-gen inject -o fixed.data"));
            let before = parity(&lab, "perf.data");
            let after = parity(&lab, "fixed.data");
            let usual_outcome = if hidden { "only_ours" } else { "same" };
            assert!(fraction(&before, usual_outcome) > 0.6, "{before:#}");
            assert!(fraction(&after, "same") + fraction(&after, "alias") > 0.98, "{after:#}");
            assert!(fraction(&after, "not_shown") == 0.0, "{after:#}");
        });
    }
}

#[test]
fn parity_fails_on_a_shifted_map() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    lab.sh("perfmap-gen inject --mode map --in-place; perfmap-gen parity")
        .prints("    0   0.00%  in conflict");
    // Moved down by the size of `three_quarters`, the function after it takes its place.
    let map = parse_map(&fs::read_to_string(app.map_path()).unwrap());
    let (_, shift, _) = map
        .iter()
        .find(|(.., name)| name == "three_quarters")
        .unwrap();
    let mut shifted = String::new();
    for (start, size, name) in &map {
        shifted += &format!("{:x} {size:x} {name}\n", start - shift);
    }
    fs::write(app.map_path(), shifted).unwrap();
    lab.run("perfmap-gen parity")
        .exits(3)
        .prints("we have three_quarters, perf has one_quarter");
    lab.sh("perfmap-gen parity --threshold 100%");
}
