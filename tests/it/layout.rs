//! The source's directories import in one direction.

use std::fs;
use std::path::{Path, PathBuf};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// The top-level modules, in the order in which `lib.rs` declares them.
fn layers() -> Vec<String> {
    let library = fs::read_to_string(format!("{SOURCE}/lib.rs")).unwrap();
    library
        .lines()
        .filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';'))
        .map(str::to_owned)
        .collect()
}

fn files_of(module: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(module) else {
        return vec![module.with_extension("rs")];
    };
    entries
        .flat_map(|entry| files_of(&entry.unwrap().path()))
        .collect()
}

/// The top-level module in each `crate::` path of a file.
fn imports(text: &str) -> impl Iterator<Item = &str> {
    let paths = text.split("crate::").skip(1);
    paths.map(|path| path.split([':', ')', ';']).next().unwrap())
}

#[test]
fn a_directory_imports_only_from_those_above_it() {
    let layers = layers();
    assert!(layers.len() > 10, "{layers:?}");
    for (index, layer) in layers.iter().enumerate() {
        for file in files_of(&Path::new(SOURCE).join(layer)) {
            let text = fs::read_to_string(&file).unwrap();
            for imported in imports(&text) {
                assert!(
                    layers[..=index].iter().any(|allowed| allowed == imported),
                    "{} imports crate::{imported}",
                    file.display()
                );
            }
        }
    }
}
