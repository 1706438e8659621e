//! A command that runs in the background.

use super::output::shell_status;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

/// Polls `done`, and fails the test if it is still false after a minute.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "gave up waiting until {what}"
        );
        thread::sleep(Duration::from_millis(10));
    }
}

/// The children of all of a process's threads. A process that has ended has none.
fn children_of(pid: u32) -> Vec<u32> {
    let mut children = Vec::new();
    let Ok(tasks) = fs::read_dir(format!("/proc/{pid}/task")) else {
        return children;
    };
    for task in tasks.flatten() {
        let list = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        for child in list.split_whitespace() {
            children.push(child.parse().unwrap());
        }
    }
    children
}

pub(super) fn remove_map_of(pid: u32) {
    _ = fs::remove_file(format!("/tmp/perf-{pid}.map"));
}

/// A process group of ours. Dropping this value kills the group, and removes its maps from /tmp.
pub struct Running {
    pub pid: u32,
    child: Child,
    log: PathBuf,
    ended: bool,
}

impl Running {
    pub(super) fn spawn(mut command: Command, log: PathBuf) -> Self {
        let file = File::create(&log).unwrap();
        command
            .stdin(Stdio::piped())
            .stdout(file.try_clone().unwrap())
            .stderr(file)
            .process_group(0);
        let child = command.spawn().unwrap();
        Self {
            pid: child.id(),
            child,
            log,
            ended: false,
        }
    }

    /// All that it has written to stdout and stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    /// Waits until it has printed `text` this many times.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str, times: usize) {
        wait_until(&format!("it prints {text:?}"), || {
            let ended = self.child.try_wait().unwrap().is_some();
            let printed = self.log().matches(text).count() >= times;
            assert!(
                printed || !ended,
                "it ended before printing {text:?}:\n{}",
                self.log()
            );
            printed
        });
    }

    /// Writes an empty line to its stdin, which is how a workload is told to take its next step.
    pub fn send_line(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Its descendants, parents first.
    pub fn family(&self) -> Vec<u32> {
        let mut descendants = children_of(self.pid);
        let mut next = 0;
        while let Some(&pid) = descendants.get(next) {
            descendants.extend(children_of(pid));
            next += 1;
        }
        descendants
    }

    /// The last of its descendants, which is the workload itself when wrappers such as `unshare` started it.
    #[track_caller]
    pub fn innermost(&self) -> u32 {
        *self.family().last().unwrap()
    }

    /// Waits until only its other threads are left, which empties `/proc/PID/maps`.
    #[track_caller]
    pub fn wait_for_main_thread_to_exit(&self) {
        let maps = format!("/proc/{}/maps", self.pid);
        wait_until("the main thread has exited", || {
            fs::read(&maps).unwrap().is_empty()
        });
    }

    /// Signals it alone, or its whole group.
    pub fn signal(&self, signal: &str, group: bool) {
        let target = format!("{}{}", if group { "-" } else { "" }, self.pid);
        // This uses the shell's own kill. That of procps mistakes a group below 65, as in a new pid namespace, for a signal.
        Command::new("bash")
            .args(["-c", "kill -s $0 -- $1", signal, &target])
            .stderr(Stdio::null())
            .status()
            .unwrap();
    }

    /// Signals its whole group, as a terminal would.
    pub fn signal_group(&self, signal: &str) {
        self.signal(signal, true);
    }

    pub fn pause(&self) {
        self.signal("STOP", false);
    }

    pub fn resume(&self) {
        self.signal("CONT", false);
    }

    /// Waits until it ends, and returns its status as a shell shows it.
    pub fn wait(&mut self) -> i32 {
        wait_until("it ends", || self.child.try_wait().unwrap().is_some());
        let status = self.child.wait().unwrap();
        self.ended = true;
        shell_status(status)
    }

    /// Signals it alone, and waits for its status.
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
        if !self.ended {
            // The descendants can be found only while they run.
            let family = self.family();
            self.signal_group("KILL");
            _ = self.child.wait();
            for pid in family {
                remove_map_of(pid);
            }
        }
        remove_map_of(self.pid);
    }
}
