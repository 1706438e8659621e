//! `--image`: a container's image as the root of a recording that nothing watched.
//!
//! These images are put together with `tar`. `manual` and `engines` try those that podman and Docker write.

use crate::lab;
use crate::support::Lab;

/// Shell functions that make images from directories, the lowest layer first.
const MAKERS: &str = r#"
    # saved FILE TAG=LAYER,LAYER... writes what `docker save` does.
    saved() {
        rm -rf s; mkdir s
        for image in "${@:2}"; do
            for layer in $(tr , ' ' <<< ${image#*=}); do mkdir -p s/$layer; tar -C $layer -cf s/$layer/layer.tar .; done
            jq -n --arg tag ${image%=*} --arg layers ${image#*=} \
                '{ Config: "\($layers).json", RepoTags: [$tag], Layers: ($layers / "," | map(. + "/layer.tar")) }'
        done | jq -s . > s/manifest.json
        tar -C s -cf $1 .
    }
    blob() {
        cat > $1/new; hash=$(sha256sum < $1/new | cut -c-64); mv $1/new $1/blobs/sha256/$hash
        echo "{\"digest\": \"sha256:$hash\"}"
    }
    # layout DIRECTORY COMPRESSOR LAYER... writes an OCI layout.
    layout() {
        mkdir -p $1/blobs/sha256
        layers=$(for layer in "${@:3}"; do tar --format pax -C $layer -c . | $2 | blob $1; done | jq -s .)
        config=$(echo '{"os": "linux", "architecture": "amd64"}' | blob $1)
        echo "{\"manifests\": [$(echo "{\"config\": $config, \"layers\": $layers}" | blob $1)]}" > $1/index.json
    }"#;

const PROGRAM: &str = "opt/shop/server";

/// Builds `right` and `other`, which have the same code under different names, and puts each in a layer of that name.
fn build(lab: &Lab, flags: &str) {
    lab.sh(&format!(
        "sed s/120000/300/ $F/workload.h > workload.h; cp $F/split.c .; mkdir -p {{right,other}}/opt/shop
        cc -O1 -static {flags} split.c -o right/{PROGRAM}
        cc -O1 -static {flags} -DMAJOR=other_major -DMINOR=other_minor split.c -o other/{PROGRAM}"
    ));
}

/// Records the program in the root `right` with stock perf alone, which then has no name for it.
fn record(lab: &Lab, options: &str) {
    lab.sh(&format!(
        "cp -r right running
        $PERF record $SAMPLING -N {options} -o perf.data -- chroot running /{PROGRAM} > out; rm -r running"
    ));
    lab.names("perf.data").assert_unnamed();
}

fn make(lab: &Lab, script: &str) {
    lab.sh(&format!("{MAKERS}\n{script}"));
}

/// Two builds that differ only in their names would get one ID.
const DISTINCT_IDS: &str = "-Wl,--build-id=uuid";

#[test]
fn every_form_of_an_image_gives_names_and_leaves_nothing_behind() {
    let lab = lab!("root" "perf" "jq" "xz" "zstd");
    build(&lab, DISTINCT_IDS);
    make(
        &lab,
        "saved saved.tar app=other,right; gzip -1k saved.tar; zstd -q saved.tar; xz -0k saved.tar; mv s unpacked
        layout plain cat other right; layout gzipped 'gzip -1' other right; layout zstd zstd other right
        tar -C zstd -cf oci.tar .; tar -czf oci.tgz gzipped; mkdir tmp",
    );
    lab.with_each_perf(|| {
        record(&lab, "--buildid-mmap");
        lab.injected("--image oci.tgz").assert_split();
    });
    lab.sh("rm -r home");
    for image in [
        "saved.tar",
        "saved.tar.gz",
        "saved.tar.zst",
        "saved.tar.xz",
        "unpacked",
        "plain",
        "gzipped",
        "oci.tar",
        "<(cat saved.tar)",
    ] {
        println!("{image}");
        lab.our_names(&format!("--image {image}")).assert_split();
    }
    lab.sh("TMPDIR=$PWD/tmp perfmap-gen -v explain -i perf.data --image oci.tgz; rmdir tmp")
        .says("extracted 1 file");
    lab.sh("perfmap-gen perf --image saved.tar script -F ip,sym,dso")
        .names()
        .assert_split();
    lab.sh("rm -r home; perfmap-gen pack --image zstd -o profile.tar; rm -rf home");
    lab.our_names("-i profile.tar").assert_split();
}

#[test]
fn only_the_file_that_a_container_would_see_gives_names() {
    let lab = lab!("root" "perf" "jq");
    build(&lab, DISTINCT_IDS);
    record(&lab, "--buildid-mmap");
    make(
        &lab,
        &format!(
            "mkdir -p {{deleted,emptied,escaping,hard}}/opt/shop moved/opt moved/srv
            touch deleted/opt/shop/.wh.server emptied/opt/.wh..wh..opq
            ln -s $PWD/right/{PROGRAM} escaping/{PROGRAM}
            cp -r right/opt/shop moved/srv; ln -s ../../../srv/shop moved/opt/shop
            cp right/{PROGRAM} hard; ln hard/server hard/{PROGRAM}
            saved all.tar replaced=right,other deleted=right,deleted emptied=right,emptied escaping=escaping \
                moved=other,moved hard=other,hard"
        ),
    );
    for image in ["replaced", "deleted", "emptied", "escaping"] {
        let names = lab.injected(&format!("--image all.tar:{image}"));
        names.assert_absent("other_major").assert_unnamed();
    }
    for images in ["all.tar:moved", "all.tar:hard", "all.tar"] {
        lab.our_names(&format!("--image {images}")).assert_split();
    }
    lab.run("perfmap-gen report --image all.tar:web")
        .exits(1)
        .says("all.tar has no image called web")
        .says("it has moved");
    lab.run("head -c 100000 all.tar > cut.tar; perfmap-gen inject --in-place --image cut.tar")
        .exits(1)
        .says("cannot read --image cut.tar: it is cut short");
}

#[test]
fn with_no_build_id_names_are_marked_and_need_one_image() {
    let lab = lab!("root" "perf" "jq");
    build(&lab, "-Wl,--build-id=none");
    record(&lab, "");
    // The file in `arm` fits as well as any, but its header says that it is for aarch64.
    make(
        &lab,
        &format!(
            r"cp -r other arm; printf '\xb7' | dd of=arm/{PROGRAM} bs=1 seek=18 conv=notrunc
            saved versions.tar app:v1=other app:v2=right; saved alike.tar arm=arm one=right two=other,right"
        ),
    );
    lab.injected("--image versions.tar").assert_unnamed();
    lab.sh("perfmap-gen report --image versions.tar")
        .says("--image versions.tar:app:v1 or --image versions.tar:app:v2");
    lab.injected("--image alike.tar:arm").assert_unnamed();
    for images in ["versions.tar:app:v2", "alike.tar"] {
        lab.injected(&format!("--image {images}"))
            .assert_marked_split();
    }
}

#[test]
fn an_image_has_a_stripped_program_s_package_and_its_debug_file() {
    let lab = lab!("root" "perf" "jq");
    build(&lab, "-g -Wl,--build-id=0xabcdef0123456789");
    make(
        &lab,
        &format!(
            r"mkdir -p debug/usr/lib/debug/.build-id/ab right/{{etc,usr/lib,var/lib/dpkg/info}}
            printf 'ID=debian\nVERSION_ID=12\n' > right/usr/lib/os-release; ln -s ../usr/lib/os-release right/etc
            printf 'Package: shop\nArchitecture: amd64\nVersion: 2\n' > right/var/lib/dpkg/status
            echo /{PROGRAM} > right/var/lib/dpkg/info/shop.list
            objcopy --only-keep-debug right/{PROGRAM} debug/usr/lib/debug/.build-id/ab/cdef0123456789.debug
            strip right/{PROGRAM}; layout image gzip right debug; layout bare gzip right"
        ),
    );
    record(&lab, "--buildid-mmap");
    lab.sh("perfmap-gen inject -o fixed.data --image bare")
        .says("package shop 2 of debian 12, debug package shop-dbgsym");
    lab.names("fixed.data").assert_absent("three_quarters");
    lab.injected("--image image").assert_split();
    lab.sh("$PERF report -i fixed.data --stdio --sort srcfile")
        .prints("split.c");
}
