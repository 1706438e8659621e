//! A JIT forks, and the child shares its log or its memory.

use crate::lab;
use crate::support::Lab;

/// The child puts fn_65 in the place of fn_64, and then the parent runs what it has there.
const STEPS: &str = "compile,0,64 sleep,20 run,jit,0,60 fork sleep,20 compile,0,65 sleep,20 run,jit,0,60 exit run,jit,0,60";

/// Records those steps of a changed `random.c`. Returns the samples in fn_64 and fn_65 that have their right names.
#[track_caller]
fn record_and_check(lab: &Lab, changes: &str, listing: &str) -> [usize; 2] {
    lab.sh(&format!(
        "sed '{changes}' $F/random.c | cc -O1 -I$F -x c - -o app -ldl"
    ));
    let record = format!(
        "LISTING={listing} perfmap-gen perf record $SAMPLING -o perf.data -- ./app {STEPS}"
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
    let keeps_the_log = "/if (list) fclose(list);/d; /^    list = NULL;/d";
    for listing in ["AppendedMap", "Jitdump"] {
        let [before_the_fork, _] = record_and_check(&lab, keeps_the_log, listing);
        assert!(before_the_fork > 0, "{listing}");
    }
}

#[test]
fn a_parent_has_the_function_that_its_child_has_put_in_their_shared_memory() {
    let lab = lab!("root" "perf");
    // The parent runs the child's function from that one's own loop.
    let shares_memory =
        "s/MAP_PRIVATE | MAP_ANON/MAP_SHARED | MAP_ANON/; s/^  int status;/& compiled[0] += SLOT;/";
    for listing in ["AppendedMap", "Jitdump"] {
        let right = record_and_check(&lab, shares_memory, listing);
        assert!(right[0] > 0 && right[1] > 0, "{listing}: {right:?}");
    }
}
