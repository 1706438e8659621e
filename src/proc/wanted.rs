//! Which containers the user's names and IDs mean.

use crate::base::error::{Error, Result};
use crate::base::id::Container;
use std::collections::BTreeSet;

/// The most containers or pods that an error lists.
const MOST_LISTED: usize = 30;

/// The values of `--container` and `--pod`.
#[derive(Clone, Default)]
pub(crate) struct WantedContainers {
    /// Names, IDs, or the starts of IDs.
    pub containers: Vec<String>,
    /// Each is `[NAMESPACE/]NAME`, or the start of that.
    pub pods: Vec<String>,
}

/// How well a value fits a container. Each is better than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NameMatch {
    None,
    Prefix,
    Whole,
}

/// The containers that each value matches, in the order of the values.
struct WantedMatches<'a> {
    containers: Vec<Vec<&'a Container>>,
    pods: Vec<Vec<&'a Container>>,
}

impl WantedContainers {
    pub fn is_empty(&self) -> bool {
        self.containers.is_empty() && self.pods.is_empty()
    }

    fn matches<'a>(&self, all: &'a [Container]) -> WantedMatches<'a> {
        let mut candidates: Vec<_> = all.iter().collect();
        let mut pods = Vec::new();
        for wanted in &self.pods {
            pods.push(best_matches(&candidates, wanted, match_pod));
        }
        // Together with `--pod`, a `--container` means one in those pods.
        if !pods.is_empty() {
            candidates = pods.concat();
        }
        let mut containers = Vec::new();
        for wanted in &self.containers {
            containers.push(best_matches(&candidates, wanted, match_container));
        }
        WantedMatches { containers, pods }
    }

    /// The containers that are meant. A pod stands for all of its containers, unless some are named.
    pub fn among<'a>(&self, all: &'a [Container]) -> Vec<&'a Container> {
        let matches = self.matches(all);
        if self.containers.is_empty() {
            matches.pods.concat()
        } else {
            matches.containers.concat()
        }
    }

    /// Fails if a value could mean several containers or pods.
    pub fn check_unambiguous(&self, all: &[Container]) -> Result<()> {
        let matches = self.matches(all);
        for (wanted, found) in self.pods.iter().zip(matches.pods) {
            let pods: BTreeSet<_> = found
                .iter()
                .filter_map(|container| container.pod.clone())
                .collect();
            if pods.len() > 1 {
                let error = Error::new(format!("{wanted} could mean {} pods", pods.len()));
                return Err(with_list(error, pods).help("give all of NAMESPACE/NAME"));
            }
        }
        for (wanted, found) in self.containers.iter().zip(matches.containers) {
            if found.len() > 1 {
                return Err(ambiguous_container(wanted, &found));
            }
        }
        Ok(())
    }

    /// Fails if a value matches nothing. `place` is where the containers were looked for.
    pub fn check_found(&self, all: &[Container], place: &str) -> Result<()> {
        let matches = self.matches(all);
        for (wanted, found) in self.pods.iter().zip(matches.pods) {
            if found.is_empty() {
                let pods = all
                    .iter()
                    .filter_map(|container| container.pod.clone())
                    .collect();
                return Err(not_found(&format!("pod {wanted}"), place, pods));
            }
        }
        for (wanted, found) in self.containers.iter().zip(matches.containers) {
            if found.is_empty() {
                let containers = all.iter().map(ToString::to_string).collect();
                return Err(not_found(&format!("container {wanted}"), place, containers));
            }
        }
        Ok(())
    }
}

fn match_container(container: &Container, wanted: &str) -> NameMatch {
    if container.has_name(wanted) {
        NameMatch::Whole
    } else if container.id.starts_with(wanted) {
        NameMatch::Prefix
    } else {
        NameMatch::None
    }
}

fn match_pod(container: &Container, wanted: &str) -> NameMatch {
    let Some(pod) = &container.pod else {
        return NameMatch::None;
    };
    // `wanted` is in lower case. So are the names of Kubernetes, but podman's need not be.
    let pod = &*pod.to_lowercase();
    let own = match pod.split_once('/') {
        _ if wanted.contains('/') => pod,
        Some((_namespace, name)) => name,
        None => return NameMatch::None,
    };
    if own == wanted {
        NameMatch::Whole
    } else if own.starts_with(wanted) {
        NameMatch::Prefix
    } else {
        NameMatch::None
    }
}

/// The whole matches if there are any, and else the partial ones.
fn best_matches<'a>(
    candidates: &[&'a Container],
    wanted: &str,
    rate: fn(&Container, &str) -> NameMatch,
) -> Vec<&'a Container> {
    let best = candidates
        .iter()
        .map(|container| rate(container, wanted))
        .max();
    let Some(best @ (NameMatch::Prefix | NameMatch::Whole)) = best else {
        return Vec::new();
    };
    let mut found = candidates.to_vec();
    found.retain(|container| rate(container, wanted) == best);
    found
}

/// `found` has at least two containers, which match equally well.
fn ambiguous_container(wanted: &str, found: &[&Container]) -> Error {
    let count = found.len();
    if found[0].has_name(wanted) {
        let error = Error::new(format!("{wanted} is the name of {count} containers"));
        let containers = found.iter().map(ToString::to_string).collect();
        with_list(error, containers).help("add --pod, or give the ID")
    } else {
        let error = Error::new(format!("{wanted} is the start of {count} container IDs"));
        let ids = found.iter().map(|container| container.id.clone()).collect();
        with_list(error, ids).help("give more of the ID")
    }
}

fn not_found(what: &str, place: &str, others: BTreeSet<String>) -> Error {
    if others.is_empty() {
        return Error::new(format!("no {what} is {place}, and no others were found"));
    }
    with_list(
        Error::new(format!("no {what} is {place}; the others are:")),
        others,
    )
}

fn with_list(mut error: Error, items: BTreeSet<String>) -> Error {
    let left_out = items.len().saturating_sub(MOST_LISTED);
    for item in items.into_iter().take(MOST_LISTED) {
        error = error.detail(item);
    }
    if left_out > 0 {
        error = error.detail(format!("and {left_out} more"));
    }
    error
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_names_win_and_pods_narrow_them() {
        let all = [
            ("ab1", "db", "shop/cart"),
            ("ab2", "app", "shop/cart"),
            ("db3", "app", "shop/cart-2"),
            ("cd4", "app", "test/cart"),
        ]
        .map(|(id, name, pod)| Container {
            id: id.into(),
            name: Some(name.into()),
            pod: Some(pod.into()),
        });
        let meant = |containers: &str, pods: &str| {
            let [containers, pods] =
                [containers, pods].map(|list| list.split_whitespace().map(String::from).collect());
            let wanted = WantedContainers { containers, pods };
            let ids = || {
                wanted
                    .among(&all)
                    .iter()
                    .map(|container| &*container.id)
                    .collect()
            };
            wanted
                .check_unambiguous(&all)
                .and(wanted.check_found(&all, "here"))
                .map_or_else(|error| error.to_string(), |()| ids())
        };
        assert_eq!(
            [
                meant("db", ""),
                meant("cd", ""),
                meant("", "shop/cart"),
                meant("app", "cart-")
            ],
            ["ab1", "cd4", "ab1ab2", "db3"]
        );
        for (error, listed) in [
            (meant("app", ""), "app (db3) in pod shop/cart-2"),
            (meant("ab", ""), "ab2"),
            (meant("", "cart"), "test/cart"),
            (meant("web", ""), "db (ab1)"),
        ] {
            assert!(error.contains(listed), "{error}");
        }
    }
}
