//! Histories of our walks of a JVM or of V8.

use super::*;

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
