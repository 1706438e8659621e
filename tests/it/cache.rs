//! What we put in perf's cache: whose it is, and how long it stays.

use crate::lab;
use crate::support::{as_user, deleted};

#[test]
fn what_root_puts_in_a_user_s_cache_is_that_user_s() {
    let lab = lab!("root" "perf");
    let user = as_user(&lab, 4242, "");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        lab.sh(&format!(
            "rm -rf user4242/.debug
            perfmap-gen --buildid-dir user4242/.debug perf record $SAMPLING -o perf.data -p {} -- sleep 0.3
            chown 4242 perf.data; test -z \"$(find user4242/.debug/perfmap-gen ! -user 4242)\"
            test -z \"$(find user4242/.debug -type d ! -user 4242)\"
            test -z \"$(find home/.local -user 4242)\"",
            app.pid
        ));
        let read_as_user = format!(
            "{user} perfmap-gen report --format folded | grep -q three_quarters; HOME=$PWD/user4242 $PERF script -f -F ip,sym,dso"
        );
        lab.sh(&read_as_user).names().assert_split();
    });
    lab.sh("rm -r user4242/.debug/perfmap-gen; mkdir not-theirs; ln -s $PWD/not-theirs user4242/.debug/perfmap-gen");
    lab.run("perfmap-gen --buildid-dir user4242/.debug inject -o out")
        .exits(1)
        .says("cannot write to perf's cache");
    lab.sh("test -z \"$(ls not-theirs)\"; test $(stat -c %u not-theirs) = 0");
}

#[test]
fn gc_goes_by_an_entry_s_last_use() {
    let lab = lab!("perf");
    let app = deleted(&lab, "");
    lab.record(app.pid, "");
    let age = "find home/.debug/perfmap-gen -depth -exec touch -h -d '3 days ago' {} +";
    let gc = "perfmap-gen gc --cache --max-age 1d";
    lab.sh(&format!(
        "perfmap-gen inject -o old.data; {age}; perfmap-gen inject -o new.data; {gc}"
    ));
    lab.names("new.data").assert_split();
    lab.sh(&format!("{age}; {gc}"));
    lab.names("new.data").assert_unnamed();
}
