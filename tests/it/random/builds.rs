//! The programs and libraries that all seeds share.

use super::setup::{BuildIds, Setup, pick};
use crate::support::Lab;
use fastrand::Rng;
use std::fs;
use std::ops::Range;

/// Each build has this many functions, and the JIT has this many pages.
pub const FUNCTIONS: u32 = 3;

/// The numbers in the functions' names. A page has room for 256 loops, and the builds take the lower numbers.
pub const JIT_NUMBERS: Range<u32> = 64..256;

const LIBRARIES: Range<u32> = 0..6;
const PROGRAMS: Range<u32> = 6..9;

/// Fills the directory `builds`, and makes `change-files`, a copy of the workload that is never recorded.
pub fn compile(lab: &Lab) {
    lab.sh("mkdir builds; cc -O1 -fPIE -c $F/random.c -o steps.o; cc steps.o -o change-files");
    for number in LIBRARIES.start..PROGRAMS.end {
        let first = number * FUNCTIONS;
        lab.sh(&format!("cc -c -DFIRST={first} $F/random.c -o {number}.o"));
    }
    lab.sh("cc -shared 0.o -o lib0.so");

    // The address of a fixed program is far from that of gVisor's sentry, whose samples are in the recording too.
    let program = "steps.o -rdynamic -Wl,-rpath,.,--no-as-needed -L. -l0";
    let fixed = format!("{program} -no-pie -Wl,-Ttext-segment=0x20000000");
    link(lab, "library", LIBRARIES, "-shared", "aa");
    link(lab, "pie", PROGRAMS, &format!("{program} -pie"), "bb");
    link(lab, "fixed", PROGRAMS, &fixed, "cc");
}

fn link(lab: &Lab, kind: &str, numbers: Range<u32>, flags: &str, shared_byte: &str) {
    let shared_id = format!("0x{}", shared_byte.repeat(20));
    let styles = [
        (BuildIds::Unique, "sha1"),
        (BuildIds::Missing, "none"),
        (BuildIds::Shared, &shared_id),
    ];
    for number in numbers {
        for (ids, style) in styles {
            lab.sh(&format!(
                "cc {number}.o {flags} -Wl,--build-id={style} -o linked"
            ));
            // The workload inverts the bits again, and says why.
            let mut bytes = fs::read(lab.path("linked")).unwrap();
            for byte in &mut bytes {
                *byte = !*byte;
            }
            lab.write(&format!("builds/{kind}-{number}-{ids:?}"), bytes);
        }
    }
}

/// The name of a build that can be put at this path.
pub fn choose(path: &str, setup: &Setup, rng: &mut Rng) -> String {
    let (kind, numbers) = if path.ends_with(".so") {
        ("library", LIBRARIES)
    } else if setup.is_position_independent {
        ("pie", PROGRAMS)
    } else {
        ("fixed", PROGRAMS)
    };
    let number = rng.u32(numbers);
    let ids = match setup.build_ids {
        BuildIds::Mixed => pick(rng, &[BuildIds::Unique, BuildIds::Missing]),
        ids => ids,
    };
    format!("{kind}-{number}-{ids:?}")
}
