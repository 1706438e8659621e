//! A JIT forks, and the child shares its log or its memory.

use crate::lab;
use crate::support::{BOXED, Lab};

/// The child puts fn_65 in the place of fn_64, and then the parent runs what it has there.
const STEPS: &str = "compile,0,64 sleep,20 run,jit,0,60 fork sleep,20 compile,0,65 sleep,20 run,jit,0,60 exit run,jit,0,60";

/// Changes to `random.c`.
const KEEPS_THE_LOG: &str = "/if (list) fclose(list);/d; /^    list = NULL;/d";
const SHARES_MEMORY: &str = "s/MAP_PRIVATE | MAP_ANON/MAP_SHARED | MAP_ANON/";

fn build(lab: &Lab, changes: &str) {
    lab.sh(&format!(
        "sed '{changes}' $F/random.c | cc -O1 -I$F -x c - -o app -ldl"
    ));
}

/// Records some steps of a changed `random.c`. Returns the samples in fn_64 and fn_65 that have their right names.
#[track_caller]
fn record_and_check(lab: &Lab, changes: &str, listing: &str, steps: &str) -> [usize; 2] {
    build(lab, changes);
    let record = format!(
        "LISTING={listing} perfmap-gen perf record $SAMPLING -o perf.data -- ./app {steps}"
    );
    lab.sh(&format!(
        "unshare --mount sh -ec 'mount -t tmpfs none /tmp; {record}'"
    ));
    let mut right = [0, 0];
    for line in lab.sh("$PERF script -F ip,sym").stdout.lines() {
        let (ip, name) = line.trim().split_once(' ').unwrap();
        let Some(number) = name.strip_prefix("fn_") else {
            continue;
        };
        // fn_N spins at the offset 16 N of its page. A sample before that is on its way there.
        let spinning_in = usize::from_str_radix(ip, 16).unwrap() % 4096 / 16;
        let named = number
            .trim_end_matches(" [unproven]")
            .parse::<usize>()
            .unwrap();
        if (64..=65).contains(&spinning_in) {
            assert_eq!(named, spinning_in, "{listing}: {line}");
            right[named - 64] += 1;
        }
    }
    right
}

#[test]
fn a_child_that_lists_in_its_parent_s_log_does_not_swap_names_with_it() {
    let lab = lab!("root" "perf");
    let then_exec =
        "compile,0,64 sleep,20 run,jit,0,60 fork compile,0,65 exec,app exit run,jit,0,60";
    for (listing, steps) in [
        ("AppendedMap", STEPS),
        ("Jitdump", STEPS),
        ("AppendedMap", then_exec),
    ] {
        let [before_the_fork, _] = record_and_check(&lab, KEEPS_THE_LOG, listing, steps);
        assert!(before_the_fork > 0, "{listing}");
    }
}

#[test]
fn a_child_may_have_listed_in_its_parent_s_log_before_it_opened_its_own() {
    let lab = lab!("root" "perf");
    let changes =
        format!("{KEEPS_THE_LOG}; s/if (!list) open_list/if (!list || number == 66) open_list/");
    let steps = STEPS.replace("compile,0,65 ", "compile,0,65 sleep,20 compile,1,66 ");
    for listing in ["AppendedMap", "Jitdump"] {
        let [before_the_fork, _] = record_and_check(&lab, &changes, listing, &steps);
        assert!(before_the_fork > 0, "{listing}");
    }
}

/// The workload names its thread after the function that it runs.
#[track_caller]
fn assert_only_the_second_function_is_called_fn_65(lab: &Lab) {
    let script = lab.sh("$PERF script -F comm,ip,sym").stdout;
    let samples = |thread: &str, name: &str| {
        let is_wanted = |line: &&str| line.trim().starts_with(thread) && line.ends_with(name);
        script.lines().filter(is_wanted).count()
    };
    assert!(samples("fn_64", "") > 0, "{script}");
    assert_eq!(samples("fn_64", " fn_65"), 0, "{script}");
    assert!(samples("fn_65", " fn_65") > 0, "{script}");
}

#[test]
fn a_child_s_function_is_unproven_before_its_line_if_the_parent_s_log_is_lost() {
    let lab = lab!("root" "perf");
    build(&lab, "");
    let steps = "compile,0,64 fork run,jit,0,60 compile,0,65 sleep,30 run,jit,0,60 exit";
    for (listing, more_steps, afterwards) in [
        ("AppendedMap", "", "rm $(grep -l fn_64 /tmp/perf-*.map)"),
        ("Jitdump", "", "rm $(grep -l fn_64 /tmp/jit-*.dump)"),
        ("Jitdump", "exec,app sleep,30 compile,1,66", "true"),
    ] {
        lab.write(
            "record.sh",
            format!(
                "mount -t tmpfs none /tmp
                LISTING={listing} $PERF record $SAMPLING -o perf.data -- ./app {steps} {more_steps}
                {afterwards}
                perfmap-gen inject --in-place -i perf.data"
            ),
        );
        lab.sh("unshare --mount sh -e record.sh");
        assert_only_the_second_function_is_called_fn_65(&lab);
    }
}

#[test]
fn so_is_that_of_a_child_that_was_forked_before_the_recording() {
    let lab = lab!("root" "perf");
    // The parent closes its map, which could otherwise still be read through its descriptor.
    build(&lab, "s/^  int status;/& fclose(list);/");
    let steps = "compile,0,64 fork compile,1,66 ask,ready run,jit,0,60 compile,0,65 sleep,30 run,jit,0,60 ask,done exit";
    let mut family = lab.start(&format!("env LISTING=AppendedMap {BOXED} $PWD/app {steps}"));
    let child = family.innermost();
    lab.sh(&format!(
        "rm $(grep -l fn_64 /proc/{child}/root/tmp/perf-*.map)"
    ));
    let mut perf = lab.start(&format!(
        "$PERF record $SAMPLING -o perf.data -p {child} -- sh -c 'echo ready; read line'"
    ));
    family.send_line();
    family.wait_for("done", 1);
    perf.send_line();
    assert_eq!(perf.wait(), 0);
    lab.sh("perfmap-gen inject --in-place -i perf.data");
    assert_only_the_second_function_is_called_fn_65(&lab);
}

#[test]
fn a_parent_has_the_function_that_its_child_has_put_in_their_shared_memory() {
    let lab = lab!("root" "perf");
    let in_memfd = r#"s/MAP_PRIVATE | MAP_ANONYMOUS, -1/MAP_SHARED, ({ int fd = memfd_create("code", 0); !ftruncate(fd, 1 << 16) * fd; })/"#;
    for (changes, listing) in [
        (SHARES_MEMORY.into(), "AppendedMap"),
        (in_memfd.into(), "Jitdump"),
        (format!("{SHARES_MEMORY}; {KEEPS_THE_LOG}"), "Jitdump"),
    ] {
        // The parent runs the child's function from that one's own loop.
        let changes = format!("{changes}; s/^  int status;/& compiled[0] += SLOT;/");
        let right = record_and_check(&lab, &changes, listing, STEPS);
        assert!(right[0] > 0 && right[1] > 0, "{changes}: {right:?}");
    }
}

#[test]
fn a_line_of_a_worker_that_is_outside_the_recording_does_not_name_its_parent_s_code() {
    let lab = lab!("root" "perf");
    // The parent goes on to its next step while the child sleeps.
    build(
        &lab,
        &format!("{KEEPS_THE_LOG}; s/waitpid(child, &status, 0) == child/!(status = 0)/"),
    );
    let steps = "compile,0,64 fork sleep,100 compile,0,65 ask,ready exit run,jit,0,60000";
    let family = lab.start(&format!("env LISTING=AppendedMap {BOXED} $PWD/app {steps}"));
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p $(ps -o ppid= -p {} | xargs) -- sleep 0.2",
        family.innermost()
    ));
    lab.names("perf.data")
        .assert_share("[contested JIT code]", 90.0);
}

#[test]
fn shared_code_is_unproven_if_a_relative_is_outside_the_recording() {
    let lab = lab!("root" "perf");
    build(&lab, SHARES_MEMORY);
    let steps = "compile,0,64 fork ask,ready run,jit,0,60000 exit";
    let mut family = lab.start(&format!("env LISTING=AppendedMap {BOXED} $PWD/app {steps}"));
    family.send_line();
    lab.sh(&format!(
        "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.2",
        family.innermost()
    ));
    lab.names("perf.data")
        .assert_share("fn_64 [unproven]", 90.0);
}
