//! `perfmap-gen perf top`.

use crate::lab;
use crate::support::{Lab, deleted, wait_until};

/// A program that waits for the file `go`, and then runs the library or the program at a path in `lib`.
const LATE: &str = r#"
    #include <dlfcn.h>
    #include <stdio.h>
    #include <string.h>
    #include <unistd.h>
    int main(int argc, char **argv) {
      puts("ready");
      fflush(stdout);
      while (access("go", F_OK)) usleep(10000);
      if (!strcmp(argv[1], "child") && fork()) pause();
      if (!strcmp(argv[1], "exec")) execl(argv[2], argv[2], NULL);
      ((void (*)(void))dlsym(dlopen(argv[2], RTLD_NOW), "main"))();
    }"#;

/// A program that spins in anonymous memory at a fixed address, and lists nothing.
const JIT: &str = r#"
    #include <stdio.h>
    #include <string.h>
    #include <sys/mman.h>
    int main(void) {
      void (*code)(void) = mmap((void *)0x10000000, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
      memcpy(code, "\xeb\xfe", 2); puts("ready"); fflush(stdout); code();
    }"#;

/// Builds the host's `lib`, and `inside`, which a container has in its place. The files called `same` are
/// copies. The others have the same code under other names. Only the host has `lib/alone`.
fn build_two_views(lab: &Lab) {
    lab.write("late.c", LATE);
    lab.sh(r#"cc late.c -o late -ldl; mkdir lib inside
        build() { echo "void $1(void) { for (;;); } int main(void) { $1(); }" | cc -O0 -xc - "${@:2}"; }
        build host_library -shared -fPIC -o lib/library; build its_library -shared -fPIC -o inside/library
        build host_program -o lib/program; build its_program -o inside/program
        build host_child -shared -fPIC -o lib/child; build its_child -shared -fPIC -o inside/child
        build same_code -shared -fPIC -o lib/same; cp lib/same inside/same
        build host_alone -shared -fPIC -o lib/alone"#);
}

/// Runs `workloads` and then `perf top`, in a pid namespace and a /tmp of their own. The workloads go on
/// once perf samples. It returns what perf shows by the time it has a row for each of `libraries`.
fn top_after(lab: &Lab, workloads: &str, perf: &str, options: &str, libraries: &str) -> String {
    lab.write(
        "story",
        format!(
            r#"mount -t tmpfs tmp /tmp; rm -f go screen; : > started; pids=
            start() {{ "$@" >> started & pids=$pids,$!; count=$((count + 1)); }}
            contained() {{ start unshare -m sh -c 'mount --bind inside lib; exec ./late "$@"' sh "$@"; }}
            await() {{ for _ in $(seq 300); do "$@" && return; sleep 0.1; done; }}
            all_ready() {{ test $(wc -l < started) = $count; }}
            {workloads}
            await all_ready; pids=${{pids#,}}
            {{
                await grep -aqs PerfTop screen; touch go
                for library in {libraries}; do await grep -aqE "% +$library.* \[\.\]" screen; done
                echo q
            }} | stdbuf -oL {perf} top --stdio -d 1 -E 60 -e cpu-clock:u --no-bpf-event {options} > screen"#
        ),
    );
    lab.sh("unshare --mount --pid --fork --mount-proc --kill-child bash story");
    for library in libraries.split(' ') {
        lab.sh(&format!("grep -aE '% +{library}' screen || ! cat screen"));
    }
    lab.read("screen")
}

#[test]
fn top_gives_the_host_s_names_to_later_code_only_if_they_are_right() {
    let lab = lab!("root" "perf");
    build_two_views(&lab);
    let workloads =
        "contained open lib/library; contained exec lib/program; contained child lib/child
        contained open lib/same; start ./late open lib/alone";
    // With -p, perf top does not sample children.
    let of_parents = "library program same alone";
    let of_all = "library program same alone child";
    let stock = top_after(&lab, workloads, "$PERF", "-p $pids", of_parents);
    assert!(stock.contains("host_library"), "{stock}");
    lab.with_each_perf(|| {
        for (options, libraries) in [("-p $pids", of_parents), ("-a", of_all)] {
            let screen = top_after(&lab, workloads, "perfmap-gen perf", options, libraries);
            for wrong in ["host_library", "host_program", "host_child"] {
                assert!(!screen.contains(wrong), "{options}: {screen}");
            }
            for right in ["same_code", "host_alone"] {
                assert!(screen.contains(right), "{options}: {screen}");
            }
        }
    });
}

#[test]
fn top_hides_the_host_s_file_from_a_container_that_starts_later() {
    let lab = lab!("root" "perf");
    build_two_views(&lab);
    // On the host, the program's path leads through a symlink, as /lib does on most.
    lab.sh("mkdir -p root/$PWD/link; ln -s lib link
        echo 'void its_program(void) { for (;;); } int main(void) { its_program(); }' | cc -static -xc - -o root/$PWD/link/program
        echo 'void host_program(void) { for (;;); } int main(void) { host_program(); }' | cc -static -xc - -o lib/program
        cc $F/launch.c -o launch");
    let workloads = "start sh -c 'echo ready; until test -e go; do sleep 0.1; done; ./launch root root $PWD/link/program; true'";
    let stock = top_after(&lab, workloads, "$PERF", "-a", "program");
    assert!(stock.contains("host_program"), "{stock}");
    lab.with_each_perf(|| {
        let screen = top_after(&lab, workloads, "perfmap-gen perf", "-a", "program");
        assert!(!screen.contains("host_program"), "{screen}");
    });
}

#[test]
fn top_hides_the_host_s_file_from_a_child_that_is_forked_while_perf_starts() {
    let lab = lab!("root" "perf");
    build_two_views(&lab);
    lab.write(
        "slow-perf",
        r#"#!/bin/sh
        touch fork; until test -e forked; do sleep 0.1; done; exec $REAL_PERF "$@""#,
    );
    lab.sh(
        r#"chmod +x slow-perf; echo 'void its_program(void) { for (;;); }
        int main(void) {
          write(1, "ready\n", 6);
          while (access("fork", 0)) usleep(10000);
          if (fork()) pause();
          creat("forked", 0600);
          its_program();
        }' | cc -include unistd.h -include fcntl.h -xc - -o inside/program"#,
    );
    let workloads = "rm -f fork forked; export REAL_PERF=$PERF PERF=$PWD/slow-perf
        start unshare -m sh -c 'mount --bind inside lib; exec lib/program'";
    lab.sh("echo 'void host_program(void) { asm(\".skip 512, 0x90\"); } int main(void) {}' | cc -xc - -o lib/program");
    lab.with_each_perf(|| {
        let screen = top_after(&lab, workloads, "perfmap-gen perf", "-a", "program");
        assert!(!screen.contains("host_program"), "{screen}");
    });
}

#[test]
fn top_keeps_the_host_s_names_if_only_an_unsampled_container_has_another_file() {
    let lab = lab!("root" "perf");
    build_two_views(&lab);
    let workloads = "contained open lib/library; pids=; start ./late open lib/library";
    let screen = top_after(&lab, workloads, "perfmap-gen perf", "-p $pids", "library");
    assert!(screen.contains("host_library"), "{screen}");
}

#[test]
fn top_does_not_show_a_stale_map_for_a_process_that_starts_later() {
    let lab = lab!("root" "perf");
    lab.write("jit.c", JIT);
    lab.sh("cc jit.c -o jit");
    lab.write(
        "stale",
        "echo '10000000 10 stale' > /tmp/perf-$$.map; touch -d '1 hour ago' /tmp/perf-$$.map; exec ./jit",
    );
    let workloads =
        "start sh -c 'echo ready; until test -e go; do sleep 0.1; done; sh stale; true'";
    let stock = top_after(&lab, workloads, "$PERF", "-a", ".JIT");
    assert!(stock.contains("[.] stale"), "{stock}");
    lab.with_each_perf(|| {
        let screen = top_after(&lab, workloads, "perfmap-gen perf", "-a", ".JIT");
        assert!(!screen.contains("stale"), "{screen}");
    });
}

#[test]
fn top_shows_live_names_in_a_terminal_and_no_mount_leaks() {
    let lab = lab!("root" "perf" "tmux");
    lab.sh("cc -O1 $F/split.c -o app");
    let app = lab.start("env EMPTY_NAMESPACE=1 ./app");
    lab.sh("rm app");
    lab.with_each_perf(|| {
        let screen = || lab.run("tmux -S socket capture-pane -p").stdout;
        let mut terminal = lab.spawn("exec tmux -S socket -f /dev/null -D");
        wait_until("tmux listens", || {
            lab.path("socket").exists() && lab.succeeds("tmux -S socket start-server")
        });
        lab.sh(&format!("tmux -S socket new -d -x 150 -y 30 'perfmap-gen perf top -e cpu-clock:u -d 1 -p {}; echo status $?; sleep 60'", app.pid));
        wait_until("perf top shows both functions", || screen().contains("three_quarters") && screen().contains("one_quarter"));
        let mounts = lab.sh("cat /proc/self/mountinfo").stdout;
        assert!(!mounts.contains(&format!("/proc/{}/", app.pid)));
        lab.sh("tmux -S socket send-keys q");
        wait_until("perf top ends", || screen().contains("status 0"));
        lab.sh("tmux -S socket kill-server");
        terminal.wait();
    });
}

/// What `perf top` shows of a process by the time it has a row.
fn first_screens(lab: &Lab, perf: &str, pid: u32) -> String {
    let keys =
        r"for _ in $(seq 300); do grep -aqs '%.*\[\.\]' top && break; sleep 0.1; done; echo q";
    let options = format!("--stdio -d 1 -e cpu-clock:u --no-bpf-event -p {pid}");
    lab.sh(&format!(
        "rm -f top; {{ {keys}; }} | stdbuf -oL {perf} top {options} > top"
    ));
    lab.read("top")
}

#[test]
fn top_does_not_show_a_map_that_an_earlier_owner_of_the_pid_left() {
    let lab = lab!("root" "perf");
    lab.write("jit.c", JIT);
    lab.sh("cc jit.c -o jit");
    let jit = lab.start("./jit");
    let map = jit.map_path();
    lab.sh(&format!(
        "echo '10000000 10 stale' > {map}; touch -d '1 hour ago' {map}"
    ));
    assert!(first_screens(&lab, "$PERF", jit.pid).contains("[.] stale"));
    let through_us = first_screens(&lab, "perfmap-gen perf", jit.pid);
    assert!(
        through_us.contains("[.] 0x") && !through_us.contains("stale"),
        "{through_us}"
    );
}

#[test]
fn top_keeps_two_builds_with_one_name_apart() {
    let lab = lab!("root" "perf");
    let first = deleted(&lab, "");
    let second = deleted(&lab, "-DMAJOR=other_major -DMINOR=other_minor");
    lab.with_each_perf(|| {
        let mut top = lab.spawn(&format!(
            "exec perfmap-gen perf top --stdio -e cpu-clock:u -d 1 -p {},{}",
            first.pid, second.pid
        ));
        top.wait_for("PerfTop", 3);
        let log = top.log();
        let screens: Vec<_> = log.split("PerfTop").collect();
        assert!(
            screens
                .iter()
                .any(|screen| screen.contains("three_quarters") && screen.contains("other_major")),
            "{log}"
        );
        top.stop("TERM");
    });
}
