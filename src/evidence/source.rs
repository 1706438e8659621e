//! What `-i` names, for the commands that read packs too.

use crate::env::{Env, Settings};
use crate::error::{Context, Result};
use crate::recording::{Recording, Session};
use crate::store::pack::Pack;
use crate::sys::atomic::cannot_write;
use crate::sys::fs::Root;
use crate::sys::scratch::Scratch;
use std::path::Path;

/// A recording or a pack, and the means to reach what the pack holds.
pub(crate) struct Opened {
    pub env: Env,
    pub recording: Recording,
    _cache: Option<Scratch>,
}

impl Opened {
    pub fn open(settings: &Settings, input: &Path) -> Result<(Self, Session)> {
        if !Root::HOST.open(input).is_ok_and(|file| Pack::is_one(&file)) {
            let (recording, session) = Recording::open(input)?;
            return Ok((Self { env: Env::new(settings)?, recording, _cache: None }, session));
        }
        let (pack, place) = (Pack::open(input)?, std::env::temp_dir());
        let cache = Scratch::new(&place).context(|| cannot_write(&place))?;
        let env = Env::new(&Settings { buildid_dir: Some(cache.path().into()), ..settings.clone() })?;
        pack.fill(&env.cache)?;
        let (recording, mut session) = Recording::from_files(&input.display().to_string(), pack.parts())?;
        session.containers = pack.containers;
        Ok((Self { env, recording, _cache: Some(cache) }, session))
    }
}
