//! Processes that share a log, their memory or a sandbox.

use super::*;
use crate::runtimes::log::logs_of_stub;

fn dump_of_our_clock(name: &str, records: &[Vec<u8>]) -> Log {
    let mut log = watched(name, &[(&dump(records), 0, 90)]);
    log.facts.skew = Some(0);
    log
}

fn in_shared_memory(code: &JitCode, relatives: &[Rc<JitCode>], times: &[u64]) -> String {
    let at = |&time: &u64| code.in_shared_memory(relatives, ProcessAddr(0x10), time);
    times.iter().map(|time| name_of(at(time).owner)).collect()
}

#[test]
fn a_line_that_a_worker_may_have_written_replaces_nothing_in_its_parent() {
    for (worker_s_life, expected) in [(20..25, "abb"), (20..45, "a?b"), (45..60, "ab?")] {
        let parts: [(&[u8], _, _); 3] = [
            (b"10 8 a\n", 1, 2),
            (b"10 8 b\n20 8 c\n", 30, 31),
            (b"10 8 b\n", 50, 51),
        ];
        let mut log = watched("perf-1.map", &parts);
        log.facts.shared.push(worker_s_life);
        let parent = code(&[log]);
        assert_eq!(names(&parent, 0x10, &[10, 40, 70]), expected);
        assert_eq!(names(&parent, 0x20, &[40]), "c");
        assert_eq!(in_shared_memory(&parent, &[], &[10, 40, 70]), "abb");
    }
}

#[test]
fn a_child_may_have_written_the_lines_in_its_parent_s_log_until_it_has_its_own() {
    let parts: [(&[u8], _, _); 2] = [(b"10 8 a\n", 1, 2), (b"10 8 b\n", 30, 31)];
    let parent = code(&[watched("perf-1.map", &parts)]);
    for (first_own_line, expected) in [(20, "aaa"), (40, "a??")] {
        let own = watched("perf-2.map", &[(b"20 8 c\n", 19, first_own_line)]);
        let mut inherited = forked_at(10, parent.clone()).unwrap();
        inherited.may_switch_logs = true;
        let child = JitCode::new(vec![own], &SCOPE, Some(inherited)).unwrap();
        assert_eq!(names(&child, 0x10, &[25, 35, 45]), expected);
    }
}

#[test]
fn a_child_s_record_in_its_parent_s_jitdump_changes_nothing_in_the_parent_s_own_memory() {
    let mut of_child = load(30, 0x10, "b", 2);
    // The pid follows the record's header.
    of_child[16] = 2;
    let records = [load(10, 0x10, "a", 1), of_child];
    let parent = code(&[dump_of_our_clock("jit-1.dump", &records)]);
    assert_eq!(names(&parent, 0x10, &[25, 35]), "aa");
    assert_eq!(in_shared_memory(&parent, &[], &[25, 35]), "ab");
    for (fork, expected) in [(20, "a?"), (32, "aa")] {
        let child = JitCode::new(Vec::new(), &SCOPE, forked_at(fork, parent.clone())).unwrap();
        assert_eq!(names(&child, 0x10, &[25, 35]), expected);
    }
}

#[test]
fn in_shared_memory_the_latest_line_of_any_relative_holds_for_all() {
    let parent = code(&[watched("perf-1.map", &[(b"10 8 a\n", 1, 2)])]);
    let own = watched("perf-2.map", &[(b"10 8 b\n", 30, 40)]);
    let child = JitCode::new(vec![own], &SCOPE, forked_at(10, parent.clone())).unwrap();
    let family = [parent, child];
    for code in &family {
        assert_eq!(in_shared_memory(code, &family, &[20, 35, 45]), "a?b");
    }
}

#[test]
fn a_jitdump_comes_before_its_own_guest_s_map_and_contests_another_s() {
    for (map_name, expected) in [("perf-1.map", "a"), ("perf-2.map", "?")] {
        let mut logs = vec![
            watched(map_name, &[(b"10 8 b\n", 1, 2)]),
            dump_of_our_clock("jit-1.dump", &[load(10, 0x10, "a", 1)]),
        ];
        logs[0].facts.guests.insert(7);
        assert_eq!(names(&code(&logs_of_stub(logs, 7)), 0x10, &[20]), expected);
    }
}

#[test]
fn a_stub_follows_the_reuse_of_an_address_only_in_a_log_that_it_alone_has() {
    for (stubs, expected) in [(&[7][..], "ab"), (&[7, 8], "a?")] {
        let mut log = watched("perf-1.map", &[(b"10 8 a\n", 1, 2), (b"10 8 b\n", 30, 31)]);
        log.facts.guests.extend(stubs);
        let code = code(&logs_of_stub(vec![log], 7));
        assert_eq!(names(&code, 0x10, &[20, 40]), expected);
    }
}
