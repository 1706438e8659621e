//! Which images a package holds, and which layers each has.
//!
//! `docker save` lists them in `manifest.json`. An OCI layout lists them in `index.json`, which leads to manifests and
//! to further indexes. Docker 25 and later write both, and each may have images that the other lacks. In podman's
//! `docker-dir` format, `manifest.json` is the manifest of the only image.

use super::package::Package;
use super::tree::Budget;
use crate::base::error::{cause, invalid};
use crate::base::{limits, log};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::collections::{BTreeMap, VecDeque};
use std::{fmt, io};

const DOCKER_LIST: &str = "manifest.json";
const OCI_INDEX: &str = "index.json";
/// The annotations that name an image. The first has the whole name, and the second may have only a tag.
const NAME_ANNOTATIONS: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];
/// As many digits of an ID as `docker images` shows.
const SHORT_ID: usize = 12;

/// An entry of Docker's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: Option<String>,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// An OCI index, which has `manifests`, or a manifest, which has the rest.
#[derive(Deserialize)]
struct OciDocument {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// A reference to a blob.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Descriptor {
    digest: String,
    media_type: Option<String>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("blobs/{}", self.digest.replacen(':', "/", 1))
    }

    /// Its path in a `docker-dir`, which has all the blobs beside the manifest.
    fn flat_path(&self) -> String {
        id_in(&self.digest).into()
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let keys = NAME_ANNOTATIONS.into_iter();
        keys.filter_map(|key| self.annotations.as_ref()?.get(key).cloned())
    }

    /// Signatures and attestations are listed like images, but their layers are not tar files.
    fn is_filesystem(&self) -> bool {
        let media_type = self.media_type.as_ref();
        media_type.is_none_or(|media_type| media_type.contains(".tar"))
    }
}

/// The part of an image's configuration that says where it runs.
#[derive(Clone, Deserialize, PartialEq)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        match &self.variant {
            Some(variant) => write!(f, "/{variant}"),
            None => Ok(()),
        }
    }
}

/// An image, as its manifest describes it.
pub(super) struct Description {
    /// The hash of its configuration, which engines show as its ID.
    id: String,
    names: Vec<String>,
    platform: Option<Platform>,
    /// The names of its layers in the package, the lowest first.
    pub layers: Vec<String>,
}

impl Description {
    /// Whether each term of `choice`, between commas, is one of its names, its platform or the start of its ID.
    pub fn is_chosen_by(&self, choice: &str) -> bool {
        choice.split(',').all(|term| {
            self.names.iter().any(|name| is_short_for(term, name))
                || self.has_platform(term)
                || self.has_id(term)
        })
    }

    fn has_platform(&self, term: &str) -> bool {
        let platform = self.platform.as_ref();
        platform.is_some_and(|platform| format!("{platform}/").starts_with(&format!("{term}/")))
    }

    fn has_id(&self, term: &str) -> bool {
        let digits = term.trim_start_matches("sha256:");
        digits == self.id || (digits.len() >= SHORT_ID && self.id.starts_with(digits))
    }

    /// The plainest choice that picks this image and no other.
    pub fn choice_among(&self, all: &[Self]) -> String {
        let mut choices = self.names.clone();
        if let Some(platform) = &self.platform {
            choices.push(platform.to_string());
            choices.extend(self.names.first().map(|name| format!("{name},{platform}")));
        }
        for choice in choices {
            if all.iter().filter(|it| it.is_chosen_by(&choice)).count() == 1 {
                return choice;
            }
        }
        self.id.chars().take(SHORT_ID).collect()
    }
}

/// Whether `name` is what an engine makes of `short`, which may lack the registry and the tag `latest`.
fn is_short_for(short: &str, name: &str) -> bool {
    let name = format!("/{name}");
    name.ends_with(&format!("/{short}")) || name.ends_with(&format!("/{short}:latest"))
}

/// The images that are in the package whole. There is at least one.
pub(super) fn read(package: &Package, budget: &mut Budget) -> io::Result<Vec<Description>> {
    let mut reader = Reader {
        package,
        budget,
        images: Vec::new(),
        references: 0,
        missing: None,
    };
    let listed = package.document(DOCKER_LIST);
    if listed.is_ok_and(|text| text.trim_ascii_start().starts_with(b"{")) {
        let manifest = reader.parse(DOCKER_LIST)?;
        reader.add_manifest(&manifest, Vec::new(), Descriptor::flat_path)?;
    } else if reader.has(DOCKER_LIST) {
        reader.read_docker_list()?;
    }
    if reader.has(OCI_INDEX) {
        reader.read_oci_index()?;
    }
    if !reader.images.is_empty() {
        return Ok(reader.images);
    }
    Err(invalid(match reader.missing {
        Some(name) => format!("it lacks {name}, which its manifest lists"),
        None => format!("it has no {DOCKER_LIST} or {OCI_INDEX} that lists an image"),
    }))
}

struct Reader<'a> {
    package: &'a Package,
    budget: &'a mut Budget,
    images: Vec<Description>,
    /// How many manifests, names and layers have been listed so far.
    references: usize,
    /// The first part that is listed and is not there.
    missing: Option<String>,
}

impl Reader<'_> {
    fn has(&self, name: &str) -> bool {
        match self.package.part(name) {
            Ok(_) => true,
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }

    /// The same for a part that something lists. An index often lists more platforms than were saved.
    fn has_listed(&mut self, name: &str) -> bool {
        let is_there = self.has(name);
        if !is_there {
            log::debug(format!("an image is left out, since it lacks {name}"));
            self.missing.get_or_insert(name.into());
        }
        is_there
    }

    fn parse<T: DeserializeOwned>(&mut self, name: &str) -> io::Result<T> {
        let parsed = self.package.document(name).and_then(|text| {
            self.budget.spend(text.len())?;
            Ok(serde_json::from_slice(&text)?)
        });
        parsed.map_err(|error| invalid(format!("its {name}: {}", cause(&error))))
    }

    fn count_references(&mut self, more: usize) -> io::Result<()> {
        self.references += more;
        if self.references > limits::IMAGE_REFERENCES {
            return Err(invalid("it lists more images and layers than the limit"));
        }
        Ok(())
    }

    fn read_docker_list(&mut self) -> io::Result<()> {
        let list: Option<Vec<SavedImage>> = self.parse(DOCKER_LIST)?;
        for saved in list.unwrap_or_default() {
            let names = saved.repo_tags.unwrap_or_default();
            let config = saved.config.unwrap_or_default();
            self.add(&config, names, saved.layers.unwrap_or_default())?;
        }
        Ok(())
    }

    fn read_oci_index(&mut self) -> io::Result<()> {
        // Each document that is yet to be read, with the names that the indexes above it have given it.
        let mut pending = VecDeque::from([(OCI_INDEX.to_owned(), Vec::new())]);
        while let Some((path, names)) = pending.pop_front() {
            if !self.has_listed(&path) {
                continue;
            }
            let document: OciDocument = self.parse(&path)?;
            for listed in document.manifests.iter().flatten() {
                let names: Vec<_> = names.iter().cloned().chain(listed.names()).collect();
                self.count_references(1 + names.len())?;
                self.budget.spend(names.iter().map(String::len).sum())?;
                pending.push_back((listed.path(), names));
            }
            self.add_manifest(&document, names, Descriptor::path)?;
        }
        Ok(())
    }

    /// Adds the image that a document describes, if it describes one.
    fn add_manifest(
        &mut self,
        document: &OciDocument,
        names: Vec<String>,
        path_of: fn(&Descriptor) -> String,
    ) -> io::Result<()> {
        if let Some(config) = &document.config
            && let Some(layers) = &document.layers
            && layers.iter().all(Descriptor::is_filesystem)
        {
            self.add(
                &path_of(config),
                names,
                layers.iter().map(path_of).collect(),
            )?;
        }
        Ok(())
    }

    fn add(&mut self, config: &str, mut names: Vec<String>, layers: Vec<String>) -> io::Result<()> {
        self.count_references(1 + names.len() + layers.len())?;
        if !layers.iter().all(|layer| self.has_listed(layer)) {
            return Ok(());
        }
        let id = id_in(config);
        let mut known = self.images.iter_mut();
        if let Some(same) = known.find(|image| image.id == id && image.layers == layers) {
            same.names.append(&mut names);
            return Ok(());
        }
        let platform = self.parse(config).ok();
        self.images.push(Description {
            id: id.into(),
            names,
            platform,
            layers,
        });
        Ok(())
    }
}

/// The hash in the name of a configuration: `HASH.json`, `sha256:HASH` or `blobs/sha256/HASH`.
fn id_in(config: &str) -> &str {
    let last = config.rsplit(['/', ':']).next().unwrap_or_default();
    last.trim_end_matches(".json")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(id: &str, name: &str, architecture: &str) -> Description {
        Description {
            id: id.repeat(64),
            names: vec![name.into()],
            platform: Some(Platform {
                os: "linux".into(),
                architecture: architecture.into(),
                variant: (architecture == "arm64").then(|| "v8".into()),
            }),
            layers: Vec::new(),
        }
    }

    #[test]
    fn an_image_is_chosen_by_its_name_its_platform_or_its_id() {
        let image = image("a", "example.com/shop/cart:latest", "arm64");
        for choice in [
            "cart",
            "shop/cart:latest",
            "example.com/shop/cart",
            "linux/arm64",
            "cart,linux/arm64/v8",
            "aaaaaaaaaaaa",
        ] {
            assert!(image.is_chosen_by(choice), "{choice}");
        }
        for choice in ["", "art", "cart:v1", "linux/arm", "cart,linux/amd64", "a"] {
            assert!(!image.is_chosen_by(choice), "{choice}");
        }
    }

    #[test]
    fn the_choice_that_is_shown_picks_one_image() {
        let all = [
            image("a", "one", "amd64"),
            image("b", "two", "amd64"),
            image("c", "two", "arm64"),
            image("d", "two", "s390x"),
            image("e", "two", "s390x"),
        ];
        let choices = all.each_ref().map(|image| image.choice_among(&all));
        let expected = ["one", "two,linux/amd64", "linux/arm64/v8"];
        assert_eq!(choices[..3], expected);
        assert_eq!(choices[3], "dddddddddddd");
    }
}
