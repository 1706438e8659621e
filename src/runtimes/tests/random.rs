//! Seeded histories of a map, whose true names are known.

use super::*;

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
