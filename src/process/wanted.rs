//! Which containers the user's names and IDs mean.

use crate::error::{Error, Result};
use crate::id::Container;
use std::collections::BTreeSet;

const MOST_LISTED: usize = 30;

/// `--container` and `--pod`.
#[derive(Clone, Default)]
pub(crate) struct Wanted {
    /// Names, IDs, or the starts of IDs.
    pub containers: Vec<String>,
    pub pods: Vec<String>,
}

fn listing(error: Error, items: impl IntoIterator<Item = String>) -> Error {
    let items: BTreeSet<_> = items.into_iter().collect();
    let more = items.len().checked_sub(MOST_LISTED).filter(|&more| more > 0).map(|more| format!("and {more} more"));
    items.into_iter().take(MOST_LISTED).chain(more).fold(error, Error::detail)
}

/// The whole matches if there are any, and else the partial ones.
fn best<'a>(all: &[&'a Container], fit: impl Fn(&Container) -> Option<bool>) -> Vec<&'a Container> {
    let best = all.iter().filter_map(|container| fit(container)).max();
    all.iter().copied().filter(|container| best.is_some() && fit(container) == best).collect()
}

impl Wanted {
    pub fn is_empty(&self) -> bool {
        self.containers.is_empty() && self.pods.is_empty()
    }

    /// What each value matches. With pods, a name means a container in those, and then stands for its pod.
    fn matches<'a>(&self, all: &'a [Container]) -> [Vec<Vec<&'a Container>>; 2] {
        let all: Vec<_> = all.iter().collect();
        let pods: Vec<_> = self.pods.iter().map(|pod| best(&all, |container| container.fits_pod(pod))).collect();
        let containers = self.containers.iter().map(|wanted| {
            let fit = |container: &Container| {
                Some(container.has_name(wanted)).filter(|&whole| whole || container.id.starts_with(wanted))
            };
            best(&if pods.is_empty() { all.clone() } else { pods.concat() }, fit)
        });
        [containers.collect(), pods]
    }

    pub fn among<'a>(&self, all: &'a [Container]) -> Vec<&'a Container> {
        let [containers, pods] = self.matches(all);
        if self.containers.is_empty() { pods.concat() } else { containers.concat() }
    }

    /// Fails if a value could mean several.
    pub fn check_clear(&self, all: &[Container]) -> Result<()> {
        let [containers, pods] = self.matches(all);
        for (wanted, found) in self.pods.iter().zip(pods) {
            let pods: BTreeSet<_> = found.iter().filter_map(|container| container.pod.clone()).collect();
            if pods.len() > 1 {
                return Err(listing(Error::new(format!("{wanted} could mean {} pods", pods.len())), pods)
                    .help("give all of NAMESPACE/NAME"));
            }
        }
        match self.containers.iter().zip(containers).find(|(_, found)| found.len() > 1) {
            Some((wanted, found)) if found[0].has_name(wanted) => {
                let error = Error::new(format!("{wanted} is the name of {} containers", found.len()));
                Err(listing(error, found.iter().map(ToString::to_string)).help("add --pod, or give the ID"))
            }
            Some((wanted, found)) => {
                let error = Error::new(format!("{wanted} is the start of {} container IDs", found.len()));
                Err(listing(error, found.iter().map(|container| container.id.clone())).help("give more of the ID"))
            }
            None => Ok(()),
        }
    }

    /// Fails if a value matches none. `place` is where they were looked for.
    pub fn check_found(&self, all: &[Container], place: &str) -> Result<()> {
        let [containers, pods] = self.matches(all);
        let missing = |wanted: &[String], found: &[Vec<_>]| {
            wanted.iter().zip(found).find(|(_, found)| found.is_empty()).map(|(wanted, _)| wanted.clone())
        };
        let (what, there): (_, Vec<_>) = match (missing(&self.pods, &pods), missing(&self.containers, &containers)) {
            (Some(pod), _) => {
                (format!("pod {pod}"), all.iter().filter_map(|container| container.pod.clone()).collect())
            }
            (None, Some(container)) => {
                (format!("container {container}"), all.iter().map(ToString::to_string).collect())
            }
            (None, None) => return Ok(()),
        };
        Err(listing(
            Error::new(format!(
                "no {what} is {place}{}",
                if there.is_empty() { ", nor any other" } else { "; these are:" }
            )),
            there,
        ))
    }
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
        .map(|(id, name, pod)| Container { id: id.into(), name: Some(name.into()), pod: Some(pod.into()) });
        let meant = |containers: &str, pods: &str| {
            let [containers, pods] = [containers, pods].map(|list| list.split_whitespace().map(String::from).collect());
            let wanted = Wanted { containers, pods };
            let ids = || wanted.among(&all).iter().map(|container| &*container.id).collect();
            wanted
                .check_clear(&all)
                .and(wanted.check_found(&all, "here"))
                .map_or_else(|error| error.to_string(), |()| ids())
        };
        assert_eq!(
            [meant("db", ""), meant("cd", ""), meant("", "shop/cart"), meant("app", "cart-")],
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
