use super::*;
use crate::addr::ProcessAddr;
use crate::blob::Blob;
use crate::history::Look;
use crate::perfdata::{pair, words};
use std::rc::Rc;

fn record(kind: u32, time: u64, body: &[u8]) -> Vec<u8> {
    [&words(&[pair(kind, 16 + body.len() as u32), time]), body].concat()
}

pub(crate) fn load(time: u64, addr: u64, name: &str, index: u64) -> Vec<u8> {
    record(0, time, &[&words(&[pair(1, 1), addr, addr, 16, index]), name.as_bytes(), &[0], &[0x90; 16]].concat())
}

pub(crate) fn moved(time: u64, addr: u64, index: u64) -> Vec<u8> {
    record(1, time, &words(&[pair(1, 1), addr, 0, addr, 16, index]))
}

pub(crate) fn lines(addr: u64, line: u64) -> Vec<u8> {
    record(2, 0, &[&words(&[addr, 1, addr, line])[..], b"a.js\0"].concat())
}

pub(crate) fn dump(records: &[Vec<u8>]) -> Vec<u8> {
    [b"DTiJ\x01\0\0\0".to_vec(), words(&[pair(40, 62), pair(0, 1), 0, 0]), records.concat()].concat()
}

const SCOPE: Scope<'static> =
    Scope { of_monotonic: &|_, time| Some(time.max(0) as u64..time.max(0) as u64), ..Scope::NOW };

/// A log whose parts each came between two times. 0 stands for "before it was watched".
fn watched(name: &str, parts: &[(&[u8], i64, i64)]) -> Log {
    let (mut bytes, mut series) = (Vec::new(), Vec::new());
    for &(part, after, by) in parts {
        bytes.extend(part);
        let clocks = Look { monotonic_offset: Some(0), ..Look::default() };
        series.push(Arrival { end: bytes.len() as u64, after: Some(after).filter(|&after| after != 0), by, clocks });
    }
    Log { series: vec![series], ..Log::new(name, Blob::from_bytes(bytes)) }
}

fn code(logs: &[Log]) -> Rc<Code> {
    Code::new(logs.into(), &SCOPE, None).unwrap()
}

/// The names at one address at these times: `?` for contested, and `-` for none.
fn names(code: &Code, addr: u64, times: &[u64]) -> String {
    let name = |&time: &u64| match code.at(ProcessAddr(addr), time).owner {
        Some(Owner::Function(function, _)) => String::from_utf8_lossy(function.name()).into_owned(),
        Some(Owner::Contested) => "?".into(),
        None => "-".into(),
    };
    times.iter().map(name).collect()
}

#[test]
fn a_line_holds_from_when_it_was_seen_until_the_next_may_have_come() {
    let map = code(&[watched(
        "perf-1.map",
        &[(b"10 8 a\n", 10, 20), (b"10 4 b\n", 30, 40), (b"10 4 b\n20 4 c\n10 4 torn", 50, 60)],
    )]);
    assert_eq!(names(&map, 0x10, &[5, 15, 25, 35, 45, 55, 65]), "aaa???b");
    assert_eq!([0x14, 0x18, 0x20].map(|addr| names(&map, addr, &[5, 65])), ["aa", "--", "cc"]);
}

#[test]
fn with_nothing_watching_only_an_address_with_one_owner_is_named() {
    let map = code(&[watched("perf-1.map", &[(b"10 8 a\n20 8 b\n10 8 c\n10 8 a\n20 8 b\n", 0, 50)])]);
    assert_eq!([0x10, 0x20].map(|addr| names(&map, addr, &[5, 55])), ["?a", "bb"]);
}

#[test]
fn between_two_listings_that_differ_nothing_is_known() {
    let listing = |text: &str, time| {
        watched("perf-1.map", &[(text.replace('S', "0x0000000000000008").as_bytes(), time - 1, time)])
    };
    let map = code(&[listing("0x10 S a\n0x20 S b\n0x30 S c\n", 20), listing("0x10 S d\n0x20 S b\n", 40)]);
    assert_eq!([0x10, 0x20, 0x30].map(|addr| names(&map, addr, &[10, 30, 50])), ["a?d", "bbb", "cc?"]);
}

#[test]
fn two_watchers_of_one_file_add_up() {
    let (early, late) = (
        watched("perf-1.map", &[(b"10 8 a\n", 0, 10), (b"", 30, 30)]),
        watched("perf-1.map", &[(b"10 8 a\n10 8 b\n", 0, 50)]),
    );
    assert_eq!(names(&code(&[early, late]), 0x10, &[20, 40, 60]), "a?b");
}

#[test]
fn a_child_has_its_own_lines_over_those_from_before_the_fork() {
    let parent = code(&[watched("perf-1.map", &[(b"10 8 a\n20 8 b\n", 1, 2), (b"10 8 c\n30 8 d\n", 30, 31)])]);
    let child =
        Code::new(vec![watched("perf-2.map", &[(b"20 8 e\n30 8 f\n", 40, 50)])], &SCOPE, Some((parent, 20..20)))
            .unwrap();
    assert_eq!([0x10, 0x20, 0x30].map(|addr| names(&child, addr, &[35, 45, 55])), ["aaa", "b?e", "fff"]);
}

#[test]
fn a_jitdump_goes_by_its_own_times_if_its_clock_is_known() {
    let bytes = dump(&[load(1010, 0x100, "a", 1), load(1020, 0x200, "b", 2), moved(1030, 0x100, 2)]);
    let log = |skew| Log { facts: Facts { skew, ..Facts::default() }, ..watched("jit-1.dump", &[(&bytes, 0, 90)]) };
    assert_eq!(names(&code(&[log(Some(1000))]), 0x100, &[15, 29, 30]), "aab");
    assert_eq!(names(&code(&[log(None)]), 0x100, &[15, 35, 95]), "??b");
    assert_eq!(names(&code(&[log(Some(0))]), 0x100, &[15, 35, 95]), "??b");
}

#[test]
fn a_method_is_named_only_while_walks_vouch_for_it_once_any_has_gone() {
    let calm =
        [(&b"+ 10 8 1 A.a()V\n+ 40 8 0 Interpreter\n"[..], 0, 10), (b"+ 20 8 2 A.b()V\n", 20, 30), (b"", 40, 40)];
    let names_at = |walks: &[_], addr| {
        names(&code(&[watched("hotspot", walks)]), addr, &[5, 15, 25, 35, 45, 55, 65]).replace("A.", "")
    };
    assert_eq!([0x10, 0x20, 0x30].map(|addr| names_at(&calm, addr)), ["aaaaaaa", "bbbbbbb", "-------"]);
    let busy = [&calm[..2], &[(&b"- 10\n+ 10 8 4 A.c()V\n"[..], 40, 50), (b"", 60, 60)]].concat();
    assert_eq!([0x10, 0x20, 0x30].map(|addr| names_at(&busy, addr)), ["?aaa?c?", "???bbb?", "???????"]);
    assert_eq!(names_at(&busy, 0x40), "Interpreter".repeat(7));
}

/// A JIT reuses a few addresses while a watcher polls at random, and is sometimes away.
#[test]
fn no_history_gives_a_wrong_name() {
    let (mut right, mut all) = (0, 0);
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (is_dump, skew) = (rng.bool(), rng.i64(..1 << 40).abs() % (1 << 40));
        let (mut truth, mut samples, mut parts, mut polled) = ([None; 24], Vec::new(), Vec::new(), 0);
        let mut pending = if is_dump { dump(&[]) } else { Vec::new() };
        for step in 1..200 {
            let (time, addr) = (step * 1_000_000, rng.usize(..8));
            match rng.u32(..10) {
                0 => {
                    let (name, len) = (format!("f{step}"), if is_dump { 16 } else { rng.usize(1..16) });
                    // What it overwrites in part is dead, and never runs again.
                    let dead: Vec<_> = truth[addr..addr + len].iter().flatten().copied().collect();
                    truth.iter_mut().for_each(|owner| _ = owner.take_if(|owner| dead.contains(owner)));
                    truth[addr..addr + len].fill(Some(step));
                    pending.extend(match is_dump {
                        true => load((time + skew) as u64, addr as u64, &name, step as u64),
                        false => format!("{addr:x} {len:x} {name}\n").into(),
                    });
                }
                1..5 if step % 100 > 20 => {
                    parts.push((std::mem::take(&mut pending), std::mem::replace(&mut polled, time), time))
                }
                _ => samples.extend(truth[addr].map(|owner| (addr, time, owner))),
            }
        }
        parts.push((pending, polled, 200_000_000));
        let parts: Vec<_> = parts.iter().map(|(bytes, after, by)| (&bytes[..], *after, *by)).collect();
        let mut log = watched(if is_dump { "jit-1.dump" } else { "perf-1.map" }, &parts);
        log.facts.skew = Some(skew).filter(|_| rng.bool());
        let Some(code) = Code::new(vec![log], &SCOPE, None) else { continue };
        for (addr, time, owner) in samples {
            let name = names(&code, addr as u64, &[time as u64]);
            assert!(name == "?" || name == format!("f{owner}"), "history {seed}: {name} for f{owner} at {time}");
            (right, all) = (right + u32::from(name != "?"), all + 1);
        }
    }
    assert!(right > all / 2, "{right} of {all}");
}
