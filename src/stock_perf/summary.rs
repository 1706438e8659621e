//! How much of a recording stock perf names, and why not the rest.

use super::publish::Publisher;
use crate::log;
use crate::mapping::display_name;
use crate::reason::{NO_SAMPLES, Reason, Taken};
use crate::recording::Usage;
use crate::replay::Replay;
use crate::text::{count, percent};
use serde::Serialize;
use std::collections::BTreeMap;

/// The samples, by what became of them.
#[derive(Default)]
pub(super) struct Counts {
    kernel: u64,
    named: u64,
    /// By library, reason and next step.
    unnamed: BTreeMap<(String, Reason, String), u64>,
}

impl Counts {
    pub fn add(&mut self, replay: &Replay<'_>, usage: &Usage, publisher: &Publisher<'_>, taken: Taken) {
        self.kernel += usage.kernel;
        if usage.unmapped > 0 {
            let reason = Reason::NotMapped;
            *self.unnamed.entry(("[unknown]".into(), reason, reason.advice().into())).or_default() += usage.unmapped;
        }
        for (&id, hits) in &usage.hits {
            let verdicts = replay.verdicts(id);
            for verdict in &verdicts.0 {
                let inside = &hits[hits.partition_point(|hit| hit.0 < verdict.span.start)
                    ..hits.partition_point(|hit| hit.0 < verdict.span.end)];
                let placed = match &verdict.outcome {
                    Ok(placed) if !id.is_jit() && publisher.has_failed(placed) => Err(Reason::NotElf),
                    outcome => outcome.as_ref().map_err(|miss| miss.reason),
                };
                let mut gaps = BTreeMap::<_, u64>::new();
                for &(addr, samples) in inside.iter().filter(|(_, samples)| *samples > 0) {
                    let entry = placed.and_then(|placed| {
                        let table = placed.binary.shown_already().unwrap_or_else(|| placed.binary.table());
                        placed.entry_in(table, addr.0 - verdict.span.start.0)
                    });
                    *match entry {
                        Ok(entry) if entry.is_named() => &mut self.named,
                        _ => gaps.entry(entry.err().unwrap_or(Reason::NoSymbol)).or_default(),
                    } += samples;
                }
                for (reason, samples) in gaps {
                    let name =
                        verdict.outcome.as_ref().map_or(&replay.timeline().map(id).record.name, |placed| &placed.name);
                    let key = (display_name(name), reason, replay.next_step(id, reason, taken).to_string());
                    *self.unnamed.entry(key).or_default() += samples;
                }
            }
        }
    }

    pub fn summary(self, samples: u64, rewritten_mappings: u64) -> Summary {
        let gaps = self.unnamed.into_iter().map(|((path, reason, next_step), samples)| Gap {
            path,
            samples,
            reason,
            next_step,
        });
        let mut gaps: Vec<_> = gaps.collect();
        gaps.sort_by_key(|gap| std::cmp::Reverse(gap.samples));
        let (nameless, missing): (Vec<_>, _) = gaps.into_iter().partition(|gap| gap.reason == Reason::NoSymbol);
        let (user, available_samples) =
            (samples - self.kernel, self.named + nameless.iter().map(|gap| gap.samples).sum::<u64>());
        Summary {
            samples,
            kernel_samples: self.kernel,
            named_samples: self.named,
            named_percent: percent(self.named, user),
            available_samples,
            available_percent: percent(available_samples, user),
            rewritten_mappings,
            missing,
            nameless,
        }
    }
}

#[derive(Serialize)]
struct Gap {
    path: String,
    samples: u64,
    reason: Reason,
    next_step: String,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    pub samples: u64,
    pub kernel_samples: u64,
    /// User-space samples that perf now gives a function's name.
    named_samples: u64,
    named_percent: f64,
    /// User-space samples whose binary perf now has.
    available_samples: u64,
    available_percent: f64,
    rewritten_mappings: u64,
    /// The binaries that are not there, and those that lack a sampled function's name. Most samples first.
    missing: Vec<Gap>,
    nameless: Vec<Gap>,
}

impl Summary {
    pub fn is_complete(&self) -> bool {
        self.missing.is_empty()
    }

    pub fn tell(&self, name: &str) {
        const MOST: usize = 8;
        let (user, changed) = (self.samples - self.kernel_samples, self.rewritten_mappings);
        if self.samples == 0 {
            return log::warn(format!("{name} has no samples: {NO_SAMPLES}"));
        }
        let done =
            if changed == 0 { "nothing to rewrite".into() } else { format!("rewrote {}", count(changed, "mapping")) };
        if user == 0 {
            return log::info(format!(
                "{name}: {done}; its {} in the kernel",
                if self.samples == 1 { "one sample is".into() } else { format!("{} samples are", self.samples) }
            ));
        }
        // Rounded down, so that 100% means all.
        let [named, available] =
            [self.named_percent, self.available_percent].map(|share| (share * 10.0).floor() / 10.0);
        let mut line = format!("{name}: {done}; perf names {named:.1}% of {}", count(user, "user-space sample"));
        // Beside many fewer names, a high share of binaries would only mislead.
        if available - named < 2.0 {
            line += &format!("; the binary is available for {available:.1}%");
        }
        log::info(line);
        let mut gaps: Vec<_> = self.missing.iter().map(|gap| ("missing for", gap)).collect();
        gaps.extend(
            self.nameless.iter().filter(|gap| percent(gap.samples, user) >= 0.5).map(|gap| ("no name for", gap)),
        );
        gaps.sort_by_key(|(_, gap)| std::cmp::Reverse(gap.samples));
        let mut advised = indexmap::IndexSet::new();
        for (what, Gap { path, samples, reason, next_step }) in gaps.iter().take(MOST) {
            log::info(format!("  {what} {:5.1}%  {path}: {reason}", percent(*samples, user)));
            advised.insert(next_step);
        }
        if gaps.len() > MOST {
            log::info(format!("  and {} more, which `perfmap-gen explain -i` lists", gaps.len() - MOST));
        }
        advised.iter().for_each(|step| log::info(format!("  next: {step}")));
    }
}
