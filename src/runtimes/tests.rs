//! Histories of a JIT's logs, and the names that follow from them.

use super::GrowingMaps;
use super::*;
use crate::base::addr::ProcessAddr;
use crate::base::scan::Scan;
use crate::perfdata::{pair, words};
use crate::sys::blob::Blob;
use std::rc::Rc;

fn record(kind: u32, time: u64, body: &[u8]) -> Vec<u8> {
    [&words(&[pair(kind, 16 + body.len() as u32), time]), body].concat()
}

pub(crate) fn load(time: u64, addr: u64, name: &str, index: u64) -> Vec<u8> {
    let fields = words(&[pair(1, 1), addr, addr, 16, index]);
    let body = [&fields, name.as_bytes(), &[0], &[0x90; 16]].concat();
    record(0, time, &body)
}

pub(crate) fn moved(time: u64, addr: u64, index: u64) -> Vec<u8> {
    record(1, time, &words(&[pair(1, 1), addr, 0, addr, 16, index]))
}

pub(crate) fn lines(addr: u64, line: u64) -> Vec<u8> {
    record(
        2,
        0,
        &[&words(&[addr, 1, addr, line])[..], b"a.js\0"].concat(),
    )
}

pub(crate) fn dump(records: &[Vec<u8>]) -> Vec<u8> {
    [
        b"DTiJ\x01\0\0\0".to_vec(),
        words(&[pair(40, 62), pair(0, 1), 0, 0]),
        records.concat(),
    ]
    .concat()
}

const SCOPE: LogScope<'static> = LogScope {
    of_monotonic: &|_, time| Some(time.max(0) as u64..time.max(0) as u64),
    ..LogScope::NOW
};

/// A whole log whose parts each came between two times. 0 stands for "before it was watched".
fn watched(name: &str, parts: &[(&[u8], i64, i64)]) -> Log {
    let mut bytes = Vec::new();
    let mut series = Vec::new();
    for &(part, after, by) in parts {
        bytes.extend(part);
        let clocks = Scan {
            monotonic_offset: Some(0),
            ..Scan::default()
        };
        series.push(Arrival {
            end: bytes.len() as u64,
            after: (after != 0).then_some(after),
            by,
            clocks,
        });
    }
    Log {
        series: vec![series],
        facts: LogFacts {
            is_final: true,
            ..LogFacts::default()
        },
        ..Log::new(name, Blob::from_bytes(bytes))
    }
}

fn code(logs: &[Log]) -> Rc<JitCode> {
    JitCode::new(logs.into(), &SCOPE, None).unwrap()
}

fn forked_at(time: u64, parent: Rc<JitCode>) -> Option<Inherited> {
    Some(Inherited {
        code: parent,
        fork: time..time,
    })
}

/// The names at one address at these times: in capitals if unproven, `?` for contested, and `-` for none.
fn names(code: &JitCode, addr: u64, times: &[u64]) -> String {
    let name = |&time: &u64| match code.at(ProcessAddr(addr), time).owner {
        Some(Owner::Function(function, _)) => {
            let name = String::from_utf8_lossy(function.name());
            if function.is_proven {
                name.into_owned()
            } else {
                name.to_uppercase()
            }
        }
        Some(Owner::Contested) => "?".into(),
        None => "-".into(),
    };
    times.iter().map(name).collect()
}

#[test]
fn a_line_holds_from_when_it_was_seen_until_the_next_may_have_come() {
    let map = code(&[watched(
        "perf-1.map",
        &[
            (b"10 8 a\n", 10, 20),
            (b"10 4 b\n", 30, 40),
            (b"10 4 b\n20 4 c\n10 4 torn", 50, 60),
        ],
    )]);
    assert_eq!(names(&map, 0x10, &[5, 15, 25, 35, 45, 55, 65]), "Aaa???b");
    assert_eq!(
        [0x14, 0x18, 0x20].map(|addr| names(&map, addr, &[5, 65])),
        ["Aa", "--", "Cc"]
    );
}

#[test]
fn with_nothing_watching_only_an_address_with_one_owner_is_named() {
    let map = code(&[watched(
        "perf-1.map",
        &[(b"10 8 a\n20 8 b\n10 8 c\n10 8 a\n20 8 b\n", 0, 50)],
    )]);
    assert_eq!(
        [0x10, 0x20].map(|addr| names(&map, addr, &[5, 55])),
        ["?a", "bb"]
    );
}

#[test]
fn between_two_listings_that_differ_nothing_is_known() {
    let listing = |text: &str, time| {
        watched(
            "perf-1.map",
            &[(
                text.replace('S', "0x0000000000000008").as_bytes(),
                time - 1,
                time,
            )],
        )
    };
    let map = code(&[
        listing("0x10 S a\n0x20 S b\n0x30 S c\n", 20),
        listing("0x10 S d\n0x20 S b\n", 40),
    ]);
    assert_eq!(
        [0x10, 0x20, 0x30].map(|addr| names(&map, addr, &[10, 30, 50])),
        ["A?D", "BBB", "CC?"]
    );
}

#[test]
fn two_watchers_of_one_file_add_up() {
    let early = watched("perf-1.map", &[(b"10 8 a\n", 0, 10), (b"", 30, 30)]);
    let late = watched("perf-1.map", &[(b"10 8 a\n10 8 b\n", 0, 50)]);
    assert_eq!(names(&code(&[early, late]), 0x10, &[20, 40, 60]), "a?b");
}

#[test]
fn a_child_has_its_own_lines_over_those_from_before_the_fork() {
    let parent = code(&[watched(
        "perf-1.map",
        &[(b"10 8 a\n20 8 b\n", 1, 2), (b"10 8 c\n30 8 d\n", 30, 31)],
    )]);
    let child = JitCode::new(
        vec![watched("perf-2.map", &[(b"20 8 e\n30 8 f\n", 40, 50)])],
        &SCOPE,
        forked_at(20, parent),
    )
    .unwrap();
    assert_eq!(
        [0x10, 0x20, 0x30].map(|addr| names(&child, addr, &[35, 45, 55])),
        ["aaa", "b?e", "Fff"]
    );
}

#[test]
fn a_child_s_line_is_unproven_while_the_parent_s_may_have_been_in_its_place() {
    let parent = code(&[watched("perf-1.map", &[(b"10 8 a\n", 0, 30)])]);
    let own = watched("perf-2.map", &[(b"10 8 b\n20 8 c\n", 0, 40)]);
    let child = JitCode::new(vec![own], &SCOPE, forked_at(20, parent)).unwrap();
    assert_eq!(
        [0x10, 0x20].map(|addr| names(&child, addr, &[25, 45])),
        ["Bb", "cc"]
    );
}

#[test]
fn a_worker_with_no_log_of_its_own_may_have_written_to_its_parent_s() {
    let parent = code(&[watched(
        "perf-1.map",
        &[
            (b"10 8 a\n20 8 b\n", 1, 2),
            (b"10 8 c\n30 8 d\n", 30, 31),
            (b"30 8 e\n", 40, 41),
        ],
    )]);
    let worker = JitCode::new(Vec::new(), &SCOPE, forked_at(20, parent)).unwrap();
    assert_eq!(
        [0x10, 0x20, 0x30].map(|addr| names(&worker, addr, &[25, 35, 45])),
        ["a??", "bbb", "DD?"]
    );
}

#[test]
fn a_log_proves_nothing_after_it_was_last_read() {
    let parent = watched("perf-1.map", &[(b"10 8 a\n", 1, 2)]);
    let mut own = watched("perf-2.map", &[(b"20 8 b\n", 11, 12), (b"", 30, 30)]);
    own.facts.is_final = false;
    let child = JitCode::new(vec![own], &SCOPE, forked_at(10, code(&[parent]))).unwrap();
    assert_eq!(
        [0x10, 0x20].map(|addr| names(&child, addr, &[20, 40])),
        ["aA", "bB"]
    );
}

#[test]
fn a_log_that_was_first_seen_after_an_exec_proves_nothing_before_it() {
    let until_exec = LogScope {
        life: 10..50,
        ..SCOPE
    };
    let parent = code(&[watched("perf-1.map", &[(b"10 8 a\n", 1, 2)])]);
    for (logs, expected) in [
        (vec![watched("perf-2.map", &[(b"20 8 b\n", 0, 30)])], "ab"),
        (vec![watched("perf-2.map", &[(b"20 8 b\n", 0, 60)])], "AB"),
        (Vec::new(), "A-"),
    ] {
        let child = JitCode::new(logs, &until_exec, forked_at(10, parent.clone())).unwrap();
        let found = [0x10, 0x20].map(|addr| names(&child, addr, &[40]));
        assert_eq!(found.concat(), expected);
    }
}

#[test]
fn a_log_that_leaves_code_out_proves_no_name() {
    let partial = LogScope {
        listing: super::Completeness::Partial,
        ..SCOPE
    };
    let log = watched("perf-1.map", &[(b"10 8 a\n", 1, 2)]);
    let map = JitCode::new(vec![log], &partial, None).unwrap();
    assert_eq!(names(&map, 0x10, &[5]), "A");
}

#[test]
fn a_jitdump_goes_by_its_own_times_if_its_clock_is_known() {
    let bytes = dump(&[
        load(1010, 0x100, "a", 1),
        load(1020, 0x200, "b", 2),
        moved(1030, 0x100, 2),
    ]);
    let log = |skew| Log {
        facts: LogFacts {
            skew,
            is_final: true,
            ..LogFacts::default()
        },
        ..watched("jit-1.dump", &[(&bytes, 0, 90)])
    };
    assert_eq!(
        names(&code(&[log(Some(1000))]), 0x100, &[15, 29, 30]),
        "aab"
    );
    assert_eq!(names(&code(&[log(None)]), 0x100, &[15, 35, 95]), "??b");
    assert_eq!(names(&code(&[log(Some(0))]), 0x100, &[15, 35, 95]), "??b");
}

#[test]
fn a_record_that_was_slow_to_be_written_does_not_make_the_others_seem_late() {
    const MS: i64 = 1_000_000;
    // The writer's clock is a second ahead. `b` is written 3 ms after it was stamped, and `c` at once.
    let stamp = |ms: i64| ((1000 + ms) * MS) as u64;
    let a = dump(&[load(stamp(10), 0x100, "a", 1)]);
    let b = load(stamp(100), 0x200, "b", 2);
    let c = load(stamp(200), 0x100, "c", 3);
    let parts = [
        (&a[..], 0, 50 * MS),
        (&b[..], 103 * MS, 104 * MS),
        (&c[..], 195 * MS, 205 * MS),
    ];
    let times = [150, 201, 210].map(|ms| (ms * MS) as u64);
    assert_eq!(
        names(&code(&[watched("jit-1.dump", &parts)]), 0x100, &times),
        "a?c"
    );
}

#[test]
fn a_method_is_named_only_while_walks_vouch_for_it_once_any_has_gone() {
    let calm = [
        (&b"+ 10 8 1 A.a()V\n+ 40 8 0 Interpreter\n"[..], 0, 10),
        (b"+ 20 8 2 A.b()V\n", 20, 30),
        (b"", 40, 40),
    ];
    let names_at = |walks: &[_], addr| {
        names(
            &code(&[watched("hotspot", walks)]),
            addr,
            &[5, 15, 25, 35, 45, 55, 65],
        )
        .replace("A.", "")
    };
    assert_eq!(
        [0x10, 0x20, 0x30].map(|addr| names_at(&calm, addr)),
        ["AaaaAAA", "BbbbBBB", "-------"]
    );
    let busy = [
        &calm[..2],
        &[(&b"- 10\n+ 10 8 4 A.c()V\n"[..], 40, 50), (b"", 60, 60)],
    ]
    .concat();
    assert_eq!(
        [0x10, 0x20, 0x30].map(|addr| names_at(&busy, addr)),
        ["?aaa?c?", "???bbb?", "???????"]
    );
    assert_eq!(names_at(&busy, 0x40), "Interpreter".repeat(7));
}

/// Walks of V8, of which each begins at the time that comes with it and takes 2.
fn walks_of_v8(walks: &[(i64, &str)]) -> Log {
    let first = format!("version 1\n{}", walks[0].1);
    let mut parts = vec![(first.as_bytes(), 0, walks[0].0 + 2)];
    for pair in walks.windows(2) {
        let (began, changes) = pair[1];
        parts.push((changes.as_bytes(), pair[0].0, began + 2));
    }
    let (last, _) = walks[walks.len() - 1];
    parts.push((b"", last, last));
    watched("v8", &parts)
}

/// Times before, between and after walks that begin at 10, 20, 30 and 40.
const AROUND_WALKS: [u64; 6] = [9, 15, 25, 35, 43, 1000];

#[test]
fn v8_s_code_is_proven_back_to_the_first_walk_since_a_collection() {
    let code = code(&[walks_of_v8(&[
        (10, "= 1 4\n+ 10 8 1 o0 f\n"),
        (20, "+ 20 8 1 o1 g\n"),
        (30, "- 20\n= 1 5\n+ 30 8 1 o2 h\n"),
        (40, "+ 40 8 1 o3 i\n"),
    ])]);
    assert_eq!(
        [0x10, 0x20, 0x30, 0x40, 0x50].map(|addr| names(&code, addr, &AROUND_WALKS)),
        ["FfffFF", "?gG???", "??HhHH", "???iII", "------"]
    );
}

#[test]
fn v8_s_code_is_contested_where_other_code_may_have_been() {
    for (collections, expected) in [
        (5, ["Ff?gG?", "HhH???", "??IiI?"]),
        (6, ["Ff?gG?", "Hh????", "???iI?"]),
    ] {
        let third = format!("- 10\n- 20\n= 1 {collections}\n+ 10 8 1 o2 g\n+ 30 8 1 o3 i\n");
        let code = code(&[walks_of_v8(&[
            (10, "= 1 4\n+ 10 8 1 o0 f\n+ 20 8 1 o1 h\n"),
            (20, ""),
            (30, &third),
            (40, ""),
        ])]);
        assert_eq!(
            [0x10, 0x20, 0x30].map(|addr| names(&code, addr, &AROUND_WALKS)),
            expected
        );
    }
}

#[test]
fn code_at_reused_addresses_is_not_taken_to_be_older_than_the_last_collection() {
    let code = code(&[walks_of_v8(&[
        (10, "= 1 4\n+ 10 8 1 o0 f\n"),
        (20, "- 10\n= 1 5\n"),
        (30, "= 1 6\n+ 10 8 1 o1 g\n+ 20 8 1 o2 h\n"),
        (40, ""),
    ])]);
    assert_eq!(
        [0x10, 0x20].map(|addr| names(&code, addr, &[25, 35])),
        ["?g", "Hh"]
    );
}

#[test]
fn polls_between_walks_narrow_the_doubt_to_the_time_of_a_collection() {
    // They are at 24 and 26, and then at 44 and 46.
    let third = "- 10\n= 1 5\n+ 10 8 1 o1 g\n@ 1 4 18 18\n@ 1 5 1a 1a\n";
    let code = code(&[walks_of_v8(&[
        (10, "= 1 4\n+ 10 8 1 o0 f\n"),
        (20, ""),
        (30, third),
        (40, "@ 1 5 2c 2c\n@ 1 6 2e 2e\n"),
    ])]);
    assert_eq!(names(&code, 0x10, &[15, 23, 25, 27, 43, 45]), "fF?gG?");
}

#[test]
fn a_walk_that_meets_a_collection_does_not_lengthen_the_time_before_it() {
    // The address passes from `e` to `f`, which shows that code gets replaced.
    for (third, fourth, expected) in [
        ("- 10\n~ 1\n", "= 1 9\n", "f???"),
        ("~ 1\n", "- 10\n= 1 6\n", "ff??"),
        ("~ 1 9\n", "- 10\n= 1 9\n", "ff??"),
        ("= 1 9\n", "- 10\n", "ffF?"),
    ] {
        let code = code(&[walks_of_v8(&[
            (5, "= 1 4\n+ 10 8 1 o0 e\n"),
            (10, "- 10\n= 1 5\n+ 10 8 1 o1 f\n"),
            (20, ""),
            (30, third),
            (40, fourth),
        ])]);
        assert_eq!(names(&code, 0x10, &[15, 25, 35, 45]), expected, "{third}");
    }
}

#[test]
fn code_that_can_come_back_is_not_proven_across_two_collections() {
    // The polls are at 24 and 26.
    let code = code(&[walks_of_v8(&[
        (
            5,
            "= 1 3\n+ 10 8 1 b1.1 e\n+ 20 8 1 b1.2 g\n+ 30 8 1 o0 h\n",
        ),
        (10, "- 10\n= 1 4\n+ 10 8 1 b1.3 f\n"),
        (20, "= 1 5\n"),
        (30, "= 1 7\n@ 1 5 18 18\n@ 1 7 1a 1a\n"),
        (40, ""),
    ])]);
    assert_eq!(
        [0x10, 0x20, 0x30].map(|addr| names(&code, addr, &[15, 23, 25, 27])),
        ["ff?f", "ggGg", "hhhh"]
    );
    assert_eq!(code.at(ProcessAddr(0x20), 25).during, 25..26);
}

#[test]
fn a_new_worker_at_the_addresses_of_an_old_one_proves_nothing_about_that_one_s_time() {
    let code = code(&[walks_of_v8(&[
        (10, "= 1 0\n"),
        (20, ""),
        (30, "x 1\n= 2 0\n+ 10 8 2 o0 f\n"),
        (40, ""),
    ])]);
    assert_eq!(names(&code, 0x10, &AROUND_WALKS), "??FfFF");
}

#[test]
fn walks_of_v8_by_different_watchers_agree_unless_another_saw_other_code() {
    let before = walks_of_v8(&[(10, "= 1 4\n+ 10 8 1 b1.1 f\n")]);
    let after = walks_of_v8(&[(40, "= 1 9\n+ 10 8 1 b1.1 f\n")]);
    let soon_after = walks_of_v8(&[(40, "= 1 5\n+ 10 8 1 b1.1 f\n")]);
    let between = walks_of_v8(&[(20, "= 1 6\n+ 10 8 1 b2.1 g\n")]);
    let both = walks_of_v8(&[(10, "= 1 4\n+ 10 8 1 b1.1 f\n"), (40, "= 1 9\n")]);
    let names_in = |logs: &[Log]| names(&code(logs), 0x10, &[15, 25, 35]);
    assert_eq!(names_in(std::slice::from_ref(&after)), "FFF");
    assert_eq!(names_in(&[before.clone(), soon_after]), "fff");
    assert_eq!(names_in(&[before.clone(), after.clone()]), "FFF");
    assert_eq!(names_in(&[before, between.clone(), after]), "???");
    assert_eq!(names_in(&[both, between]), "???");
}

#[test]
fn one_walk_of_a_v8_that_has_dropped_most_of_its_code_names_no_earlier_sample() {
    let code = code(&[walks_of_v8(&[(40, "= 1 9\n+ 10 8 1 o20 f\n")])]);
    assert_eq!(names(&code, 0x10, &[35, 40, 45]), "?F?");
}

#[test]
fn a_walk_of_v8_overrules_node_s_own_map_only_with_a_proof_that_the_map_lacks() {
    let walks = walks_of_v8(&[(10, "= 1 4\n+ 10 8 1 r1 r\n"), (20, "")]);
    let logs = vec![walks, watched("perf-1.map", &[(b"10 8 m\n", 1, 2)])];
    assert_eq!(names(&code(&logs), 0x10, &[15, 25]), "mm");
    let partial = LogScope {
        listing: Completeness::Partial,
        ..SCOPE
    };
    let code = JitCode::new(logs, &partial, None).unwrap();
    assert_eq!(names(&code, 0x10, &[15, 25]), "rM");
}

/// A sample, and the function that was really at its address.
struct TrueSample {
    addr: usize,
    time: i64,
    name: String,
}

/// A JIT reuses a few addresses while a watcher polls at random, and is sometimes away.
fn random_history(seed: u64) -> (Log, Vec<TrueSample>) {
    const STEPS: i64 = 200;
    const STEP_TIME: i64 = 1_000_000;
    let mut rng = fastrand::Rng::with_seed(seed);
    let is_dump = rng.bool();
    let skew = rng.i64(..1 << 40).abs() % (1 << 40);
    // The step that made the function at each address.
    let mut truth = [None; 24];
    let mut samples = Vec::new();
    let mut parts = Vec::new();
    let mut last_poll = 0;
    let mut unread = if is_dump { dump(&[]) } else { Vec::new() };
    for step in 1..STEPS {
        let time = step * STEP_TIME;
        let addr = rng.usize(..8);
        match rng.u32(..10) {
            0 => {
                let name = format!("f{step}");
                let len = if is_dump { 16 } else { rng.usize(1..16) };
                // What it overwrites in part is dead, and never runs again.
                let dead = truth[addr..addr + len].to_vec();
                for owner in &mut truth {
                    if dead.contains(owner) {
                        *owner = None;
                    }
                }
                truth[addr..addr + len].fill(Some(step));
                if is_dump {
                    unread.extend(load((time + skew) as u64, addr as u64, &name, step as u64));
                } else {
                    unread.extend(format!("{addr:x} {len:x} {name}\n").bytes());
                }
            }
            1..5 if step % 100 > 20 => {
                parts.push((std::mem::take(&mut unread), last_poll, time));
                last_poll = time;
            }
            _ => {
                if let Some(owner) = truth[addr] {
                    let name = format!("f{owner}");
                    samples.push(TrueSample { addr, time, name });
                }
            }
        }
    }
    parts.push((unread, last_poll, STEPS * STEP_TIME));
    let parts: Vec<_> = parts
        .iter()
        .map(|(bytes, after, by)| (&bytes[..], *after, *by))
        .collect();
    let mut log = watched(if is_dump { "jit-1.dump" } else { "perf-1.map" }, &parts);
    if rng.bool() {
        log.facts.skew = Some(skew);
    }
    (log, samples)
}

#[test]
fn no_history_gives_a_wrong_name() {
    let mut right = 0;
    let mut all = 0;
    for seed in 0..2000 {
        let (log, samples) = random_history(seed);
        let Some(code) = JitCode::new(vec![log], &SCOPE, None) else {
            continue;
        };
        for sample in samples {
            let name = names(&code, sample.addr as u64, &[sample.time as u64]);
            assert!(
                name == "?" || name == sample.name,
                "history {seed}: {name} for {} at {}",
                sample.name,
                sample.time
            );
            right += u32::from(name != "?");
            all += 1;
        }
    }
    assert!(right > all / 2, "{right} of {all}");
}

#[test]
fn a_map_that_is_read_in_steps_gives_what_one_reading_does() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut bytes = Vec::new();
    for _ in 0..300 {
        let start = 0x100 + 8 * random.u64(0..16);
        bytes.extend(format!("{start:x} 10 {}\n", random.lowercase()).bytes());
    }
    // The readings end in the middle of lines too.
    let parts: Vec<_> = (1..)
        .zip(bytes.chunks(97))
        .map(|(step, part)| (part, 10 * step, 10 * step + 2))
        .collect();
    let times: Vec<u64> = (0..10 * parts.len() as u64 + 20).step_by(3).collect();

    let mut maps = GrowingMaps::default();
    for count in 1..=parts.len() {
        let mut log = watched("perf-1.map", &parts[..count]);
        log.facts.is_final = false;
        let resumed = JitCode::resumed(vec![log.clone()], &SCOPE, None, &mut maps).unwrap();
        for addr in [0x100, 0x128, 0x170] {
            assert_eq!(
                names(&resumed, addr, &times),
                names(&code(std::slice::from_ref(&log)), addr, &times)
            );
        }
        assert!(maps.is_in_use());
    }

    let rewritten = watched("perf-1.map", &[(&b"100 10 Z\n".repeat(999), 1, 2)]);
    let resumed = JitCode::resumed(vec![rewritten], &SCOPE, None, &mut maps).unwrap();
    assert_eq!(names(&resumed, 0x100, &[5, 999]), "ZZ");
}
