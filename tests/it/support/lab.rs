//! A directory to work in, with a home, a store and a perf cache of its own.

use super::output::Output;
use super::{Running, perfs, skip};
use std::cell::{Cell, RefCell};
use std::env;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

/// Options for `perf record` that keep it short and its samples in user space.
pub const SAMPLING: &str = "-q --no-bpf-event -e cpu-clock:u -F 4999";

/// The user's settings that would lead perf or us out of the lab.
const UNSET_VARIABLES: [&str; 4] = [
    "XDG_STATE_HOME",
    "XDG_CACHE_HOME",
    "DEBUGINFOD_URLS",
    "PERF_CONFIG",
];

/// A temporary directory in which bash scripts run. It is removed when this value is dropped.
///
/// A script has `perfmap-gen` on its path, and these variables: `$F` is the directory of fixtures, `$PERF` is the build
/// of perf under test, and `$SAMPLING` is [`SAMPLING`]. Its home is the directory `home`.
pub struct Lab {
    dir: tempfile::TempDir,
    perf: RefCell<String>,
    /// How often [`Lab::with_next_perf`] has been called.
    perf_turns: Cell<usize>,
    /// How many scripts have been started in the background. Each has a log with its number.
    started: Cell<u32>,
}

/// A script that succeeds if the machine has what a test needs.
fn probe_for(need: &str) -> String {
    match need {
        "root" => "test $(id -u) = 0 && unshare --mount true".into(),
        "perf" => "$PERF stat -e cpu-clock:u true".into(),
        program => format!("command -v {program}"),
    }
}

impl Lab {
    /// Reports the test as skipped, and returns `None`, if one of `needs` is missing. Each is a program, or `root`.
    pub fn new(needs: &[&str]) -> Option<Self> {
        let dir = tempfile::Builder::new()
            .prefix("lab")
            .tempdir_in("/var/tmp")
            .unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let lab = Self {
            dir,
            perf: RefCell::new(perfs().remove(0)),
            perf_turns: Cell::new(0),
            started: Cell::new(0),
        };
        for need in needs {
            if !lab.succeeds(&probe_for(need)) {
                skip(&format!("it needs {need}"));
                return None;
            }
        }
        Some(lab)
    }

    /// Runs `test` with each build of perf as `$PERF`, each time with an empty home.
    pub fn with_each_perf(&self, mut test: impl FnMut()) {
        for perf in perfs() {
            self.with_perf(perf, &mut test);
        }
    }

    /// Runs `test` with one build of perf, and with the following one at the next call.
    ///
    /// This is for a test with slow variants that differ only in where we find the names, which perf never sees. The
    /// test's name decides which build is the first, so that similar tests cover all builds between them.
    pub fn with_next_perf(&self, test: impl FnOnce()) {
        let perfs = perfs();
        let first = thread::current().name().map_or(0, str::len);
        let turn = self.perf_turns.replace(self.perf_turns.get() + 1);
        self.with_perf(perfs[(first + turn) % perfs.len()].clone(), test);
    }

    fn with_perf(&self, perf: String, test: impl FnOnce()) {
        println!("with {perf}");
        self.sh("rm -rf home perf.data perf.data.*");
        self.perf.replace(perf);
        test();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A file's text, which is empty if there is no such file.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    #[track_caller]
    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    #[track_caller]
    pub fn size_of(&self, name: &str) -> u64 {
        fs::metadata(self.path(name)).unwrap().len()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn command(&self, script: &str) -> Command {
        let programs = Path::new(env!("CARGO_BIN_EXE_perfmap-gen"))
            .parent()
            .unwrap();
        let path = format!(
            "{}:{}:/usr/sbin:/sbin",
            programs.display(),
            env::var("PATH").unwrap()
        );
        // rustup would look for its toolchains in the lab's empty home.
        let real_home = env::var("HOME").unwrap_or_default();
        let rustup_home = env::var("RUSTUP_HOME").unwrap_or(format!("{real_home}/.rustup"));

        let mut command = Command::new("bash");
        command
            .args(["-e", "-o", "pipefail", "-c", script])
            .current_dir(self.dir.path())
            .stdin(Stdio::null())
            .env("PATH", path)
            .env("RUSTUP_HOME", rustup_home)
            .env("HOME", self.path("home"))
            .env("PERF", &*self.perf.borrow())
            .env("SAMPLING", SAMPLING)
            .env("F", concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures"))
            .env("LC_ALL", "C")
            .env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go"))
            .env("GO111MODULE", "off");
        for name in UNSET_VARIABLES {
            command.env_remove(name);
        }
        fs::create_dir_all(self.path("home")).unwrap();
        command
    }

    /// Runs a script, which may fail.
    pub fn run(&self, script: &str) -> Output {
        Output::new(script, self.command(script).output().unwrap())
    }

    pub fn succeeds(&self, script: &str) -> bool {
        self.run(script).status == 0
    }

    /// Runs a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        self.run(script).exits(0)
    }

    /// Starts a script in the background. Its last command should be an `exec`.
    pub fn spawn(&self, script: &str) -> Running {
        let number = self.started.get();
        self.started.set(number + 1);
        Running::spawn(self.command(script), self.path(&format!("log{number}")))
    }

    /// Starts a command in the background, and waits until it prints `ready`.
    #[track_caller]
    pub fn start(&self, command: &str) -> Running {
        let mut running = self.spawn(&format!("exec {command}"));
        running.wait_for("ready", 1);
        running
    }
}
