//! Listing the layers of images, and extracting files from them.

use super::manifest::Description;
use super::package::{Package, Part, PartReader};
use super::tree::{Budget, Tree};
use crate::base::error::{cause, invalid};
use crate::base::limits;
use crate::base::log::{self, Progress};
use crate::base::sync::lock;
use crate::base::text::count;
use crate::store::decompress::is_compressed;
use crate::store::tar_walk::{Extent, Member};
use crate::sys::blob::Blob;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter};
use std::sync::Mutex;

/// The bytes that may be extracted from even the smallest image.
const BASE_ALLOWANCE: u64 = 256 << 20;
const BUFFER_SIZE: usize = 256 << 10;

/// A regular file in a layer. These sort in the order that one pass meets them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LayerFile {
    layer: usize,
    pub extent: Extent,
}

struct Layer {
    /// Its name in the package, for messages.
    name: String,
    part: Part,
    /// Whether its files can be read where they are, since nothing around them is compressed.
    is_plain: bool,
}

pub(super) struct Layers {
    /// The flag that named their package.
    flag: String,
    layers: Vec<Layer>,
    extracted: Mutex<Extracted>,
}

struct Extracted {
    files: FxHashMap<LayerFile, Blob>,
    /// How many more bytes may be extracted.
    allowance: u64,
}

impl Layers {
    /// The layers of these images, and the files of each image. A layer that several have is read once.
    pub fn stack(
        flag: String,
        package: &Package,
        images: &[&Description],
        budget: &mut Budget,
    ) -> io::Result<(Self, Vec<Tree<LayerFile>>)> {
        let mut distinct = FxHashMap::default();
        let mut key_of_name = FxHashMap::default();
        for name in images.iter().flat_map(|image| &image.layers) {
            if key_of_name.contains_key(name) {
                continue;
            }
            let layer = Layer::find(package, name)?;
            key_of_name.insert(name, layer.part.key());
            distinct.entry(layer.part.key()).or_insert(layer);
        }
        let mut layers: Vec<Layer> = distinct.into_values().collect();
        layers.sort_by_key(|layer| (layer.part.position(), layer.name.clone()));
        let mut number_of_key = FxHashMap::default();
        for (number, layer) in layers.iter().enumerate() {
            number_of_key.insert(layer.part.key(), number);
        }

        let stored_size = layers.iter().map(|layer| layer.part.stored_size()).sum();
        let listings = list_all(&layers, stored_size, budget)?;
        let mut trees = Vec::new();
        for image in images {
            let mut tree = Tree::new();
            for name in &image.layers {
                let layer = number_of_key[&key_of_name[name]];
                let file_at = |extent| LayerFile { layer, extent };
                tree.apply(&listings[layer], file_at, budget)?;
            }
            trees.push(tree);
        }

        let allowance = limits::EXPANSION.saturating_mul(stored_size);
        let extracted = Mutex::new(Extracted {
            files: FxHashMap::default(),
            allowance: allowance.saturating_add(BASE_ALLOWANCE).min(limits::FILE),
        });
        let layers = Self {
            flag,
            layers,
            extracted,
        };
        Ok((layers, trees))
    }

    /// A file's content, if that can be read without a pass over its layer.
    pub fn extracted(&self, file: LayerFile) -> Option<Blob> {
        let layer = &self.layers[file.layer];
        if let Part::File(tar) = &layer.part
            && layer.is_plain
        {
            return Some(on_its_own(tar, file.extent));
        }
        lock(&self.extracted).files.get(&file).cloned()
    }

    /// Extracts a file, and in the same pass as many of the `expected` ones as the limit allows.
    pub fn extract(&self, file: LayerFile, expected: BTreeSet<LayerFile>) -> io::Result<Blob> {
        let mut extracted = lock(&self.extracted);
        let mut allowance = extracted.allowance;
        let mut wanted = BTreeSet::new();
        for next in [file].into_iter().chain(expected) {
            if !self.layers[next.layer].is_plain
                && !extracted.files.contains_key(&next)
                && next.extent.size <= allowance
                && wanted.insert(next)
            {
                allowance -= next.extent.size;
            }
        }
        if !wanted.is_empty() {
            let files = self
                .copy_out(&wanted)
                .inspect_err(|error| self.warn(error))?;
            extracted.files.extend(files);
            extracted.allowance = allowance;
        }
        let content = extracted.files.get(&file).cloned().ok_or_else(|| {
            invalid("it expands beyond the limit; if you trust it, unpack it and use --symfs")
        });
        content.inspect_err(|error| self.warn(error))
    }

    /// A file that cannot be extracted is only one of the places that are tried, so nothing else would say why.
    fn warn(&self, error: &io::Error) {
        log::warn(format!(
            "cannot extract a file from {} into {} ($TMPDIR): {}",
            self.flag,
            std::env::temp_dir().display(),
            cause(error)
        ));
    }

    /// Copies files, one after another, into a temporary file that has no name.
    fn copy_out(&self, wanted: &BTreeSet<LayerFile>) -> io::Result<Vec<(LayerFile, Blob)>> {
        let wanted: Vec<LayerFile> = wanted.iter().copied().collect();
        let mut out = BufWriter::with_capacity(BUFFER_SIZE, tempfile::tempfile()?);
        let mut reader = PartReader::default();
        for in_one_layer in wanted.chunk_by(|one, other| one.layer == other.layer) {
            let mut tar = reader.open(&self.layers[in_one_layer[0].layer].part)?;
            for file in in_one_layer {
                tar.copy(file.extent, &mut out)?;
            }
        }
        let out: File = out.into_inner()?;
        let copies = Blob::from_file(out)?.spare_descriptor();
        log::debug(format!(
            "{}: extracted {} ({})",
            self.flag,
            count(wanted.len(), "file"),
            count(copies.len(), "byte")
        ));

        let mut files = Vec::new();
        let mut offset = 0;
        for file in wanted {
            let size = file.extent.size;
            files.push((file, on_its_own(&copies, Extent { offset, size })));
            offset += size;
        }
        Ok(files)
    }
}

/// A part of `whole` as a file of its own. It has neither the inode nor the times of `whole`, which say nothing about
/// the file that a process mapped.
fn on_its_own(whole: &Blob, extent: Extent) -> Blob {
    Blob::join(vec![whole.slice(extent.offset, extent.size)])
}

impl Layer {
    fn find(package: &Package, name: &str) -> io::Result<Self> {
        let part = package.part(name).map_err(|error| in_layer(name, &error))?;
        Ok(Self {
            name: name.into(),
            is_plain: matches!(&part, Part::File(file) if !is_compressed(file)),
            part,
        })
    }

    fn list(&self, reader: &mut PartReader, budget: &mut Budget) -> io::Result<Vec<Member>> {
        let mut tar = reader.open(&self.part)?;
        let mut members = Vec::new();
        while let Some(member) = tar.next_member()? {
            budget.spend_on_member(&member)?;
            members.push(member);
        }
        Ok(members)
    }
}

/// The members of each layer.
fn list_all(
    layers: &[Layer],
    stored_size: u64,
    budget: &mut Budget,
) -> io::Result<Vec<Vec<Member>>> {
    let mut progress = Progress::new("reading the image", stored_size);
    let mut reader = PartReader::default();
    let mut listings = Vec::new();
    for layer in layers {
        let members = layer.list(&mut reader, budget);
        listings.push(members.map_err(|error| in_layer(&layer.name, &error))?);
        progress.advance(layer.part.stored_size());
    }
    Ok(listings)
}

fn in_layer(name: &str, error: &io::Error) -> io::Error {
    invalid(format!("its layer {name}: {}", cause(error)))
}
