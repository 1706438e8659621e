//! Names made to exhaust the stack, memory or time. Without the limits these tests crash or hang.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::super::itanium::Declined;
use super::super::{Demangle, MAX_LEN};
use super::{fast, show};

/// A template argument that only the fallback understands.
const RARE: &str = "DF16_";

#[track_caller]
fn assert_stays_mangled(name: &str) {
    let shown = show(name, Demangle::Full);
    assert!(shown == name, "{name:.80} became {shown:.80}");
}

/// A back-reference: `tag`, then `index - 1` in `radix` unless it is 0, then `_`.
fn reference(tag: char, index: usize, radix: usize) -> String {
    let alphabet = match radix {
        36 => "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ",
        _ => "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ",
    };
    let mut text = String::from("_");
    let mut rest = index.checked_sub(1);
    while let Some(value) = rest {
        text.insert(0, char::from(alphabet.as_bytes()[value % radix]));
        rest = (value >= radix).then_some(value / radix);
    }
    format!("{tag}{text}")
}

/// Function types that each mention the one before twice, starting from substitution `first`.
fn doubling_types(first: usize, count: usize) -> String {
    (first..first + count)
        .map(|index| format!("Fv{0}{0}E", reference('S', index, 36)))
        .collect()
}

#[test]
fn substitution_bombs() {
    let small = format!("_Z1fI1a{}Evv", doubling_types(1, 2));
    assert_eq!(
        show(&small, Demangle::Short),
        "f<a, void (a, a), void (void (a, a), void (a, a))>"
    );
    let bomb = doubling_types(1, 60);
    assert_eq!(
        fast(&format!("_Z1fI1a{bomb}Evv"), false),
        Err(Declined::Limit)
    );
    assert_stays_mangled(&format!("_Z1fI1a{bomb}Evv"));
    assert_stays_mangled(&format!("_Z1fI{RARE}1a{bomb}Evv"));
}

#[test]
fn bomb_that_prints_nothing() {
    // The search for a pack to expand walks the whole pattern before anything is printed.
    let bomb = doubling_types(1, 60);
    assert_eq!(
        fast(&format!("_Z1fIiEvDpFv1a{bomb}E"), true),
        Err(Declined::Limit)
    );
    assert_stays_mangled(&format!("_Z1fI{RARE}EvDpFv1a{bomb}E"));
}

#[test]
fn backtracking_bombs() {
    for count in [8, 14, 20, 40] {
        for unit in ["StcvT_I", "CI1StI", "1aILS_I"] {
            assert_stays_mangled(&format!("_ZN1aI{RARE}E{}", unit.repeat(count)));
        }
        for unit in ["nw", "na", "dl", "da", "LS_I", "dlLDt"] {
            assert_stays_mangled(&format!("_Z1fI{RARE}EPiDT{}", unit.repeat(count)));
        }
    }
}

#[test]
fn rust_back_reference_bombs() {
    // The second seed has a long part that is read again for every use, but never printed.
    for seed in [
        "u".to_owned(),
        format!("NvMINvC1a1b{}Eu1c", "u".repeat(30_000)),
    ] {
        let mut body = String::from("INvC1a1f");
        let mut previous = body.len();
        body += &seed;
        for _ in 0..60 {
            let half = reference('B', previous, 62);
            previous = body.len();
            body += &format!("T{half}{half}E");
        }
        let name = format!("_R{body}E");
        assert!(rustc_demangle::try_demangle(&name).is_ok());
        assert_stays_mangled(&name);
    }
}

#[test]
fn long_names_stay_mangled() {
    let name = |len: usize| format!("_Z{len}{}v", "a".repeat(len));
    assert_eq!(show(&name(60_000), Demangle::Short).len(), 60_000);
    assert_stays_mangled(&name(MAX_LEN));
    assert_stays_mangled(&format!("_Z1fv{}", ".a".repeat(20_000)));
}

#[test]
fn deep_nesting_fits_a_small_stack() {
    let shapes = [
        ("_Z1f", "P", "i", ""),
        ("_Z1f", "PF", "v", "vE"),
        ("_Z1f", "A1_", "i", ""),
        ("_Z1f", "1aI", "i", "E"),
        ("_Z1f", "N1aUl", "i", "E_E"),
        ("_Z1f", "DTcv", "i", "fp_E"),
        ("_Z1f", "1aIL_Z1g", "i", "EE"),
        ("_Z1fI", "J", "iE", "E"),
        ("_Z1fDT", "ng", "fp_E", ""),
        ("_Z1fDF16_", "P", "i", ""),
        ("_ZN", "1a", "E", ""),
        ("_Z1a", "B1a", "", ""),
        ("_Z", "Z", "1fv", "E1a"),
        ("_Z", "Th0_", "1fv", ""),
        ("_RINvC1a1f", "R", "uE", ""),
        ("_R", "I", "C1a", "E"),
    ];
    let run = move || {
        for (start, open, core, close) in shapes {
            let name = |n| format!("{start}{}{core}{}", open.repeat(n), close.repeat(n));
            for depth in [10, 30, 60, 90, 120, 190, 250, 490] {
                show(&name(depth), Demangle::Full);
            }
            assert_stays_mangled(&name(5000));
        }
        // Arguments and paths that refer to themselves.
        for name in ["_Z1fIT_EvT_", "_ZN1acvT_IS1_EEv", "_RNvB_1a"] {
            assert_stays_mangled(name);
        }
    };
    std::thread::Builder::new()
        .stack_size(2 << 20)
        .spawn(run)
        .unwrap()
        .join()
        .unwrap();
}

const SEEDS: &[&str] = &[
    "_ZNSt6vectorIiSaIiEE17_M_realloc_insertIJRKiEEEvN9__gnu_cxx4iterIPiS1_EEDpOT_.cold",
    "_ZZN1a1fEvENKUlDpOT_E_clIJiEEEDaS2_",
    "_ZThn8_N1acvT_IPFvRA3_KcEEEv",
    "_Z1fIiEDTgtcl1gfp_Esr1aIT_EE1bEM1aKFvvRE",
    "_Z1fIDF16_Lb1EXadL_ZN1a1gEvEEEvv@plt",
    "_ZN13a$LT$b..c$GT$1f17h0123456789abcdefE.llvm.1",
    "_RINvCs1234_3foo3barTlB2_ERShKj1_E",
];

const FRAGMENTS: &[&str] = &[
    "",
    "",
    "E",
    "I",
    "J",
    "N",
    "Z",
    "L",
    "X",
    "K",
    "P",
    "R",
    "F",
    "M",
    "A",
    "_",
    "S_",
    "S1_",
    "T_",
    "T0_",
    "Dp",
    "DT",
    "Ul",
    "Ut_",
    "C1",
    "cv",
    "sr",
    "B0_",
    "1",
    "99999999999",
    ".",
    "@",
    "é",
    "\0",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn mutated_names_do_not_panic(
        seed in select(SEEDS),
        edits in prop::collection::vec((any::<Index>(), 0..3usize, select(FRAGMENTS)), 1..4),
    ) {
        let mut name: Vec<char> = seed.chars().collect();
        for (at, removed, fragment) in edits {
            let at = at.index(name.len() + 1);
            name.splice(at..name.len().min(at + removed), fragment.chars());
        }
        let name = String::from_iter(name);
        for style in [Demangle::Short, Demangle::Full] {
            prop_assert!(show(&name, style).len() <= MAX_LEN + name.len());
        }
    }
}
