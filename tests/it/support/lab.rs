//! A folder to work in, with a home, a store and a perf cache of its own.

use super::{Names, parse_map, perfs, skip, tell, wait_until};
use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

/// Options for `perf record` that keep it short and its samples in user space.
pub const SAMPLING: &str = "-q --no-bpf-event -e cpu-clock:u -F 4999";

pub struct Lab {
    dir: tempfile::TempDir,
    perf: RefCell<String>,
    started: Cell<u32>,
}

pub struct Output {
    command: String,
    /// As a shell shows it.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}\n{:.2000}{}", self.command, self.stdout, self.stderr);
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{}\ndoes not say {text:?}:\n{}", self.command, self.stderr);
        self
    }

    /// Asserts that stdout holds `text`.
    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text),
            "{}\ndoes not print {text:?}:\n{:.4000}{}",
            self.command,
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{}: {error}\n{}", self.command, self.stdout))
    }
}

impl Lab {
    pub fn new(needs: &[&str]) -> Option<Self> {
        let dir = tempfile::Builder::new().prefix("lab").tempdir_in("/var/tmp").unwrap();
        fs::set_permissions(dir.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let lab = Self { dir, perf: RefCell::new(perfs().remove(0)), started: Cell::new(0) };
        let probe = |need: &str| match need {
            "root" => "test $(id -u) = 0 && unshare --mount true".into(),
            "perf" => "$PERF stat -e cpu-clock:u true".into(),
            program => format!("command -v {program}"),
        };
        let missing = needs.iter().find(|need| lab.run(&probe(need)).status != 0);
        missing.inspect(|need| skip(&format!("it needs {need}"))).is_none().then_some(lab)
    }

    /// Runs `test` with each build of perf as `$PERF`, each time with an empty home.
    pub fn with_each_perf(&self, mut test: impl FnMut()) {
        for perf in perfs() {
            println!("with {perf}");
            self.sh("rm -rf home perf.data perf.data.*");
            self.perf.replace(perf);
            test();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn command(&self, script: &str) -> Command {
        let program = Path::new(env!("CARGO_BIN_EXE_perfmap-gen")).parent().unwrap();
        let real_home = std::env::var("HOME").unwrap_or_default();
        let mut command = Command::new("bash");
        command.args(["-e", "-o", "pipefail", "-c", script]).current_dir(self.dir.path()).stdin(Stdio::null());
        command.env("PATH", format!("{}:{}:/usr/sbin:/sbin", program.display(), std::env::var("PATH").unwrap()));
        command.env("RUSTUP_HOME", std::env::var("RUSTUP_HOME").unwrap_or(format!("{real_home}/.rustup")));
        command.env("HOME", self.path("home")).env("PERF", &*self.perf.borrow()).env("SAMPLING", SAMPLING);
        command.env("F", concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures")).env("LC_ALL", "C");
        command.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go")).env("GO111MODULE", "off");
        for name in ["XDG_STATE_HOME", "XDG_CACHE_HOME", "DEBUGINFOD_URLS", "PERF_CONFIG"] {
            command.env_remove(name);
        }
        fs::create_dir_all(self.path("home")).unwrap();
        command
    }

    /// Runs a script. `$F` is the folder of fixtures.
    pub fn run(&self, script: &str) -> Output {
        let output = self.command(script).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let status = output.status.code().or(output.status.signal().map(|signal| 128 + signal)).unwrap();
        Output { command: script.into(), status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// Runs a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Output {
        self.run(script).exits(0)
    }

    /// Starts a script in the background. Its last command should be an `exec`.
    pub fn spawn(&self, script: &str) -> Running {
        let log = self.path(&format!("log{}", self.started.replace(self.started.get() + 1)));
        let file = File::create(&log).unwrap();
        let mut command = self.command(script);
        command.stdin(Stdio::piped()).stdout(file.try_clone().unwrap()).stderr(file).process_group(0);
        let child = command.spawn().unwrap();
        Running { pid: child.id(), child, log, ended: false }
    }

    /// Starts a command, and waits until it says that it is ready.
    #[track_caller]
    pub fn start(&self, command: &str) -> Running {
        let mut running = self.spawn(&format!("exec {command}"));
        running.wait_for("ready", 1);
        running
    }

    /// Makes perf.data from these pids with stock perf.
    #[track_caller]
    pub fn record(&self, pids: impl std::fmt::Display, options: &str) {
        let record = |seconds: f32| {
            self.sh(&format!("$PERF record $SAMPLING {options} -o perf.data -p {pids} -- sleep {seconds}"));
            let stats = self.run("$PERF report --stats -i perf.data | awk '/ SAMPLE events/ && !n++ { print $3 }'");
            stats.stdout.trim().parse::<u32>().unwrap_or(0)
        };
        // perf misses a thread that starts while it attaches, and a busy machine may starve the others.
        let first = record(0.5);
        if first < 300 {
            tell(&format!("stock perf took {first} samples, so it records again"));
            let second = record(2.0);
            assert!(second >= 300, "stock perf took only {first} and {second} samples");
        }
    }

    /// Starts stock perf, and waits until it is sampling.
    pub fn start_recording(&self, options: &str) -> Running {
        self.start(&format!("$PERF record $SAMPLING {options} -o perf.data -- sh -c 'echo ready; exec sleep 120'"))
    }

    /// What stock perf calls the samples of a recording.
    #[track_caller]
    pub fn names(&self, recording: &str) -> Names {
        Names::parse(&self.sh(&format!("$PERF script -G -F ip,sym,dso -i {recording}")).stdout)
    }

    /// Injects perf.data, and returns what stock perf then calls its samples.
    #[track_caller]
    pub fn injected(&self, options: &str) -> Names {
        print!("{}", self.sh(&format!("perfmap-gen inject -i perf.data -o fixed.data {options}")).stderr);
        self.assert_parity("fixed.data");
        self.names("fixed.data")
    }

    /// Stock perf has every name that we have, and no other.
    #[track_caller]
    pub fn assert_parity(&self, recording: &str) {
        let parity = self.run(&format!("perfmap-gen parity --json -i {recording}")).json();
        assert!(parity["counts"]["conflict"] == 0 && parity["counts"]["only_ours"] == 0, "{parity:#}");
    }

    /// The main job, for a running process.
    #[track_caller]
    pub fn profile(&self, process: &Running, options: &str) -> Names {
        print!("{}", self.sh(&format!("perfmap-gen --pid {} {options}", process.pid)).stderr);
        self.record(process.pid, "");
        self.injected("")
    }

    /// The map that these options give.
    #[track_caller]
    pub fn map(&self, options: &str) -> Vec<(u64, u64, String)> {
        parse_map(&self.sh(&format!("perfmap-gen --no-save -o - {options}")).stdout)
    }

    /// A symbol's address, by nm.
    #[track_caller]
    pub fn address(&self, file: &str, symbol: &str) -> u64 {
        let line = self.sh(&format!("nm {file} | grep ' {symbol}$'")).stdout;
        u64::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap()
    }
}

/// A process group of ours, which ends with this value.
pub struct Running {
    pub pid: u32,
    child: Child,
    log: PathBuf,
    ended: bool,
}

impl Running {
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    /// Waits until it has printed `text` this many times.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str, times: usize) {
        wait_until(&format!("it prints {text:?}"), || {
            let ended = self.child.try_wait().unwrap().is_some();
            let printed = self.log().matches(text).count() >= times;
            assert!(printed || !ended, "it ended before printing {text:?}:\n{}", self.log());
            printed
        });
    }

    pub fn send_line(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Its descendants, parents first.
    pub fn family(&self) -> Vec<u32> {
        let (mut found, mut next) = (vec![self.pid], 0);
        while let Some(pid) = found.get(next) {
            let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let lists: String =
                tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok()).collect();
            found.extend(lists.split_whitespace().map(|pid| pid.parse::<u32>().unwrap()));
            next += 1;
        }
        found.split_off(1)
    }

    /// Signals it alone, or with a leading `-` its whole group, as a terminal would.
    pub fn signal(&self, signal: &str, group: bool) {
        let target = format!("{}{}", if group { "-" } else { "" }, self.pid);
        // The shell's own kill: procps's takes a group below 65, as in a new pid namespace, for a signal.
        Command::new("bash").args(["-c", "kill -s $0 -- $1", signal, &target]).stderr(Stdio::null()).status().unwrap();
    }

    /// Its status, as a shell shows it.
    pub fn wait(&mut self) -> i32 {
        wait_until("it ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        self.ended = true;
        status.code().or(status.signal().map(|signal| 128 + signal)).unwrap()
    }

    pub fn stop(&mut self, signal: &str) -> i32 {
        self.signal(signal, false);
        self.wait()
    }

    pub fn map_path(&self) -> String {
        format!("/tmp/perf-{}.map", self.pid)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let family = if self.ended { Vec::new() } else { self.family() };
        if !self.ended {
            self.signal("KILL", true);
            _ = self.child.wait();
        }
        for pid in family.into_iter().chain([self.pid]) {
            _ = fs::remove_file(format!("/tmp/perf-{pid}.map"));
        }
    }
}
