//! The map of a large binary, against the nm tools, and the map of a process that has it loaded.

use crate::measure::{FRESH, compare};
use crate::support::{Lab, Running};

pub fn run(lab: &Lab) {
    let node = lab.sh("realpath $(command -v node) | tr -d '\\n'").stdout;
    for (name, file) in [
        ("libLLVM", toolchain_library(lab, "libLLVM.so.*")),
        (
            "librustc_driver",
            toolchain_library(lab, "librustc_driver-*.so"),
        ),
        ("node", node),
    ] {
        compare_maps(lab, name, &file);
    }
}

fn toolchain_library(lab: &Lab, pattern: &str) -> String {
    let command = format!("ls $(rustc --print sysroot)/lib/{pattern} | tr -d '\\n'");
    lab.sh(&command).stdout
}

/// Starts an idle process that has this binary loaded.
fn start_holder(lab: &Lab, name: &str, file: &str) -> Running {
    match name {
        "node" => lab.start("node -e 'console.log(\"ready\"); setTimeout(() => {}, 1e6)'"),
        _ => lab.start(&format!("env LD_PRELOAD={file} ./hold idle")),
    }
}

fn compare_maps(lab: &Lab, name: &str, file: &str) {
    let first = start_holder(lab, name, file);
    let second = start_holder(lab, name, file);
    let ours = |options: &str| format!("perfmap-gen -q {options} -o out");
    let alone = ours(&format!("--binary {file} --base 0"));
    let of_first = ours(&format!("--pid {}", first.pid));
    compare(
        lab,
        &format!("Map of {name}"),
        [
            ("perfmap-gen --binary", FRESH, &alone),
            (
                "perfmap-gen --binary --demangle full",
                FRESH,
                &format!("{alone} --demangle full"),
            ),
            (
                "eu-nm -B -S -C",
                FRESH,
                &format!("eu-nm -B -S -C {file} > out"),
            ),
            ("nm -S -C", FRESH, &format!("nm -S -C {file} > out")),
            (
                "llvm-nm -S -C",
                FRESH,
                &format!("llvm-nm -S -C {file} > out"),
            ),
            (
                "cp of our output",
                &format!("{alone}; mv out map"),
                "cp map out",
            ),
        ],
    );
    compare(
        lab,
        &format!("Map of a process with {name}, all of its libraries included"),
        [
            ("perfmap-gen --pid, with an empty store", FRESH, &of_first),
            (
                "a second process with the same binaries",
                "rm out",
                &ours(&format!("--pid {}", second.pid)),
            ),
            ("an unchanged rerun", &of_first, &of_first),
            (
                "perfmap-gen --pid --no-save",
                FRESH,
                &format!("{of_first} --no-save"),
            ),
        ],
    );
}
