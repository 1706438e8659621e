//! Weak evidence is not trusted, and what can be proven is named.

use crate::lab;
use crate::support::records::{header, word_at, words};
use crate::support::{TWO_BUILDS, as_user, deleted};

#[test]
fn a_perf_that_cannot_enter_the_container_reads_the_host_s_build_id() {
    let lab = lab!("root" "perf");
    lab.sh(&format!(
        "FLAGS=-static; {TWO_BUILDS}; cp other app; install -D right root$PWD/app"
    ));
    lab.with_each_perf(|| {
        let app = lab.start("./launch root root $PWD/app");
        let perf = "setpriv --bounding-set=-sys_admin $PERF record $SAMPLING -o perf.data";
        lab.sh(&format!("{perf} -p {} -- sleep 0.6", app.pid));
        lab.injected("").assert_split();
        lab.sh(&format!("perfmap-gen --pid {}", app.pid));
        drop(app);
        lab.names("perf.data").assert_share("other_major", 50.0);
        lab.injected("").assert_split();
        lab.sh("rm -r home/.local");
        lab.injected("").assert_unnamed();
    });
}

#[test]
fn a_library_that_is_rewritten_and_reopened_after_the_recording() {
    let lab = lab!("perf");
    let shared_id = "0xcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd";
    for (id, new_name) in [
        ("sha1", "other_major"),
        (shared_id, "other_quarters"),
        ("none", "other_major"),
    ] {
        let build = format!("cc -O1 -shared -fPIC -DLIBRARY -Wl,--build-id={id} $F/split.c");
        lab.sh(&format!(
            "{build} -o old.so; {build} -DMAJOR={new_name} -DMINOR=own_quarter -o new.so; cc $F/launch.c -o launch"
        ));
        lab.with_each_perf(|| {
            lab.sh("rm -f lib.so; cp old.so lib.so; cp old.so idle.so");
            let mut host = lab.start("./launch library ./lib.so ./idle.so ./lib.so");
            lab.sh(&format!("perfmap-gen --store kept --pid {}", host.pid));
            lab.record(host.pid, "");
            host.send_line();
            host.wait_for("ready", 2);
            lab.sh("cat new.so > lib.so");
            host.send_line();
            host.wait_for("ready", 3);
            // Only a build ID of its own shows that it was not rewritten between the scan and the samples too.
            let shares_id = id == shared_id;
            let kept = lab.injected("--store kept");
            if id == "none" || shares_id {
                kept.assert_marked_split();
            } else {
                kept.assert_split();
            }
            let alone = lab.injected("");
            let report = lab.sh("perfmap-gen report").stdout;
            if shares_id {
                alone.assert_absent(new_name);
                assert!(!report.contains(&format!("{new_name}\n")));
            } else {
                alone.assert_unnamed();
                assert!(!report.contains(new_name));
            }
        });
    }
}

#[test]
fn a_copy_over_a_program_keeps_its_inode_and_an_old_time() {
    let lab = lab!("perf");
    for (id, options) in [("none", ""), ("sha1", "-B --no-buildid-mmap")] {
        lab.sh(&format!(
            "FLAGS=-Wl,--build-id={id}; {TWO_BUILDS}; touch -d '1 day ago' other"
        ));
        lab.with_each_perf(|| {
            lab.sh(&format!(
                "cp right app; $PERF record $SAMPLING {options} -o perf.data -- ./app 300 > out"
            ));
            lab.injected("").assert_split();
            lab.sh("cp -p other app");
            lab.names("perf.data").assert_share("other_major", 50.0);
            lab.injected("").assert_unnamed();
        });
    }
}

#[test]
fn a_recording_under_another_host_name() {
    let lab = lab!("root" "perf");
    let app = deleted(&lab, "");
    lab.with_each_perf(|| {
        let record = format!(
            "$PERF record $SAMPLING -o perf.data -p {} -- sleep 0.6",
            app.pid
        );
        lab.sh(&format!(
            "unshare --uts sh -c \"hostname sidecar; {record}\""
        ));
        lab.names("perf.data").assert_unnamed();
        lab.injected("").assert_split();
    });
}

#[test]
fn a_library_inside_a_program() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -shared -fPIC -nostdlib -fvisibility=hidden -DINSIDE $F/bundle.c -o inside.so -Wl,-e,inside,-z,noseparate-code
        cc $F/bundle.c -o app; truncate -s 64K app; cat inside.so >> app");
    let app = lab.start("./app");
    lab.with_each_perf(|| {
        lab.record(app.pid, "");
        lab.names("perf.data").assert_absent("inside");
        lab.sh("rm -rf home/.local");
        lab.injected("").assert_share("inside [unproven]", 99.0);
        lab.sh(&format!("perfmap-gen --pid {}", app.pid));
        lab.record(app.pid, "");
        lab.injected("").assert_share("inside", 99.0);
    });
}

/// Gives a recording the build ID table of early perf 6.12, which writes 36 bytes after each entry that the entry's
/// size does not count. The entry for `app` comes last, so that a reader must get past the others.
fn with_padded_build_ids(mut file: Vec<u8>) -> Vec<u8> {
    // The data is followed by an offset and a size for each feature. Two features can come before the build IDs.
    let data_end = word_at(&file, header::DATA_OFFSET) + word_at(&file, header::DATA_SIZE);
    let earlier_features = (file[header::FEATURES] & 3).count_ones() as usize;
    let slot = data_end + 16 * earlier_features;

    let mut old_table = &file[word_at(&file, slot)..][..word_at(&file, slot + 8)];
    let mut entries = Vec::new();
    while let Some(size) = old_table.get(6..8) {
        let size = usize::from(u16::from_le_bytes([size[0], size[1]]));
        let entry = old_table.split_off(..size).unwrap();
        entries.push([entry, &[0; 36]].concat());
    }
    entries.sort_by_key(|entry| entry.windows(5).any(|name| name == b"/app\0"));
    assert!(entries.len() > 1);

    let table = entries.concat();
    let place = words(&[file.len() as u64, table.len() as u64]);
    file[slot..slot + 16].copy_from_slice(&place);
    [file, table].concat()
}

#[test]
fn the_build_id_table_of_early_perf_6_12() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c -o app; $PERF record $SAMPLING --no-buildid-mmap --buildid-all -o perf.data -- ./app 300 > out; rm app");
    lab.write(
        "perf.data",
        with_padded_build_ids(lab.read_bytes("perf.data")),
    );
    lab.sh("perfmap-gen report").prints("three_quarters");
}

#[test]
fn a_live_process_whose_main_thread_has_exited_needs_no_snapshot() {
    let lab = lab!("perf");
    lab.sh("cc -O1 -shared -fPIC -DLIBRARY $F/split.c -o libhot.so; cc $F/launch.c -o launch");
    let app = lab.start("./launch thread ./libhot.so");
    app.wait_for_main_thread_to_exit();
    lab.with_each_perf(|| {
        lab.sh("sleep 0.1");
        lab.record(app.pid, "");
        lab.names("perf.data").assert_unnamed();
        // It may have opened the library only after the recording.
        lab.injected("").assert_marked_split();
    });
    lab.sh(&format!("perfmap-gen --pid {}", app.pid));
    lab.record(app.pid, "");
    lab.injected("").assert_split();
}

#[test]
fn moved_text_in_memory_that_has_a_name() {
    let lab = lab!("perf");
    lab.sh("cc -O1 $F/split.c $F/moved.c -o app");
    let app = lab.start("./app");
    lab.with_each_perf(|| {
        lab.record(app.pid, "");
        // As a kernel with CONFIG_ANON_VMA_NAME records it. perf reads no map for such memory.
        lab.sh(&format!(
            "sed -i 's,//anon,[anon:,' perf.data; perfmap-gen --pid {}",
            app.pid
        ));
        lab.names("perf.data").assert_unnamed();
        lab.injected("").assert_split();
    });
}

#[test]
fn each_next_step_is_one_that_was_not_taken_and_that_works() {
    let lab = lab!("perf");
    lab.sh("mkdir copies empty; cc -O1 $F/split.c -o app; cp app copies
        $PERF record $SAMPLING -B -N --no-buildid-mmap -o perf.data -- ./app 300 > out; rm app");
    let said = lab
        .sh("perfmap-gen inject -o fixed.data --binary empty")
        .says("next: what you gave does not hold it")
        .stderr;
    assert!(!said.contains("give a copy"), "{said}");
    lab.sh("perfmap-gen inject -o fixed.data --binary copies")
        .says("give --binary that one file");
    lab.injected("--binary copies/app").assert_marked_split();
}

#[test]
fn a_copy_in_root_s_cache_is_found_or_pointed_to() {
    let lab = lab!("root" "perf");
    let user = as_user(&lab, 4242, "");
    lab.sh("cc -O1 $F/split.c -o app; $PERF record $SAMPLING -o perf.data -- ./app 300 > out; rm app; chown 4242 perf.data");
    let report = |mode: &str| {
        let script = format!(
            "chmod -R a+rX home; chmod {mode} home; mount --bind home ~root; {user} perfmap-gen report"
        );
        lab.sh(&format!("unshare --mount bash -ec \"{script}\""))
    };
    report("755").prints("three_quarters");
    let advice = report("700").prints("run this as that user (with sudo)");
    assert!(!advice.stdout.contains("was not found"));
}

#[test]
fn the_summary_gives_the_share_that_perf_names() {
    let lab = lab!("perf");
    let stripped = deleted(&lab, "-s");
    let whole = deleted(&lab, "");
    lab.record(format!("{},{}", stripped.pid, whole.pid), "");
    let summary = lab.sh("perfmap-gen inject --json -o fixed.data").json();
    let names = lab.names("fixed.data");
    let share = names.share_where(|name, _| name != "[unknown]" && !name.contains("+0x"));
    assert!((10.0..90.0).contains(&share), "{summary}");
    let stated_share = summary["named_percent"].as_f64().unwrap();
    assert!((stated_share - share).abs() < 0.01, "{summary}");
    let output = lab
        .sh("perfmap-gen inject -o fixed.data")
        .says("no name for");
    assert!(!output.stderr.contains("100.0%"));
    drop((stripped, whole));

    let explained = lab.sh("perfmap-gen explain --json -i fixed.data").json();
    let mut has_symtab = Vec::new();
    for row in explained["binaries"].as_array().unwrap() {
        if row["path"].as_str().unwrap().ends_with("/app") {
            let sources = row["sources"].as_array().unwrap();
            has_symtab.push(sources.contains(&"symtab".into()));
        }
    }
    assert!(
        has_symtab.contains(&true) && has_symtab.contains(&false),
        "{has_symtab:?}"
    );
    lab.sh("perfmap-gen report -i fixed.data")
        .prints("is in stripped code");
}
