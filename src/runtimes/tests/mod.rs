//! Histories of a JIT's logs, and the names that follow from them.

mod family;
mod random;
mod walks;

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
pub(crate) fn watched(name: &str, parts: &[(&[u8], i64, i64)]) -> Log {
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

pub(crate) fn code(logs: &[Log]) -> Rc<JitCode> {
    JitCode::new(logs.into(), &SCOPE, None).unwrap()
}

fn forked_at(time: u64, parent: Rc<JitCode>) -> Option<Inherited> {
    Some(Inherited {
        code: parent,
        fork: time..time,
        may_switch_logs: false,
    })
}

/// The names at one address at these times: in capitals if unproven, `?` for contested, and `-` for none.
fn names(code: &JitCode, addr: u64, times: &[u64]) -> String {
    let name = |&time: &u64| name_of(code.at(ProcessAddr(addr), time).owner);
    times.iter().map(name).collect()
}

fn name_of(owner: Option<Owner>) -> String {
    match owner {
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
    }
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
    // The last write was of a full buffer, so more lines may have been made since.
    assert_eq!(names(&map, 0x10, &[5, 15, 25, 35, 45, 55, 65]), "Aaa???B");
    assert_eq!(
        [0x14, 0x18, 0x20].map(|addr| names(&map, addr, &[5, 65])),
        ["AA", "--", "CC"]
    );
}

#[test]
fn a_line_that_may_have_been_held_back_is_as_old_as_the_write_before_it() {
    let held_back = LogScope {
        delivery: Delivery::HeldBack,
        ..SCOPE
    };
    let sampled = LogScope {
        is_sampled: &|span| span.contains(ProcessAddr(0x20)),
        ..SCOPE
    };
    let cases: [(&[u8], _, _); 5] = [
        (b"10 8 b\n20 8 c\n", &sampled, "aaa?b"),
        (b"10 8 b\n20 8 c\n", &held_back, "?????"),
        // Two functions came at once for one address.
        (b"10 8 b\n20 8 c\n20 8 d\n", &sampled, "a???b"),
        (b"10 8 b\n20 8 c\n20 8 c\n", &sampled, "aaa?b"),
        // V8 gives some bytecode two names, and no sample is in that.
        (b"10 8 b\n30 8 c\n30 8 d\n", &sampled, "aaa?b"),
    ];
    for (lines, scope, expected) in cases {
        let parts: [(&[u8], _, _); 3] =
            [(b"10 8 a\n", 0, 10), (b"40 8 e\n", 20, 30), (lines, 40, 50)];
        let map = JitCode::new(vec![watched("perf-1.map", &parts)], scope, None).unwrap();
        assert_eq!(names(&map, 0x10, &[15, 25, 35, 45, 55]), expected);
    }
}

#[test]
fn an_unknown_runtime_s_name_is_unproven_while_the_line_of_its_successor_could_be_held_back() {
    let scope = LogScope {
        delivery: Delivery::Unknown,
        ..SCOPE
    };
    let cases: [(&[u8], _, _, _); 5] = [
        (b"10 8 b\n", true, 0x10, "aAA?b"),
        (b"10 8 b\n", true, 0x40, "Eeeee"),
        // More lines may come, and this runtime reuses addresses.
        (b"10 8 b\n", false, 0x40, "EeeEE"),
        (b"10 8 a\n", false, 0x10, "aaaaa"),
        (b"20 8 b\n", false, 0x10, "aaaaa"),
    ];
    for (lines, is_final, addr, expected) in cases {
        let parts: [(&[u8], _, _); 4] = [
            (b"10 8 a\n", 0, 10),
            (b"40 8 e\n", 20, 30),
            (lines, 40, 50),
            (b"", 60, 70),
        ];
        let mut log = watched("perf-1.map", &parts);
        log.facts.is_final = is_final;
        let map = JitCode::new(vec![log], &scope, None).unwrap();
        assert_eq!(names(&map, addr, &[15, 25, 35, 45, 55]), expected);
    }
}

#[test]
fn a_line_was_not_held_back_if_another_write_came_between_its_sample_and_it() {
    let parts: [(&[u8], _, _); 3] = [
        (b"10 8 a\n", 10, 20),
        (b"20 8 b\n", 30, 40),
        (b"30 8 c\n", 50, 60),
    ];
    let map = code(&[watched("perf-1.map", &parts)]);
    for (addr, time, is_late) in [
        (0x10, 5, true),
        (0x10, 25, false),
        (0x30, 25, false),
        (0x30, 45, true),
        (0x40, 45, false),
    ] {
        let found = map.maps_with_next_write(ProcessAddr(addr), time);
        assert_eq!(found, is_late, "{addr:x} {time}");
    }
}

#[test]
fn rivals_in_the_first_write_do_not_hide_that_samples_came_before_it() {
    let sampled = LogScope {
        is_sampled: &|_| true,
        ..SCOPE
    };
    let log = watched("perf-1.map", &[(b"", 0, 10), (b"10 8 a\n10 8 b\n", 50, 60)]);
    let map = JitCode::new(vec![log], &sampled, None).unwrap();
    assert!(map.maps_with_next_write(ProcessAddr(0x10), 30));
}

#[test]
fn rivals_that_come_at_once_after_each_pause_show_that_lines_are_held_back() {
    let sampled = LogScope {
        is_sampled: &|_| true,
        ..SCOPE
    };
    let cases: [(&[(i64, i64)], bool); 4] = [
        (&[(50, 60), (100, 110)], true),
        (&[(50, 60)], false),
        // The runtime has become busy, or the watcher is slow.
        (&[(50, 60), (60, 70), (70, 80)], false),
        (&[(20, 60), (70, 110)], false),
    ];
    for (times, expected) in cases {
        let mut parts: Vec<(&[u8], _, _)> = vec![(b"10 8 a\n", 0, 10)];
        for &(after, by) in times {
            parts.push((b"10 8 b\n10 8 c\n", after, by));
        }
        let map = JitCode::new(vec![watched("perf-1.map", &parts)], &sampled, None).unwrap();
        assert_eq!(map.shows_holding_back(), expected, "{times:?}");
    }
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
fn a_map_that_is_written_anew_names_only_the_times_in_which_each_version_was_seen() {
    let version = |line: &[u8], after, by, last_read| {
        let mut log = watched(
            "perf-1.map",
            &[(line, after, by), (b"", last_read, last_read)],
        );
        log.facts.is_final = false;
        log
    };
    let times = [5, 15, 25, 35, 45, 55, 65];
    let first = version(b"10 8 a\n", 0, 10, 20);
    for (second, third_came, expected) in [
        (b"10 8 b\n", 40, "?a?b?a?"),
        // The same bytes are no sign that it is the same file.
        (b"10 8 a\n", 40, "?a?a?a?"),
        // Nobody saw the third come.
        (b"10 8 b\n", 0, "?a???a?"),
    ] {
        let second = version(second, 20, 30, 40);
        let third = version(b"10 8 a\n", third_came, 50, 60);
        // A later reading finds the same bytes, perhaps after many other versions.
        let at_end = watched("perf-1.map", &[(b"10 8 a\n", 0, 90)]);
        let map = code(&[first.clone(), second, third, at_end]);
        assert_eq!(names(&map, 0x10, &times), expected);
    }
}

#[test]
fn a_longer_version_that_starts_alike_goes_on_from_the_one_before() {
    let mut grown = watched(
        "perf-1.map",
        &[(b"10 8 a\n20 8 b\n", 20, 30), (b"", 40, 40)],
    );
    // The store keeps both versions in one file, each with its own times.
    let first = watched("perf-1.map", &[(b"10 8 a\n", 0, 10), (b"", 20, 20)]);
    grown.series.extend(first.series);
    let other = watched("perf-1.map", &[(b"20 8 c\n", 40, 50), (b"", 60, 60)]);
    assert_eq!(names(&code(&[grown, other]), 0x20, &[35, 45, 55]), "b?c");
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
fn an_inherited_name_is_unproven_while_the_child_s_line_for_its_place_could_be_held_back() {
    for (delivery, expected) in [(Delivery::Prompt, "a?b"), (Delivery::Unknown, "A?b")] {
        let parent = code(&[watched("perf-1.map", &[(b"10 8 a\n", 0, 10)])]);
        let own = watched("perf-2.map", &[(b"10 8 b\n", 40, 50)]);
        let scope = LogScope { delivery, ..SCOPE };
        let child = JitCode::new(vec![own], &scope, forked_at(20, parent)).unwrap();
        assert_eq!(names(&child, 0x10, &[25, 45, 55]), expected);
    }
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
