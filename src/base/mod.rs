//! The values that every other part uses: addresses, identities, intervals of time, and errors.
//!
//! - [`addr`] has a type for each kind of address, so that one cannot be taken for another, and ranges of them.
//! - [`id`] tells files, processes, containers and boots apart.
//! - A [`mapping::Mapping`] is a line of /proc/PID/maps, and a [`scan::Scan`] is the moment at which those were read.
//! - [`lifetime::Lifetimes`] says what was at an address at a time.
//! - A [`proof::Proof`] says why a name can be trusted, and a [`reason::Reason`] why there is none.
//! - [`packaging`] says which package a binary is from, and [`debug_advice`] how to get its debug file.
//! - An [`error::Error`] is the failure of a whole operation, which [`log`] reports.
//! - A [`text::Name`] is text from a target, which is escaped whenever it is shown.
//! - [`limits`] bounds what hostile input may cost.

pub(crate) mod addr;
pub(crate) mod debug_advice;
pub(crate) mod error;
pub(crate) mod id;
pub(crate) mod lifetime;
pub(crate) mod limits;
pub(crate) mod log;
pub(crate) mod mapping;
pub(crate) mod packaging;
pub(crate) mod proof;
pub(crate) mod reason;
pub(crate) mod scan;
pub(crate) mod sync;
pub(crate) mod text;

/// Property tests give the same result on every run.
#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
