//! Whole packages, made in memory, through [`open`].

use super::*;
use serde_json::{Value, json};
use std::fs;

type Files<'a> = &'a [(&'a str, &'a [u8])];

fn tar_of(files: Files<'_>) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, name, *content).unwrap();
    }
    builder.into_inner().unwrap()
}

fn compressed(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn text(json: Value) -> Vec<u8> {
    json.to_string().into_bytes()
}

/// What `docker save` makes of two layers. The upper one comes first in the file.
fn saved(lower: &[u8], upper: &[u8]) -> Vec<u8> {
    let list =
        text(json!([{ "Config": "c.json", "RepoTags": null, "Layers": ["lower", "upper"] }]));
    tar_of(&[("upper", upper), ("lower", lower), ("manifest.json", &list)])
}

/// Opens a package with `suffix` after its path.
fn open_bytes(package: &[u8], suffix: &str) -> Result<Vec<Image>> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("a:b");
    fs::write(&path, package).unwrap();
    open(format!("{}{suffix}", path.display()).as_ref())
}

fn read(root: &Root, path: &str) -> String {
    io::read_to_string(root.open(path.as_ref()).unwrap().into_reader()).unwrap()
}

#[track_caller]
fn assert_refused(package: &[u8], message: &str) {
    let error = open_bytes(package, "").err().unwrap().to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn files_are_read_in_any_order_whatever_is_compressed() {
    let lower = tar_of(&[("bin/a", b"old"), ("bin/b", b"two"), ("bin/c", b"")]);
    let upper = tar_of(&[("bin/a", b"one"), ("bin/.wh.c", b"")]);
    let plain = saved(&lower, &upper);
    let mixed = saved(&compressed(&lower), &upper);
    for package in [compressed(&plain), compressed(&mixed), plain, mixed] {
        let images = open_bytes(&package, "").unwrap();
        let root = &images[0].root;
        assert_eq!(read(root, "/bin/b"), "two");
        assert_eq!(read(root, "/bin/a"), "one");
        assert!(root.open("/bin/a".as_ref()).unwrap().stamp().is_none());

        let bin = root.enter("/bin".as_ref()).unwrap();
        assert_eq!(bin.names(), ["a", "b"].map(Name::new));
        assert_eq!(read(&bin, "b"), "two");
        assert!(root.enter("/bin/a".as_ref()).is_err());
    }
}

#[test]
fn only_what_is_opened_or_expected_is_extracted() {
    let lower = tar_of(&[("opened", b"1"), ("other", b"2"), ("listed/file", b"3")]);
    let upper = tar_of(&[("expected", b"4")]);
    let images = open_bytes(&compressed(&saved(&lower, &upper)), "").unwrap();
    let Image { root, files, .. } = &images[0];
    let is_extracted = |path: &str| {
        let file = files.tree.file(path.as_bytes()).unwrap();
        files.layers.extracted(file).is_some()
    };
    images[0].expect("/expected".as_ref());
    root.enter("listed".as_ref()).unwrap().names();
    assert!(!is_extracted("expected"));
    assert_eq!(read(root, "opened"), "1");
    assert!(is_extracted("expected") && is_extracted("listed/file"));
    assert!(!is_extracted("other"));
    assert_eq!(read(root, "expected"), "4");
}

fn oci_manifest(config: &str, layer: &str, media_type: &str) -> Vec<u8> {
    let layer = json!({ "digest": layer, "mediaType": media_type });
    text(json!({ "config": { "digest": config }, "layers": [layer] }))
}

#[test]
fn an_index_gives_each_platform_that_was_saved_and_no_attestation() {
    const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
    let name = json!({ "io.containerd.image.name": "app:v1" });
    let platforms = ["x:amd", "x:arm", "x:not-saved", "x:attestation"];
    let platforms = platforms.map(|digest| json!({ "digest": digest }));
    let docker_list =
        json!([{ "Config": "blobs/x/c1", "RepoTags": ["old"], "Layers": ["blobs/x/l1"] }]);
    let index = json!({ "manifests": [{ "digest": "x:list", "annotations": name }] });
    let config = |architecture| text(json!({ "os": "linux", "architecture": architecture }));
    let package = tar_of(&[
        ("top/manifest.json", &text(docker_list)),
        ("top/index.json", &text(index)),
        ("top/blobs/x/list", &text(json!({ "manifests": platforms }))),
        ("top/blobs/x/amd", &oci_manifest("x:c1", "x:l1", LAYER)),
        ("top/blobs/x/arm", &oci_manifest("x:c2", "x:l2", LAYER)),
        (
            "top/blobs/x/attestation",
            &oci_manifest("x:c3", "x:list", "application/vnd.in-toto+json"),
        ),
        ("top/blobs/x/c1", &config("amd64")),
        ("top/blobs/x/c2", &config("arm64")),
        ("top/blobs/x/l1", &tar_of(&[("app", b"amd")])),
        ("top/blobs/x/l2", &tar_of(&[("app", b"arm")])),
    ]);
    for (suffix, expected) in [
        ("", &["amd", "arm"][..]),
        (":app:v1", &["amd", "arm"]),
        (":old", &["amd"]),
        (":app:v1,linux/arm64", &["arm"]),
    ] {
        let images = open_bytes(&package, suffix).unwrap();
        let found: Vec<_> = images.iter().map(|it| read(&it.root, "/app")).collect();
        assert_eq!(found, expected, "{suffix}");
    }
    let error = open_bytes(&package, ":app:v2").err().unwrap().to_string();
    assert!(error.contains("it has linux/arm64"), "{error}");
}

#[test]
fn what_is_no_whole_image_is_refused_with_the_cause() {
    let layer = tar_of(&[("app", &[1; 2000])]);
    assert_refused(b"", "no manifest.json or index.json");
    assert_refused(&layer, "no manifest.json or index.json");
    assert_refused(b"PERFILE2", "not a tar file");
    assert_refused(&saved(&layer, &layer)[..1000], "cut short");
    assert_refused(&saved(&layer[..1000], &layer), "layer lower: it is cut");
    assert_refused(&saved(b"BZh9", &layer), "layer lower: it is not a tar");
    assert_refused(&tar_of(&[("index.json", b"{")]), "its index.json: EOF");
    let list = text(json!([{ "Layers": ["../../etc/passwd"] }]));
    assert_refused(&tar_of(&[("manifest.json", &list)]), "it lacks ../../etc");
}

#[test]
fn an_index_that_lists_itself_is_refused() {
    let index = text(json!({ "manifests": [{ "digest": "x:loop" }] }));
    let package = tar_of(&[("index.json", &index), ("blobs/x/loop", &index)]);
    assert_refused(&package, "than the limit");
}

#[test]
fn no_damage_to_a_package_causes_a_panic() {
    let layer = tar_of(&[(&"long/".repeat(30), b""), ("bin/app", b"app")]);
    let whole = saved(&layer, &compressed(&layer));
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..300 {
        let mut package = whole.clone();
        for _ in 0..4 {
            package[random.usize(..whole.len())] = random.u8(..);
        }
        match open_bytes(&package, "") {
            Ok(images) => _ = images[0].root.open("/bin/app".as_ref()),
            Err(_) => refused += 1,
        }
    }
    assert!((1..300).contains(&refused), "{refused}");
}
