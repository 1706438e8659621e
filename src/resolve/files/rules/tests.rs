use super::BuildIdMatch::{Different, NotRecorded, Same};
use super::History::{Backdated, Touched, Unchanged, Unclear, Unknown, Written};
use super::Reader::{Kernel, PerfAtEnd, PerfAtStart};
use super::Rejection::{Contradicted, NoEvidence};
use super::*;

const DURING: Place = Place::Same(Coverage::During);
const BOTH_SIDES: Place = Place::Same(Coverage::BothSides);
const ONE_SIDE: Place = Place::Same(Coverage::OneSide);
const ANOTHER_TIME: Place = Place::Same(Coverage::Nothing);

/// A library that the program opened itself, seen under the recorded path.
fn plugin(place: Place, inode: InodeMatch, build_id: BuildIdMatch, history: History) -> Scanned {
    Scanned {
        place,
        inode,
        build_id,
        has_same_path: true,
        history,
        was_held: false,
        is_in_sandbox: false,
    }
}

/// The file at the recorded path on the host.
fn on_host(is_mapped_inode: bool, build_id: BuildIdMatch, history: History) -> Searched {
    Searched {
        origin: Provider::Host,
        is_mapped_inode,
        build_id,
        history,
        fit: Fit::Exact,
        is_vouched_for: false,
    }
}

#[test]
fn the_kernel_s_record_contradicts_a_scan_whatever_else_speaks_for_it() {
    for (inode, build_id) in [
        (InodeMatch::Different, Same(PerfAtEnd)),
        (InodeMatch::NotRecorded, Different(Kernel)),
    ] {
        let program = Scanned {
            was_held: true,
            ..plugin(DURING, inode, build_id, Unchanged)
        };
        assert_eq!(weigh_scanned(&program), Err(Contradicted));
    }
}

#[test]
fn a_build_id_that_perf_read_gives_way_only_to_certain_evidence() {
    for (place, inode, history, expected) in [
        (DURING, InodeMatch::NotRecorded, Unknown, Ok(Proof::Handle)),
        (ONE_SIDE, InodeMatch::Same, Unchanged, Ok(Proof::Handle)),
        (
            ONE_SIDE,
            InodeMatch::NotRecorded,
            Unchanged,
            Err(Contradicted),
        ),
        (BOTH_SIDES, InodeMatch::Same, Touched, Err(Contradicted)),
    ] {
        let scanned = plugin(place, inode, Different(PerfAtStart), history);
        assert_eq!(weigh_scanned(&scanned), expected, "{scanned:?}");
    }
}

#[test]
fn with_no_build_id_a_scan_proves_only_the_time_that_it_covers() {
    for (place, history, expected) in [
        (DURING, Written, Ok(Proof::Handle)),
        (BOTH_SIDES, Unknown, Ok(Proof::Content)),
        (ONE_SIDE, Unchanged, Ok(Proof::Handle)),
        (ONE_SIDE, Unknown, Ok(Proof::EarlierScan)),
        (ONE_SIDE, Touched, Ok(Proof::EarlierScan)),
        (ONE_SIDE, Written, Err(Rejection::Written)),
        (ANOTHER_TIME, Unchanged, Ok(Proof::Handle)),
        (ANOTHER_TIME, Unknown, Err(NoEvidence)),
        (Place::Elsewhere, Unchanged, Ok(Proof::Handle)),
        (Place::Elsewhere, Touched, Err(NoEvidence)),
    ] {
        let scanned = plugin(place, InodeMatch::Same, NotRecorded, history);
        assert_eq!(weigh_scanned(&scanned), expected, "{scanned:?}");
    }
}

#[test]
fn a_scan_before_the_samples_and_perf_s_build_id_after_them_prove_the_same_inode() {
    for (place, history, expected) in [
        (ONE_SIDE, Unknown, Proof::PerfBuildId),
        (ONE_SIDE, Touched, Proof::Likely),
        (ANOTHER_TIME, Unknown, Proof::Likely),
    ] {
        let scanned = plugin(place, InodeMatch::Same, Same(PerfAtEnd), history);
        assert_eq!(weigh_scanned(&scanned), Ok(expected), "{scanned:?}");
    }
}

#[test]
fn another_process_vouches_only_for_the_same_inode() {
    for (inode, expected) in [
        (InodeMatch::Same, Ok(Proof::Handle)),
        (InodeMatch::NotRecorded, Err(NoEvidence)),
    ] {
        let libc = Scanned {
            was_held: true,
            ..plugin(Place::Elsewhere, inode, NotRecorded, Touched)
        };
        assert_eq!(weigh_scanned(&libc), expected);
    }
}

#[test]
fn a_build_id_proves_as_much_as_its_reader_could_know() {
    for (is_mapped_inode, reader, history, expected) in [
        (false, Kernel, Unknown, Proof::BuildId),
        (false, Kernel, Touched, Proof::BuildId),
        (false, Kernel, Written, Proof::Likely),
        (false, PerfAtStart, Unchanged, Proof::PerfBuildId),
        (false, PerfAtStart, Written, Proof::Likely),
        (true, PerfAtEnd, Unchanged, Proof::Inode),
        (true, PerfAtEnd, Touched, Proof::PerfBuildId),
        (true, PerfAtEnd, Backdated, Proof::PerfBuildId),
        (true, PerfAtEnd, Written, Proof::Likely),
        (false, PerfAtEnd, Unchanged, Proof::Likely),
        (false, PerfAtEnd, Unknown, Proof::Likely),
    ] {
        let file = on_host(is_mapped_inode, Same(reader), history);
        assert_eq!(weigh_searched(&file), Ok(expected), "{file:?}");
    }
}

#[test]
fn a_file_with_no_recorded_build_id_must_be_the_inode_and_unwritten() {
    for (is_mapped_inode, history, expected) in [
        (true, Unchanged, Ok(Proof::Inode)),
        (true, Touched, Ok(Proof::Likely)),
        (true, Unclear, Ok(Proof::Likely)),
        (true, Backdated, Err(Rejection::Written)),
        (true, Written, Err(Rejection::Written)),
        (false, Unchanged, Err(NoEvidence)),
    ] {
        let file = on_host(is_mapped_inode, NotRecorded, history);
        assert_eq!(weigh_searched(&file), expected, "{file:?}");
    }
}

#[test]
fn the_user_s_word_proves_nothing_alone_and_nothing_against_the_recording() {
    for (build_id, fit, expected) in [
        (Same(PerfAtEnd), Fit::Part, Ok(Proof::PerfBuildId)),
        (Same(PerfAtEnd), Fit::No, Err(Contradicted)),
        (Different(PerfAtEnd), Fit::Exact, Err(Contradicted)),
        (NotRecorded, Fit::Exact, Ok(Proof::Unverified)),
        (NotRecorded, Fit::Part, Err(Contradicted)),
    ] {
        let given = Searched {
            origin: Provider::Vouched,
            fit,
            is_vouched_for: true,
            ..on_host(false, build_id, Unknown)
        };
        assert_eq!(weigh_searched(&given), expected, "{given:?}");
    }
}
