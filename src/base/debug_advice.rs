//! The next step for code whose binary was found, but is stripped.

use crate::base::packaging::{Package, PackageFormat, Packaging};
use crate::base::reason::{Reason, StepsTaken};
use std::collections::BTreeSet;

const GET_THE_BINARY: &str = "a debug file needs its binary, which is not on this machine; run `perfmap-gen pack` \
                              where the recording was made, or give the binary with --binary or --image";

/// Words the command that gets the missing debug files.
#[derive(Clone, Default)]
pub(crate) struct DebugAdvisor {
    pub taken: StepsTaken,
    /// The arguments of perfmap-gen that would do this work again, as they are typed.
    pub rerun: String,
}

impl DebugAdvisor {
    /// The steps that get the debug files of all these binaries. Binaries that need the same step share it.
    pub fn steps<'a>(&self, binaries: impl IntoIterator<Item = &'a Packaging>) -> Vec<String> {
        let mut servers = BTreeSet::new();
        let mut packages = Vec::new();
        let mut has_unpackaged = false;
        let mut has_missing = false;
        for packaging in binaries {
            if packaging.is_binary_missing {
                has_missing = true;
            } else if let Some(server) = packaging.debuginfod_server()
                && !self.taken.distribution_servers
            {
                servers.insert(server);
            } else if let Some(package) = &packaging.package
                && package.debug_package.is_some()
            {
                packages.push(package);
            } else {
                has_unpackaged = true;
            }
        }
        let mut steps = Vec::new();
        if !servers.is_empty() {
            steps.push(format!(
                "run `perfmap-gen --debuginfod distro {}`, which sends build IDs to {}; or give it the debug packages of exactly these versions with --debug-dir",
                self.rerun,
                Vec::from_iter(servers).join(" and ")
            ));
        }
        for format in [PackageFormat::Deb, PackageFormat::Apk, PackageFormat::Rpm] {
            steps.extend(self.download_step(format, &packages));
        }
        if has_missing {
            steps.push(GET_THE_BINARY.into());
        }
        if has_unpackaged {
            steps.push(Reason::NoSymbol.next_step(self.taken).into());
        }
        steps
    }

    pub fn step(&self, binary: &Packaging) -> String {
        self.steps([binary]).concat()
    }

    /// How to download the debug packages of those `packages` that have this format, if any has.
    fn download_step(&self, format: PackageFormat, packages: &[&Package]) -> Option<String> {
        let mut wanted = BTreeSet::new();
        for package in packages.iter().filter(|package| package.format == format) {
            let name = package.debug_package.as_ref()?;
            wanted.insert(match format {
                PackageFormat::Deb => format!("{name}={}", package.version),
                PackageFormat::Rpm => format!("{name}-{}", package.version),
                PackageFormat::Apk | PackageFormat::Other => name.to_string(),
            });
        }
        if wanted.is_empty() {
            return None;
        }
        let wanted = Vec::from_iter(wanted).join(" ");
        let (download, directory) = match format {
            PackageFormat::Deb => ("apt-get download", "."),
            PackageFormat::Apk => ("apk fetch", "."),
            PackageFormat::Rpm | PackageFormat::Other => {
                ("dnf install --enablerepo='*debug*'", "/usr/lib/debug")
            }
        };
        let mut step = format!("run `{download} {wanted}` on that distribution");
        if wanted.contains("-dbgsym") {
            step += ", with its archive of -dbgsym packages among apt's sources";
        }
        Some(format!(
            "{step}; then run `perfmap-gen --debug-dir {directory} {}` with those files",
            self.rerun
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn packaged(distribution: &str, format: &str, debug_package: &str) -> Packaging {
        let package = json!({ "format": format, "name": "a", "version": "1:2", "debug_package": debug_package });
        let packaging = json!({ "distribution": { "id": distribution }, "package": package });
        serde_json::from_value(packaging).unwrap()
    }

    fn advisor(distribution_servers: bool) -> DebugAdvisor {
        DebugAdvisor {
            taken: StepsTaken {
                distribution_servers,
                ..StepsTaken::default()
            },
            rerun: "report".into(),
        }
    }

    #[test]
    fn the_server_comes_first_and_the_packages_once_it_has_failed() {
        let binaries = [
            packaged("debian", "deb", "libc6-dbg"),
            packaged("debian", "deb", "zlib1g-dbgsym"),
            packaged("debian", "deb", "libc6-dbg"),
        ];
        let first = advisor(false).steps(&binaries);
        assert_eq!(first.len(), 1);
        assert!(first[0].starts_with("run `perfmap-gen --debuginfod distro report`"));

        let second = advisor(true).steps(&binaries);
        assert_eq!(second.len(), 1);
        assert!(second[0].starts_with("run `apt-get download libc6-dbg=1:2 zlib1g-dbgsym=1:2`"));
        assert!(second[0].contains("`perfmap-gen --debug-dir . report`"));
    }

    #[test]
    fn no_server_is_advised_where_we_know_none() {
        let alpine = advisor(false).step(&packaged("alpine", "apk", "musl-dbg"));
        assert!(alpine.starts_with("run `apk fetch musl-dbg`"), "{alpine}");
        let own = advisor(false).step(&Packaging::default());
        assert_eq!(own, Reason::NoSymbol.advice());
    }
}
