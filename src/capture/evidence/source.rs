//! What `-i` names, for the commands that read packs too.

use crate::base::error::{Context, Result};
use crate::capture::env::{Env, Settings};
use crate::perfdata::recording::{Recording, Session};
use crate::store::pack::Pack;
use crate::sys::atomic::cannot_write;
use crate::sys::fs::Root;
use crate::sys::scratch::Scratch;
use std::path::Path;

/// A recording or a pack, and the means to reach what the pack holds.
pub(crate) struct Opened {
    pub env: Env,
    pub recording: Recording,
    /// The temporary cache that holds a pack's binaries. It is removed when this is dropped.
    _cache: Option<Scratch>,
}

impl Opened {
    pub fn open(settings: &Settings, input: &Path) -> Result<(Self, Session)> {
        if Root::HOST.open(input).is_ok_and(|file| Pack::is_one(&file)) {
            return Self::open_pack(settings, input);
        }
        let (recording, session) = Recording::open(input)?;
        let opened = Self {
            env: Env::new(settings)?,
            recording,
            _cache: None,
        };
        Ok((opened, session))
    }

    fn open_pack(settings: &Settings, input: &Path) -> Result<(Self, Session)> {
        let pack = Pack::open(input)?;
        let temporary = std::env::temp_dir();
        let cache = Scratch::new(&temporary).context(|| cannot_write(&temporary))?;
        let env = Env::new(&Settings {
            buildid_dir: Some(cache.path().into()),
            ..settings.clone()
        })?;
        pack.fill(&env.cache)?;
        let name = input.display().to_string();
        let (recording, mut session) = Recording::from_files(&name, pack.parts())?;
        session.findings.containers.extend(pack.containers);
        let opened = Self {
            env,
            recording,
            _cache: Some(cache),
        };
        Ok((opened, session))
    }
}
