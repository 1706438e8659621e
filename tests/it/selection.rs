//! A recording has what was asked for, and nothing about other processes.

use crate::lab;
use crate::support::{Lab, Output, Running};
use std::collections::BTreeSet;

/// Cgroups of our own called `a`, `b` and [`OUTSIDER`], each with a process that runs a program of that name.
struct Tenants<'a> {
    lab: &'a Lab,
    top: String,
    processes: Vec<Running>,
}

/// A cgroup that no test selects. Its name must appear in no recording.
const OUTSIDER: &str = "secret-of-other";

/// A script that runs its arguments with tracefs mounted.
const WITH_TRACEFS: &str = r#"mount -t tracefs none /sys/kernel/tracing 2> /dev/null; exec "$@""#;

impl<'a> Tenants<'a> {
    fn start(lab: &'a Lab, test: &str) -> Self {
        let mount = lab.sh("findmnt -nro TARGET -t cgroup2 | head -1").stdout;
        let top = format!("{}/perfmap-gen-{test}-{}", mount.trim(), std::process::id());
        lab.sh(&format!(
            "mkdir -p {top}/{{a/inner,b,{OUTSIDER}}}; cc -O1 $F/split.c -o a; cp a b; cp /bin/sleep {OUTSIDER}"
        ));
        let start = |cgroup: &str, command: &str| {
            lab.start(&format!(
                "sh -c 'echo $$ > {top}/{cgroup}/cgroup.procs; {command}'"
            ))
        };
        let outsider = start(
            OUTSIDER,
            &format!("echo ready; while :; do ./{OUTSIDER} 0.02; done"),
        );
        let processes = vec![
            start("a/inner", "exec ./a"),
            start("b", "exec ./b"),
            outsider,
        ];
        Self {
            lab,
            top,
            processes,
        }
    }

    /// Records these events in `a` and `b`, and returns each `comm event:` that has samples. It needs the script
    /// `tracefs`.
    fn sampled(&self, events: &str) -> BTreeSet<String> {
        let selector = self.selector(&["a", "a/inner", "b"]);
        let record =
            format!("perfmap-gen perf {selector} record -q --no-bpf-event {events} -o perf.data");
        let script = self.lab.sh(&format!(
            "unshare --mount sh tracefs {record} -- sleep 0.4; $PERF script -F comm,event"
        ));
        let mut sampled = BTreeSet::new();
        for line in script.stdout.lines() {
            sampled.insert(line.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        sampled
    }

    fn selector(&self, cgroups: &[&str]) -> String {
        cgroups
            .iter()
            .map(|cgroup| format!("--cgroup {}/{cgroup} ", self.top))
            .collect()
    }
}

impl Drop for Tenants<'_> {
    fn drop(&mut self) {
        self.processes.clear();
        let remove = format!("find {} -depth -type d -exec rmdir {{}} +", self.top);
        self.lab.run(&format!(
            "for try in $(seq 100); do {remove} && break; sleep 0.05; done"
        ));
    }
}

#[test]
fn every_event_covers_exactly_two_cgroups_and_keeps_its_filter() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "events");
    lab.write("tracefs", WITH_TRACEFS);
    lab.with_each_perf(|| {
        let all = tenants.sampled(
            "-e 'sched:sched_stat_r*' -e '{cpu-clock,task-clock}' -e 'sched:sched_process_e*'",
        );
        let events = ["sched:sched_stat_runtime:", "cpu-clock:", "task-clock:"];
        let mut expected = BTreeSet::new();
        for event in events {
            expected.insert(format!("a {event}"));
            expected.insert(format!("b {event}"));
        }
        assert_eq!(all, expected);
        let filtered = tenants.sampled(&format!(
            "-e sched:sched_stat_runtime --filter 'common_pid == {}'",
            tenants.processes[0].pid
        ));
        assert_eq!(filtered, ["a sched:sched_stat_runtime:".to_owned()].into());
    });
    let refused = format!(
        "perfmap-gen perf {} record -e no-such-event true",
        tenants.selector(&["a", "b"])
    );
    lab.run(&refused).exits(1).says("no-such-event");
}

/// Makes `nap`, `idler` and [`OUTSIDER`], which are builds of `nap.c`, and the script `boxed`. That runs a script in a
/// pid namespace of its own, where each of the three runs deleted in a cgroup of its name below `$C`.
fn prepare_nappers(lab: &Lab) {
    lab.sh("cc -O0 $F/nap.c -o original");
    lab.write(
        "inside",
        format!(
            r#"mount -t tracefs none /sys/kernel/tracing 2> /dev/null || true; mount -t tmpfs none /tmp
            for name in nap idler {OUTSIDER}; do
                mkdir $C/$name; cp original $name; mkfifo ready
                (echo $BASHPID > $C/$name/cgroup.procs; exec ./$name > ready) &
                read < ready; rm $name ready; declare ${{name%%-*}}=$!
            done
            eval "$1""#
        ),
    );
    lab.write(
        "boxed",
        r#"export C=$(findmnt -nro TARGET -t cgroup2 | head -1)/perfmap-gen-naps-$$; mkdir $C
        trap 'find $C -depth -type d -exec rmdir {} +' EXIT
        unshare --fork --pid --mount-proc --kill-child bash -e -o pipefail inside "$(cat)""#,
    );
}

#[track_caller]
fn among_nappers(lab: &Lab, script: &str) -> Output {
    lab.write("script", script);
    lab.sh("bash boxed < script")
}

/// The comms that have samples in perf.data, with spaces between them.
#[track_caller]
fn sampled_comms(lab: &Lab) -> String {
    lab.sh("$PERF script -G -F comm | tr -d ' ' | sort -u | xargs echo -n")
        .stdout
}

#[track_caller]
fn assert_no_outsider(lab: &Lab) {
    lab.sh(&format!(
        "rm -rf undone.data; perfmap-gen inject --undo -o undone.data
        if grep -ar {OUTSIDER} perf.data undone.data; then false; fi"
    ));
}

#[test]
fn stat_and_trace_cover_exactly_the_selection() {
    let lab = lab!("root" "perf");
    prepare_nappers(&lab);
    lab.with_each_perf(|| {
        // Only the outsider changes its directory, and only `nap` asks for its parent.
        let output = among_nappers(
            &lab,
            r#"events='-e syscalls:sys_enter_getppid,syscalls:sys_enter_chdir'
            for selector in "--cgroup $C/nap --cgroup $C/idler" "--pid $nap"; do
                perfmap-gen perf $selector stat -x , $events -- sleep 0.2 2>&1 | cut -d, -f1,3 >> counts
            done
            perfmap-gen perf --cgroup $C/nap trace -e getppid,chdir,sched:sched_stat_runtime -o one -- sleep 0.2
            perfmap-gen perf --cgroup $C/nap --cgroup $C/idler trace -o two -- sleep 0.2"#,
        );
        output.says("takes only one cgroup");
        let counts = lab.sh("grep -v '^[0<]' counts | cut -d, -f2; rm counts").stdout;
        assert_eq!(counts, "syscalls:sys_enter_getppid\n".repeat(2));
        for (file, has_idler) in [("one", false), ("two", true)] {
            let traced = lab.read(file);
            assert!(traced.contains("getppid("), "{traced}");
            assert_eq!(traced.contains(" idler/"), has_idler, "{traced}");
            assert!(!traced.contains(&format!(" {OUTSIDER}/")), "{traced}");
            assert!(!traced.contains("chdir("), "{traced}");
        }
    });
}

#[test]
fn sched_record_keeps_both_ends_of_each_turn_and_nothing_of_other_processes() {
    let lab = lab!("root" "perf");
    prepare_nappers(&lab);
    let record = "sched record -q --no-bpf-event -m 256 -g -o perf.data";
    let check = |command: &str, comms: &str| {
        println!("{command}");
        among_nappers(&lab, &format!("perfmap-gen perf {command} -- sleep 0.2"));
        assert_eq!(sampled_comms(&lab), comms);
        assert_no_outsider(&lab);
        let events = lab
            .sh("$PERF script -F event,trace,ip,sym")
            .prints(" take_turn\n")
            .stdout;
        // The kernel reports these two in whichever task was running, so perf's -G and -p miss them.
        let turns = events.matches("prev_comm=nap ").count();
        let starts = events.matches("next_comm=nap ").count();
        assert!(starts > turns / 2, "{events}");
        assert!(events.contains("sched_waking: comm=nap "), "{events}");
    };
    lab.with_each_perf(|| {
        check(
            &format!("--cgroup $C/nap --cgroup $C/idler {record}"),
            "idler nap",
        )
    });
    check(&format!("--pid $nap {record} -z"), "nap");
    check(&format!("--name ^nap$ {record} --threads"), "nap");
    among_nappers(
        &lab,
        "perfmap-gen perf --pid $nap sched record -o - -- true || test $? = 2",
    )
    .says("give -o a file");
}

#[test]
fn a_tracepoint_names_no_task_outside_the_selection() {
    let lab = lab!("root" "perf");
    let mut tenants = Tenants::start(&lab, "fields");
    lab.write("tracefs", WITH_TRACEFS);
    lab.sh(&format!("mkdir busy; cp a busy/{OUTSIDER}"));
    tenants
        .processes
        .push(lab.start(&format!("busy/{OUTSIDER}")));
    // On one processor, the busy processes take turns.
    for process in &tenants.processes {
        lab.sh(&format!("taskset -pc 0 {}", process.pid));
    }
    let cgroups = tenants.selector(&["a", "b"]);
    let pids = format!("{},{}", tenants.processes[0].pid, tenants.processes[1].pid);
    let record = "record -q --no-bpf-event -e sched:sched_switch";
    let run = |command: &str| {
        println!("{command}");
        lab.sh(&format!(
            "unshare --mount sh tracefs {command} -- sleep 0.4"
        ));
        lab.sh("$PERF script")
    };
    lab.with_each_perf(|| {
        run(&format!("$PERF {record} -p {pids} -o perf.data"))
            .prints(&format!("next_comm={OUTSIDER}"));
        for options in [
            format!("{cgroups} {record} -o perf.data"),
            format!("{cgroups} {record} -o - > perf.data"),
            format!("--pid {pids} {record} -o perf.data"),
            format!("{record} -p {pids} -o perf.data"),
        ] {
            let events = run(&format!("perfmap-gen perf {options}"));
            let events = events.prints("next_comm=- next_pid=0 ").stdout;
            assert!(
                events.contains("next_comm=a ") || events.contains("next_comm=b "),
                "{events}"
            );
            assert_no_outsider(&lab);
        }
    });

    let outsider = format!(" {0}/{0} ", tenants.processes[3].pid);
    let assert_no_switch_to_outsider = || {
        let switches = lab.sh("$PERF script --show-switch-events | tr -s ' \\n' ' '");
        let switches = switches.prints("next pid/tid: 0/0 ").stdout;
        assert!(!switches.contains(&outsider), "{switches}");
    };
    // The fields of this tracepoint name no task.
    for event in ["cpu-clock:u", "timer:hrtimer_expire_exit"] {
        lab.sh(&format!(
            "unshare --mount sh tracefs perfmap-gen perf {cgroups} record --no-bpf-event -e {event} --switch-events -o perf.data -- sleep 0.3"
        ));
        assert_no_switch_to_outsider();
    }
    let cgroup = tenants.top.rsplit('/').next().unwrap();
    lab.sh(&format!(
        "$PERF record $SAMPLING --switch-events -a -G {cgroup}/a -o perf.data -- sleep 0.3
        perfmap-gen pack -o all.tar; tar xf all.tar perf.data"
    ));
    assert_no_switch_to_outsider();

    // A perf that is killed does not write the formats of its tracepoints.
    lab.run(&format!(
        "unshare --mount sh tracefs perfmap-gen perf {cgroups} {record} -m 1 -o killed.data -- sh -c 'sleep 1; kill -9 $PPID'"
    ));
    lab.sh(&format!(
        "! grep -aq {OUTSIDER} killed.data; test -s killed.data"
    ));
}

#[test]
fn a_full_disk_leaves_no_recording_of_other_processes_without_a_word() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "full");
    let selector = tenants.selector(&["a"]);
    lab.run(&format!(
        "mkdir small; unshare --mount sh -c 'mount -t tmpfs -o size=64k none small
        perfmap-gen record {selector} -e cpu-clock:u -F 9999 -g --duration 5s -o small/perf.data'"
    ))
    .exits(1)
    .says("small/perf.data.unfiltered lists other processes");

    // perf itself succeeds, since its file is small enough.
    lab.run(&format!(
        "unshare --mount sh -c 'mount -t tmpfs -o size=64m,nr_inodes=3 none small
        perfmap-gen perf {selector} record $SAMPLING -o small/perf.data -- touch small/last'"
    ))
    .exits(1)
    .says("no recording of only the selected processes was written to small/perf.data");
}

#[test]
fn a_rotated_file_that_a_killed_perf_has_left_unreadable_is_removed() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "killed");
    let selector = tenants.selector(&["a"]);
    lab.run(&format!(
        "mkdir out; perfmap-gen perf {selector} record $SAMPLING -m 1 --switch-output=signal -o out/p -- \
         sh -c 'sleep 0.3; kill -USR2 $PPID; until [ -e out/p.unfiltered.* ]; do sleep 0.1; done; sleep 0.5; kill -9 $PPID'"
    ))
    .says("out/p.unfiltered is removed");
    lab.sh("ls out/p.2*; ! ls out | grep unfiltered");
}

#[test]
fn the_events_of_two_cgroups_make_one_profile() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "sum");
    let selector = tenants.selector(&["a", "b"]);
    lab.with_each_perf(|| {
        lab.sh(&format!(
            "perfmap-gen perf {selector} record $SAMPLING -o perf.data -- sleep 0.3"
        ));
        lab.sh("perfmap-gen report --format folded")
            .prints("a;three_quarters ")
            .prints("b;three_quarters ");
    });
}

#[test]
fn only_the_bpf_programs_that_have_samples_are_in_a_recording() {
    let lab = lab!("root" "perf");
    let mut tenants = Tenants::start(&lab, "bpf");
    for (cgroup, name) in [("a", "own_filter"), (OUTSIDER, "secret_filter")] {
        lab.sh(&format!(
            "sed s/multiply/{name}/ $F/bpf.c | cc -I $F -xc - -o {cgroup}.bpf"
        ));
        let start = format!(
            "echo $$ > {}/{cgroup}/cgroup.procs; exec ./{cgroup}.bpf",
            tenants.top
        );
        tenants
            .processes
            .push(lab.start(&format!("sh -c '{start}'")));
    }
    let selector = tenants.selector(&["a"]);
    let check = |command: &str| {
        println!("{command}");
        lab.sh(&format!(
            "rm -f perf.data; perfmap-gen {command} -- sleep 0.3"
        ));
        lab.sh("! grep -aq secret_filter perf.data");
        lab.sh("$PERF script -F ip,sym").prints("_own_filter\n");
    };
    check(&format!("record -e cpu-clock {selector}"));
    lab.with_each_perf(|| {
        check(&format!(
            "perf {selector} record -e cpu-clock -o - > perf.data"
        ));
        check(&format!("perf {selector} record -e cpu-clock -o perf.data"));
        // `perf annotate` needs the header's copy of the program.
        lab.sh("$PERF report --header-only -I")
            .prints("_own_filter");
    });
}

#[test]
fn a_recording_of_a_cgroup_gets_its_name_only_once_the_others_are_out() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "killed");
    let selector = tenants.selector(&["a"]);
    for command in [
        format!("perfmap-gen record -e cpu-clock:u {selector} -o out/perf.data"),
        format!("perfmap-gen perf {selector} record $SAMPLING -o out/perf.data"),
    ] {
        lab.sh("rm -rf out; mkdir out; echo earlier > out/perf.data");
        let mut recorder = lab.start(&format!("{command} -- sh -c 'echo ready; exec sleep 60'"));
        recorder.signal_group("KILL");
        recorder.wait();
        assert_eq!(lab.read("out/perf.data"), "earlier\n");
        lab.sh(&format!(
            "rm out/perf.data.unfiltered; {command} -- sleep 0.2; ls out | xargs"
        ))
        .prints("perf.data perf.data.old\n");
        assert_eq!(lab.read("out/perf.data.old"), "earlier\n");
    }
    lab.run(&format!(
        "perfmap-gen perf {selector} record -o out/ -- true"
    ))
    .exits(2)
    .says("neither a plain file nor a recording");
    lab.sh(&format!(
        "perfmap-gen perf {selector} record $SAMPLING -o /dev/stdout -- sleep 0.2 > perf.data"
    ));
    assert_no_outsider(&lab);
    lab.sh(&format!(
        "rm -r out; mkdir out
        perfmap-gen perf {selector} record $SAMPLING --switch-output=1s -o out/perf.data -- sleep 1.5
        if grep -ar {OUTSIDER} out || ls out | grep -v '^perf.data.[0-9]*$'; then false; fi
        test $(ls out | wc -l) -gt 1"
    ));
}

/// A sysfs whose memory events, by Intel's and AMD's names, are the software clock.
const STAND_IN_PMU: &str = r#"d=sys/bus/event_source/devices; mkdir -p $d sys/devices; ln -s /sys/devices/system sys/devices
    ln -s /sys/bus/event_source/devices/software $d; ln -s /sys/kernel /sys/fs sys
    for pmu in cpu ibs_op; do
        mkdir -p $d/$pmu/{events,format}; echo 1 > $d/$pmu/type; ln -s ../bus/event_source/devices/$pmu sys/devices
        echo config:0-7 > $d/$pmu/format/event; echo config1:0-15 > $d/$pmu/format/ldlat
        for event in mem-loads mem-stores; do echo event=0 > $d/$pmu/events/$event; done
    done"#;

#[test]
fn the_record_of_perf_s_other_commands_covers_exactly_the_selection() {
    let lab = lab!("root" "perf");
    prepare_nappers(&lab);
    lab.sh(STAND_IN_PMU);
    lab.with_each_perf(|| {
        for (command, comms) in [
            // Nothing need contend for a lock, so this adds an event that has samples for sure.
            ("--cgroup $C/nap lock record -m 64 -e raw_syscalls:sys_enter", "nap"),
            ("--cgroup $C/nap trace record -m 64 -g", "nap"),
            // perf has no event for loads alone on AMD processors.
            ("--cgroup $C/nap mem -t load,store record -p -g -F 9999", "nap"),
            ("--cgroup $C/nap --cgroup $C/idler c2c record -u -g -F 9999", "idler nap"),
        ] {
            println!("{command}");
            among_nappers(
                &lab,
                &format!("SYSFS_PATH=$PWD/sys perfmap-gen perf {command} -q --no-bpf-event -o perf.data -- sleep 0.15"),
            );
            assert_eq!(sampled_comms(&lab), comms);
            assert_no_outsider(&lab);
            lab.sh("$PERF script -F ip,sym").prints(" take_turn\n");
        }
    });
}

#[test]
fn our_options_come_between_none_of_perf_s_and_its_value() {
    let lab = lab!("root" "perf");
    prepare_nappers(&lab);
    lab.sh(r#"printf '#!/bin/sh\necho " $* "\n' > echo-perf; chmod +x echo-perf"#);
    lab.with_each_perf(|| {
        for command in ["top", "record", "stat", "trace"] {
            // These are all the options that take a value, but for those that choose processes or a recording.
            let options = lab.sh(&format!(
                "($PERF {command} -h 2>&1 || true) | grep -oP '^ +(-., )?\\K--[\\w-]+(?= <)' |
                grep -vxE -e '--(pid|tid|uid|cgroup|for-each-cgroup|bpf-prog|input)' | xargs printf '%s value '"
            ));
            let options = options.prints("--cpu value ").stdout;
            // Only if all values were taken for values is this option found.
            lab.run(&format!("PERF=$PWD/echo-perf perfmap-gen perf --all {command} {options} --uid 0"))
                .exits(2)
                .says("perf's --uid");
        }
    });
    among_nappers(
        &lab,
        "PERF=$PWD/echo-perf perfmap-gen perf --cgroup $C/nap top --stdio --sort comm,dso",
    )
    .prints(" --sort comm,dso --event cycles --all-cpus --cgroup ");
}

#[test]
fn a_pod_of_podman_is_selected_by_its_name() {
    let lab = lab!("root" "perf" "podman" "runc");
    lab.sh("mkdir root; cc -O0 -static $F/nap.c -o root/cart; cp root/cart root/till; cp root/cart root/lone");
    lab.write(
        "containers.conf",
        "[containers]
        netns = 'none'
        default_ulimits = ['nofile=1024:1024', 'nproc=1024:1024']
        [engine]
        runtime = 'runc'
        cgroup_manager = 'cgroupfs'
        events_logger = 'none'",
    );
    lab.write(
        "inside",
        r#"for directory in /run /dev/shm /var/lib /var/cache /tmp; do mount -t tmpfs none $directory; done
        p() { CONTAINERS_CONF=$PWD/containers.conf podman --root $PWD/r --runroot /run/p --storage-driver vfs "$@" > /dev/null; }
        trap 'p rm -af -t 0' EXIT
        p pod create --name Shop --infra=false --share-parent=false
        for name in cart till; do p run -d --pod Shop --name $name --rootfs $PWD/root /$name; done
        p run -d --name lone --rootfs $PWD/root /lone
        perfmap-gen perf --pod Shop record $SAMPLING -o perf.data -- sleep 0.3
        perfmap-gen explain --pod bank || true"#,
    );
    lab.sh("unshare --fork --pid --net --mount-proc --kill-child bash -e inside")
        .says("no pod bank")
        .says("podman/Shop");
    assert_eq!(sampled_comms(&lab), "cart till");
    lab.sh("perfmap-gen report --pod shop --sort pod,container-name | tr -s ' '")
        .prints("podman/Shop cart")
        .prints("podman/Shop till");
}

/// Records with `command`. The result names `a`, and has no trace of the outsider, even once our rewrite is undone.
fn assert_records_only_a(lab: &Lab, command: &str) {
    println!("{command}");
    lab.sh(&format!(
        "rm -rf perf.data; {command} -- sleep 0.4; perfmap-gen inject --undo -o undone.data"
    ));
    lab.sh(&format!(
        "$PERF report -D -i perf.data > dump; ! grep -ar {OUTSIDER} dump perf.data undone.data"
    ));
    lab.sh("rm -r undone.data");
    lab.sh("$PERF script -F ip,sym,dso --comms a")
        .names()
        .assert_split();
}

#[test]
fn a_recording_of_a_cgroup_has_nothing_of_its_neighbours() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "neighbours");
    let selector = tenants.selector(&["a"]);

    assert_records_only_a(
        &lab,
        &format!("perfmap-gen record -e cpu-clock:u {selector}"),
    );
    lab.with_each_perf(|| {
        for options in [
            "-z -o perf.data",
            "--all-cgroups --buildid-all -o perf.data",
            "--all-cgroups -o - > perf.data",
        ] {
            assert_records_only_a(
                &lab,
                &format!("perfmap-gen perf {selector} record $SAMPLING {options}"),
            );
        }
    });
    // Also when there is no cache to put names in.
    lab.sh("touch blocked; cp a copy; mv copy a");
    let record = format!(
        "perfmap-gen --buildid-dir blocked/cache perf {selector} record -N $SAMPLING -o perf.data"
    );
    lab.sh(&format!(
        "{record} -- sleep 0.3; ! grep -q {OUTSIDER} perf.data"
    ))
    .says("cannot write to perf's cache");
}

#[test]
fn a_stream_puts_a_binary_in_perf_s_cache_only_once_its_process_is_in_the_selection() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "cache");
    let selector = tenants.selector(&["a"]);
    lab.sh("sed s/three_quarters/late_comer/ $F/split.c | cc -O1 -I$F -xc - -o joiner");
    lab.sh("sed s/three_quarters/never_selected/ $F/split.c | cc -O1 -I$F -xc - -o other");
    let joiner = lab.start("./joiner");
    let _other = lab.start("./other");
    lab.sh("rm joiner other");
    let join = format!("echo {} > {}/a/inner/cgroup.procs", joiner.pid, tenants.top);
    lab.sh(&format!(
        "perfmap-gen perf {selector} record $SAMPLING -m 8 -o - -- sh -c 'sleep 0.5; {join}; sleep 0.3' > perf.data"
    ));
    lab.names("perf.data").assert_share("late_comer", 5.0);
    lab.sh("if grep -r never_selected home; then false; fi");
}

#[test]
fn a_pack_has_only_what_its_samples_need() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "pack");
    lab.sh("echo 'void never_called(void) {}' | cc -shared -xc - -o libidle.so");
    let app = lab.start(&format!(
        "sh -c 'echo $$ > {}/a/inner/cgroup.procs; LD_PRELOAD=$PWD/libidle.so exec ./b'",
        tenants.top
    ));
    let cgroup = tenants.top.rsplit('/').next().unwrap();
    lab.with_each_perf(|| {
        lab.sh(&format!("$PERF record $SAMPLING -F 999 --call-graph dwarf -a -G {cgroup}/a -o perf.data -- sleep 0.4"));
        lab.sh(&format!("grep -q {OUTSIDER} perf.data; perfmap-gen pack -o all.tar"));
        lab.sh(&format!("! grep -aq -e {OUTSIDER} -e never_called all.tar"));
        lab.sh(&format!("rm -r home; perfmap-gen report -i all.tar --pid {} --format folded", app.pid))
            .prints(";main;caller;three_quarters ");
    });
}

#[test]
fn a_later_scan_without_the_runtime_s_directory_keeps_the_container_s_name() {
    let lab = lab!("root" "perf" "runc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
    let web = lab.container_with(
        "runc",
        "exec /bin/app",
        serde_json::json!({ "nerdctl/name": "kept-name" }),
    );
    let pid = web.process_mapping("/bin/app");
    lab.sh("perfmap-gen --runtime-root state --container kept-name");
    lab.record(pid, "");
    // The runtime's state is gone too, as it is for a user who may not read it.
    lab.sh(&format!(
        "mv state hidden; perfmap-gen --pid {pid}; perfmap-gen report --container kept-name; mv hidden state"
    ))
    .prints("three_quarters");
}

#[test]
fn a_descendant_that_ends_before_perf_attaches_does_not_stop_the_recording() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o app");
    let parent = lab.start("sh -c './app & while :; do sleep 0.02; done'");
    lab.with_each_perf(|| {
        lab.sh(&format!(
            "perfmap-gen perf --pid {} record $SAMPLING -o perf.data -- sleep 0.3",
            parent.pid
        ));
        lab.names("perf.data").assert_share("three_quarters", 50.0);
    });
}

#[test]
fn a_cgroup_that_is_sampled_by_pid_gets_a_warning() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "mixed");
    lab.sh(&format!(
        "perfmap-gen record {} --pid {} --duration 0.2",
        tenants.selector(&["a"]),
        tenants.processes[1].pid
    ))
    .says("sampling by pid");
}
