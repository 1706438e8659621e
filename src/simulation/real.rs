//! Holds the model of perf's records to real recordings, with each perf in `TEST_PERF`.

use super::builds::{Build, Kind};
use super::perf::Options;
use super::story::{Step, Story};
use super::world::Root;
use crate::elf::Elf;
use crate::id::BuildId;
use crate::perfdata::record::FileId;
use crate::recording::{Recording, Session};
use crate::sys::clock::SECOND;
use crate::sys::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

const APP: &str = "/bin/app";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scene {
    Running,
    WithoutId,
    Deleted,
    StartedByPerf,
    /// The host has another build at the path.
    InContainer,
    InContainerWithoutSysAdmin,
    ContainerExits,
    ReplacedMeanwhile,
}
use Scene::*;

/// What a recording says about the program, with each build ID as "own" or "other".
#[derive(Debug, PartialEq)]
struct Shape {
    is_made_up: bool,
    is_deleted: bool,
    identity: &'static str,
    header: Option<&'static str>,
    /// Each ID in perf's cache, and whether its file is a link to the host's.
    cached: Vec<(&'static str, bool)>,
}

fn shape(session: &Session, ids: [Option<BuildId>; 2], cached: impl Fn(BuildId) -> Option<bool>) -> Shape {
    let whose = |id| if Some(id) == ids[0] { "own" } else { "other" };
    let is_app = |name: &[u8]| name.ends_with(b"/app") || name.ends_with(b"/app (deleted)");
    let mapped = session.timeline.maps.iter().find(|mapped| is_app(&mapped.record.name)).unwrap();
    Shape {
        is_made_up: mapped.time == 0,
        is_deleted: !mapped.record.name.ends_with(b"/app"),
        identity: match mapped.record.file {
            FileId::Inode { generation: 0, .. } => "inode",
            FileId::Inode { .. } => "inode and generation",
            FileId::Build(id) => whose(id),
            FileId::Unknown => "nothing",
        },
        header: session.facts.build_ids.get(&mapped.record.name).copied().flatten().map(whose),
        cached: ids.into_iter().flatten().filter_map(|id| Some((whose(id), cached(id)?))).collect(),
    }
}

fn modelled(scene: Scene, ids_in_records: bool) -> Shape {
    let [own, other] = [if scene == WithoutId { 4 } else { 1 }, 3].map(|number| Build::new(Kind::Program, number));
    let is_contained = matches!(scene, InContainer | InContainerWithoutSysAdmin | ContainerExits);
    let root = if is_contained { Root::Container } else { Root::Host };
    let record =
        Step::Record(Options { ids_in_records, enters: scene != InContainerWithoutSysAdmin, reads_ids_at_end: true });
    let (replace, spawn, sample) =
        (Step::Replace(Root::Host, APP, other, None), Step::Spawn(10, root, APP), Step::Sample(10, 0));
    let mut steps = vec![
        replace,
        Step::Replace(root, APP, own, None),
        Step::Replace(root, "/lib/libc.so", Build::new(Kind::Libc, 4), None),
    ];
    steps.extend(match scene {
        Deleted => vec![spawn, Step::Unlink(root, APP), record, sample],
        StartedByPerf => vec![record, spawn, sample, Step::Exit(10)],
        ContainerExits => vec![spawn, record, sample, Step::Exit(10)],
        ReplacedMeanwhile => vec![spawn, record, sample, replace],
        _ => vec![spawn, record, sample],
    });
    let mut story = Story::default();
    steps.into_iter().chain([Step::Stop]).for_each(|step| story.take(step, SECOND));
    let host = story.world.paths.get(&(Root::Host, APP)).copied();
    shape(&story.recording.as_ref().unwrap().1, [own.id(), other.id()], |id| Some(Some(story.cache.get(id)?) == host))
}

fn real(scene: Scene, perf: &str, folder: &std::path::Path) -> Shape {
    let build = if scene == WithoutId { "plain" } else { "own" };
    let (here, contained) = ("./app > out &", "cp other app; ./launch root root $PWD/app > out &");
    // perf ends once all that it records is dying. The idle shell keeps it going until the target is gone.
    let attach = |prefix: &str, meanwhile: &str| {
        format!(
            "until [ -s out ]; do sleep 0.01; done; {prefix} $RECORD -p $!,$$ -- sh -c \"sleep 0.3; {meanwhile}\" || true; kill $! || true"
        )
    };
    let script = match scene {
        Running | WithoutId => format!("{here} {}", attach("", "")),
        Deleted => format!("{here} {}", attach("rm app;", "")),
        StartedByPerf => "$RECORD -- ./app 300 > out".into(),
        InContainer => format!("{contained} {}", attach("", "")),
        InContainerWithoutSysAdmin => format!("{contained} {}", attach("setpriv --bounding-set=-sys_admin", "")),
        ContainerExits => format!("{contained} {}", attach("", "kill $!; sleep 1")),
        ReplacedMeanwhile => format!("{here} {}", attach("", "cp other new; mv new app")),
    };
    sh(
        folder,
        &format!(
            "rm -rf app out .debug; cp {build} app; RECORD='{perf} record -q --no-bpf-event -e cpu-clock:u -o perf.data'; {script}"
        ),
    );
    let id = |name: &str| Elf::parse(fs::Root::HOST.open(&folder.join(name)).unwrap()).unwrap().build_id;
    let inode = |path: &str| std::fs::metadata(folder.join(path)).ok().map(|meta| meta.ino());
    let cached = |id: BuildId| Some(Some(inode(&format!(".debug/.build-id/{}/elf", id.as_path()))?) == inode("app"));
    shape(&Recording::open(&folder.join("perf.data")).unwrap().1, [id(build), id("other")], cached)
}

fn sh(folder: &std::path::Path, script: &str) {
    let output = Command::new("bash").args(["-ec", script]).current_dir(folder).env("HOME", folder).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_model_writes_what_each_real_perf_does() {
    let perfs = std::env::var("TEST_PERF").unwrap_or("perf".into());
    let version =
        |perf: &str| Some(String::from_utf8(Command::new(perf).arg("--version").output().ok()?.stdout).unwrap());
    if !rustix::process::geteuid().is_root() || perfs.split(':').any(|perf| version(perf).is_none()) {
        assert!(std::env::var_os("CI").is_none(), "it would be skipped: it needs root and perf");
        return std::io::Write::write_all(
            &mut std::io::stderr(),
            b"skipped the model's test: it needs root and perf\n",
        )
        .unwrap();
    }
    let (folder, fixtures) =
        (tempfile::tempdir_in("/var/tmp").unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures"));
    let cc = format!("cc -O1 -static {fixtures}/split.c");
    sh(
        folder.path(),
        &format!(
            "{cc} -o own; {cc} -O2 -o other; {cc} -Wl,--build-id=none -o plain; cc {fixtures}/launch.c -o launch; install -D own root$PWD/app"
        ),
    );
    for perf in perfs.split(':') {
        let ids_in_records = !version(perf).unwrap().starts_with("perf version 6.");
        for scene in [
            Running,
            WithoutId,
            Deleted,
            StartedByPerf,
            InContainer,
            InContainerWithoutSysAdmin,
            ContainerExits,
            ReplacedMeanwhile,
        ] {
            assert_eq!(modelled(scene, ids_in_records), real(scene, perf, folder.path()), "{scene:?} with {perf}");
        }
    }
}
