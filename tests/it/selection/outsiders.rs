//! No output holds anything about the other processes.

use super::{
    OUTSIDER, Tenants, WITH_TRACEFS, among_nappers, assert_no_outsider, prepare_nappers,
    sampled_comms,
};
use crate::lab;
use crate::support::Lab;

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
fn a_program_that_a_member_starts_in_another_cgroup_is_an_outsider() {
    let lab = lab!("root" "perf");
    let mut tenants = Tenants::start(&lab, "engine");
    let top = &tenants.top;
    // As an engine does, it starts each job in another cgroup than its own.
    lab.write(
        "engine",
        format!(
            "echo $$ > {top}/a/cgroup.procs; echo ready
             while :; do (echo 0 > {top}/b/cgroup.procs; exec ./{OUTSIDER} 0.05); done"
        ),
    );
    tenants.processes.push(lab.start("sh engine"));
    let selector = tenants.selector(&["a"]);
    for command in [
        format!("record -e cpu-clock:u {selector}"),
        format!("perf {selector} record $SAMPLING -o perf.data"),
        format!("perf {selector} record $SAMPLING -o - > perf.data"),
    ] {
        assert_records_only_a(&lab, &format!("perfmap-gen {command}"));
    }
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
