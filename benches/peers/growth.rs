//! How time and memory grow with ten times the symbols, mappings, processes or samples.

use crate::measure::{FRESH, compare};
use crate::recordings::large_recording;
use crate::support::Lab;
use crate::support::records::{header, word_at};
use std::fs::File;
use std::io::Write;

pub fn run(lab: &Lab) {
    symbols(lab);
    lab.sh("cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o small.so");
    // These two run until the end of this section.
    let few = lab.start("./hold mappings small.so 5000");
    let many = lab.start("./hold mappings small.so 50000");
    mappings(lab, few.pid, many.pid);
    processes(lab);
    samples(lab);
}

/// Writes the large recording with its data ten times over, and with no features.
fn tenfold(lab: &Lab) {
    let whole = lab.read_bytes("perf.data");
    let start = word_at(&whole, header::DATA_OFFSET);
    let size = word_at(&whole, header::DATA_SIZE);
    let mut head = whole[..start].to_vec();
    head[header::DATA_SIZE..][..8].copy_from_slice(&(10 * size as u64).to_le_bytes());
    head[header::FEATURES..][..32].fill(0);
    let mut file = File::create(lab.path("tenfold.data")).unwrap();
    file.write_all(&head).unwrap();
    for _ in 0..10 {
        file.write_all(&whole[start..start + size]).unwrap();
    }
}

/// The assembly of a function of one byte, with a C++ name.
fn function(number: u32) -> String {
    let name = format!("_ZN6engine6SolverIlE12step_{number:07}ElPKc");
    ".type F, @function; F: ret; .size F, 1\n".replace('F', &name)
}

fn symbols(lab: &Lab) {
    for count in [100_000, 1_000_000] {
        lab.write("many.s", (0..count).map(function).collect::<String>());
        lab.sh(&format!(
            "cc -shared -nostdlib -fuse-ld=lld many.s -o {count}.so"
        ));
    }
    let map = |file: &str| format!("perfmap-gen -q --binary {file} --base 0 -o out");
    compare(
        lab,
        "Growth: symbols",
        [
            ("100,000", FRESH, &map("100000.so")),
            ("1,000,000", FRESH, &map("1000000.so")),
        ],
    );
}

fn mappings(lab: &Lab, with_few: u32, with_many: u32) {
    let map = |pid: u32| format!("perfmap-gen -q --pid {pid} -o out");
    let smaps = format!("cat /proc/{with_many}/smaps > /dev/null");
    compare(
        lab,
        "Growth: mappings",
        [
            ("50,000", FRESH, &map(with_many)),
            ("5,000", FRESH, &map(with_few)),
            ("cat smaps", "", &smaps),
        ],
    );
}

fn processes(lab: &Lab) {
    let few = lab.start("./hold processes 500");
    let many = lab.start("./hold processes 5000");
    let once = |pid: u32| format!("perfmap-gen watch -q --once --no-map --pid {pid}");
    compare(
        lab,
        "Growth: processes",
        [
            ("500", FRESH, &once(few.pid)),
            ("5,000", FRESH, &once(many.pid)),
        ],
    );
    drop((few, many));
}

fn samples(lab: &Lab) {
    large_recording(lab);
    tenfold(lab);
    for command in ["inject -o out", "report --format folded -o out"] {
        let run = |file: &str| format!("perfmap-gen {command} -q --store kept -i {file}");
        compare(
            lab,
            &format!("Growth: {command}"),
            [
                ("300 MB", FRESH, &run("perf.data")),
                ("3 GB", FRESH, &run("tenfold.data")),
            ],
        );
    }
    compare(
        lab,
        "Growth: cp",
        [
            ("300 MB", FRESH, "cp perf.data out"),
            ("3 GB", FRESH, "cp tenfold.data out"),
        ],
    );
    lab.sh("rm -f tenfold.data out");
}
