//! Checks the model of perf against real recordings, with each perf in `TEST_PERF`.

use super::builds::{Build, BuildKind};
use super::perf::PerfOptions;
use super::story::{Step, Story};
use super::world::{LIBC, Rootfs};
use crate::base::id::BuildId;
use crate::perfdata::record::FileId;
use crate::perfdata::recording::{Recording, Session};
use crate::symbols::elf::Elf;
use crate::sys::clock::SECOND;
use crate::sys::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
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
struct RecordedFacts {
    is_synthesized: bool,
    is_deleted: bool,
    identity: &'static str,
    header: Option<&'static str>,
    /// Each ID in perf's cache, and whether its file is a link to the host's.
    cached: Vec<(&'static str, bool)>,
}

fn is_app(name: &[u8]) -> bool {
    name.ends_with(b"/app") || name.ends_with(b"/app (deleted)")
}

/// `ids` are those of the program's own build and of the other one. `cached` returns `None` for an ID that is not in
/// perf's cache, and otherwise whether its file is a link to the host's.
fn recorded_facts(
    session: &Session,
    ids: [Option<BuildId>; 2],
    cached: impl Fn(BuildId) -> Option<bool>,
) -> RecordedFacts {
    let whose = |id| if Some(id) == ids[0] { "own" } else { "other" };

    let mapped = session
        .timeline
        .mappings()
        .find(|mapped| is_app(&mapped.record.name))
        .unwrap();
    RecordedFacts {
        is_synthesized: mapped.time == 0,
        is_deleted: !mapped.record.name.ends_with(b"/app"),
        identity: match mapped.record.file {
            FileId::Inode { generation: 0, .. } => "inode",
            FileId::Inode { .. } => "inode and generation",
            FileId::Build(id) => whose(id),
            FileId::Unknown => "nothing",
        },
        header: session
            .facts
            .build_ids
            .get(&mapped.record.name)
            .copied()
            .flatten()
            .map(whose),
        cached: ids
            .into_iter()
            .flatten()
            .filter_map(|id| Some((whose(id), cached(id)?)))
            .collect(),
    }
}

fn modelled(scene: Scene, ids_in_records: bool) -> RecordedFacts {
    // Build 4 has no ID.
    let own = Build::new(BuildKind::Program, if scene == WithoutId { 4 } else { 1 });
    let other = Build::new(BuildKind::Program, 3);
    let is_contained = matches!(
        scene,
        InContainer | InContainerWithoutSysAdmin | ContainerExits
    );
    let root = if is_contained {
        Rootfs::Container
    } else {
        Rootfs::Host
    };
    let record = Step::Record(PerfOptions {
        ids_in_records,
        enters: scene != InContainerWithoutSysAdmin,
        reads_ids_at_end: true,
    });
    let replace = Step::Replace(Rootfs::Host, APP, other, None);
    let spawn = Step::Spawn(10, root, APP);
    let sample = Step::Sample(10, 0);
    let mut steps = vec![
        replace,
        Step::Replace(root, APP, own, None),
        Step::Replace(root, LIBC, Build::new(BuildKind::Libc, 4), None),
    ];
    steps.extend(match scene {
        Deleted => vec![spawn, Step::Unlink(root, APP), record, sample],
        StartedByPerf => vec![record, spawn, sample, Step::Exit(10)],
        ContainerExits => vec![spawn, record, sample, Step::Exit(10)],
        ReplacedMeanwhile => vec![spawn, record, sample, replace],
        _ => vec![spawn, record, sample],
    });
    let mut story = Story::default();
    steps.push(Step::Stop);
    for step in steps {
        story.take(step, SECOND);
    }
    let on_host = story.world.paths.get(&(Rootfs::Host, APP)).copied();
    let session = &story.recording.as_ref().unwrap().session;
    recorded_facts(session, [own.id(), other.id()], |id| {
        story.cache.get(id).map(|cached| Some(cached) == on_host)
    })
}

/// A script that records the process that was last started in the background, and runs `meanwhile` as it does.
fn attach(prefix: &str, meanwhile: &str) -> String {
    // perf ends once all that it records is dying. The idle shell keeps it going until the target is gone.
    format!(
        "until [ -s out ]; do sleep 0.01; done; {prefix} $RECORD -p $!,$$ -- sh -c \"sleep 0.3; {meanwhile}\" || true; kill $! || true"
    )
}

fn script_for(scene: Scene) -> String {
    let here = "./app > out &";
    let contained = "cp other app; ./launch root root $PWD/app > out &";
    match scene {
        Running | WithoutId => format!("{here} {}", attach("", "")),
        Deleted => format!("{here} {}", attach("rm app;", "")),
        StartedByPerf => "$RECORD -- ./app 300 > out".into(),
        InContainer => format!("{contained} {}", attach("", "")),
        InContainerWithoutSysAdmin => format!(
            "{contained} {}",
            attach("setpriv --bounding-set=-sys_admin", "")
        ),
        ContainerExits => format!("{contained} {}", attach("", "kill $!; sleep 1")),
        ReplacedMeanwhile => format!("{here} {}", attach("", "cp other new; mv new app")),
    }
}

fn build_id_of(path: &Path) -> Option<BuildId> {
    let file = fs::Root::HOST.open(path).unwrap();
    Elf::parse(file).unwrap().build_id
}

fn inode_of(path: &Path) -> Option<u64> {
    Some(path.metadata().ok()?.ino())
}

fn real(scene: Scene, perf: &str, directory: &Path) -> RecordedFacts {
    let build = if scene == WithoutId { "plain" } else { "own" };
    let script = script_for(scene);
    sh(
        directory,
        &format!(
            "rm -rf app out .debug; cp {build} app; RECORD='{perf} record -q --no-bpf-event -e cpu-clock:u -o perf.data'; {script}"
        ),
    );
    let (_, session) = Recording::open(&directory.join("perf.data")).unwrap();
    let ids = [build, "other"].map(|name| build_id_of(&directory.join(name)));
    recorded_facts(&session, ids, |id| {
        let entry = directory.join(format!(".debug/.build-id/{}/elf", id.as_path()));
        inode_of(&entry).map(|cached| Some(cached) == inode_of(&directory.join("app")))
    })
}

fn sh(directory: &Path, script: &str) {
    let output = Command::new("bash")
        .args(["-ec", script])
        .current_dir(directory)
        .env("HOME", directory)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}\n{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

fn version(perf: &str) -> Option<String> {
    let output = Command::new(perf).arg("--version").output().ok()?;
    Some(String::from_utf8(output.stdout).unwrap())
}

#[test]
fn the_model_writes_what_each_real_perf_does() {
    let perfs = std::env::var("TEST_PERF").unwrap_or("perf".into());

    if !rustix::process::geteuid().is_root() || perfs.split(':').any(|perf| version(perf).is_none())
    {
        assert!(
            std::env::var_os("CI").is_none(),
            "it would be skipped: it needs root and perf"
        );
        // The harness would hide what `eprintln!` prints.
        let message = b"skipped the model's test: it needs root and perf\n";
        io::stderr().write_all(message).unwrap();
        return;
    }
    let directory = tempfile::tempdir_in("/var/tmp").unwrap();
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
    let cc = format!("cc -O1 -static {fixtures}/split.c");
    sh(
        directory.path(),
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
            assert_eq!(
                modelled(scene, ids_in_records),
                real(scene, perf, directory.path()),
                "{scene:?} with {perf}"
            );
        }
    }
}
