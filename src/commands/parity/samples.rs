//! Our name for the address of each sample against stock perf's.

use super::compare::{Comparer, NameAgreement, SampledAddress};
use super::script::{PerfNameId, PerfNames, PerfSamples};
use crate::base::addr::ProcessAddr;
use crate::base::error::{Error, Result};
use crate::base::text::{count, percent};
use crate::perfdata::recording::Recording;
use crate::resolve::Resolver;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;

const EXAMPLES_OF_EACH_KIND: usize = 5;

/// The lines of the text, in order.
const AGREEMENTS: [(NameAgreement, &str); 8] = [
    (NameAgreement::Same, "the same"),
    (NameAgreement::Alias, "aliases of one function"),
    (
        NameAgreement::MarkedOnlyByUs,
        "marked as unproven only by us",
    ),
    (NameAgreement::OnlyOurs, "named only by us"),
    (NameAgreement::OnlyPerf, "named only by perf"),
    (NameAgreement::Conflict, "in conflict"),
    (NameAgreement::Unnamed, "named by neither"),
    (NameAgreement::NotShown, "not shown by perf"),
];

pub(super) struct SampleParity {
    pub total: u64,
    pub counts: BTreeMap<NameAgreement, u64>,
    /// The share of samples for which perf has a name that we lack, or a different one.
    pub mismatch_percent: f64,
    /// The most frequent differences of each kind.
    pub examples: Vec<NameExample>,
}

#[derive(Serialize)]
pub(super) struct NameExample {
    kind: NameAgreement,
    samples: u64,
    address: String,
    ours: Option<String>,
    perf: Option<String>,
}

/// Our name and perf's for some samples.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NamePair<'a> {
    agreement: NameAgreement,
    ours: Option<String>,
    perf: Option<&'a str>,
}

/// The samples that have one [`NamePair`].
struct PairSamples {
    count: u64,
    lowest_addr: ProcessAddr,
}

impl SampleParity {
    pub fn of(
        recording: &Recording,
        comparer: &mut Comparer<'_>,
        perf_samples: &PerfSamples,
        names: &PerfNames,
    ) -> Result<Self> {
        let mut counts = BTreeMap::from(AGREEMENTS.map(|(agreement, _)| (agreement, 0)));
        let mut pairs = BTreeMap::new();
        let groups = group_samples(recording, comparer.resolver, perf_samples)?;
        for ((address, perf_name), samples) in groups {
            let perf_name = perf_name.map(|id| names.get(id));
            let comparison = comparer.compare(address, perf_name);
            *counts.entry(comparison.agreement).or_default() += samples;
            let pair = NamePair {
                agreement: comparison.agreement,
                ours: comparison.our_name,
                perf: perf_name.filter(|name| !name.is_empty()),
            };
            let with_pair = pairs.entry(pair).or_insert(PairSamples {
                count: 0,
                lowest_addr: address.addr,
            });
            with_pair.count += samples;
            with_pair.lowest_addr = with_pair.lowest_addr.min(address.addr);
        }

        let total: u64 = counts.values().sum();
        if total > 0 && counts[&NameAgreement::NotShown] == total {
            return Err(Error::new("perf printed none of the recording's samples")
                .help("check that `perf script` reads this file"));
        }
        let mismatches = counts[&NameAgreement::Conflict] + counts[&NameAgreement::OnlyPerf];
        Ok(Self {
            total,
            counts,
            mismatch_percent: percent(mismatches, total),
            examples: choose_examples(pairs),
        })
    }

    pub fn text(&self) -> String {
        let mut text = format!("{}\n", count(self.total, "sample"));
        for (agreement, label) in AGREEMENTS {
            let samples = self.counts[&agreement];
            let share = percent(samples, self.total);
            _ = writeln!(text, "{samples:9} {share:6.2}%  {label}");
            for example in &self.examples {
                if example.kind != agreement {
                    continue;
                }
                _ = writeln!(
                    text,
                    "{:19}{} at {}: we have {}, perf has {}",
                    "",
                    example.samples,
                    example.address,
                    example.ours.as_deref().unwrap_or("nothing"),
                    example.perf.as_deref().unwrap_or("nothing")
                );
            }
        }
        text
    }
}

/// The number of samples that have each address and each name from perf.
type SampleGroups = FxHashMap<(SampledAddress, Option<PerfNameId>), u64>;

/// Groups the samples, so that each case is compared only once.
fn group_samples(
    recording: &Recording,
    resolver: &Resolver<'_>,
    perf_samples: &PerfSamples,
) -> Result<SampleGroups> {
    let mut cursor = resolver.cursor();
    let mut groups = SampleGroups::default();
    recording.for_each_sample(&resolver.session, "comparing", |sample, _| {
        let space = cursor.space(sample.pid, sample.time);
        let address =
            SampledAddress::locate(&mut cursor, space, sample.mode, sample.ip, sample.time);
        let perf_name = perf_samples.name_of(sample);
        *groups.entry((address, perf_name)).or_default() += 1;
    })?;
    Ok(groups)
}

fn choose_examples(pairs: BTreeMap<NamePair<'_>, PairSamples>) -> Vec<NameExample> {
    let mut pairs = Vec::from_iter(pairs);
    pairs.sort_by_key(|(pair, samples)| (pair.agreement, Reverse(samples.count)));
    let mut examples = Vec::new();
    for of_one_kind in pairs.chunk_by(|(a, _), (b, _)| a.agreement == b.agreement) {
        for (pair, samples) in of_one_kind.iter().take(EXAMPLES_OF_EACH_KIND) {
            if matches!(pair.agreement, NameAgreement::Same | NameAgreement::Unnamed) {
                continue;
            }
            examples.push(NameExample {
                kind: pair.agreement,
                samples: samples.count,
                address: format!("{:?}", samples.lowest_addr),
                ours: pair.ours.clone(),
                perf: pair.perf.map(String::from),
            });
        }
    }
    examples
}
