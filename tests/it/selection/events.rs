//! Each event covers exactly the processes that were selected.

use super::{
    OUTSIDER, Tenants, WITH_TRACEFS, among_nappers, assert_no_outsider, prepare_nappers,
    sampled_comms,
};
use crate::lab;
use std::collections::BTreeSet;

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
fn one_scan_warns_of_an_empty_cgroup_even_if_quiet() {
    let lab = lab!("root" "perf");
    let tenants = Tenants::start(&lab, "empty");
    lab.sh(&format!("mkdir {}/empty", tenants.top));
    let selector = tenants.selector(&["a", "empty"]);
    let output = lab.sh(&format!("perfmap-gen watch --once -q {selector}"));
    assert_eq!(output.stderr.lines().count(), 1, "{}", output.stderr);
    output.says("/empty has no running process");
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
