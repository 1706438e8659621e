//! Feeds libFuzzer's inputs to the parser that `FUZZ_PARSER` names.
#![no_main]

use perfmap_gen::fuzzing::{PARSERS, Parser};
use std::sync::LazyLock;

static CHOSEN: LazyLock<Parser> = LazyLock::new(|| {
    // On one thread, coverage is repeatable and no run waits for a wake-up.
    rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .use_current_thread()
        .build_global()
        .unwrap();
    let wanted = std::env::var("FUZZ_PARSER").unwrap_or_default();
    let found = PARSERS.iter().find(|(name, _)| *name == wanted);
    found
        .unwrap_or_else(|| {
            panic!(
                "set FUZZ_PARSER to one of {:?}",
                PARSERS.map(|(name, _)| name)
            )
        })
        .1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| CHOSEN(bytes));
