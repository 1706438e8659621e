//! Debug files from the servers in `DEBUGINFOD_URLS`, through the cache that gdb and perf use.

use crate::id::BuildId;
use crate::sys::atomic::Draft;
use crate::{limits, log};
use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// How long a miss, or a server's silence, is remembered. elfutils uses the same for a miss.
const RETRY_AFTER: Duration = Duration::from_secs(600);

static SILENT: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok()?.trim().parse().ok().filter(|&value| value > 0)
}

fn cache() -> Option<PathBuf> {
    let path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let old = path("HOME").map(|home| home.join(".debuginfod_client_cache")).filter(|old| old.is_dir());
    let base = || path("XDG_CACHE_HOME").or(path("HOME").map(|home| home.join(".cache")));
    path("DEBUGINFOD_CACHE_PATH").or(old).or_else(|| Some(base()?.join("debuginfod_client")))
}

pub(super) fn servers() -> Option<String> {
    std::env::var("DEBUGINFOD_URLS").ok().filter(|urls| !urls.trim().is_empty())
}

/// The cached debug file for `id`, downloaded first if need be.
pub(super) fn fetch(id: BuildId) -> Option<PathBuf> {
    let servers = servers()?;
    let path = cache()?.join(id.to_string()).join("debuginfo");
    // An empty file marks a miss.
    match std::fs::metadata(&path) {
        Ok(meta) if meta.len() > 0 => return Some(path),
        Ok(meta) if meta.modified().ok()?.elapsed().is_ok_and(|age| age < RETRY_AFTER) => return None,
        _ => {}
    }
    let mut all_answered = true;
    for server in servers.split_whitespace().filter(|server| !server.starts_with("ima:")) {
        if crate::sync::lock(&SILENT).get(server).is_some_and(|since| since.elapsed() < RETRY_AFTER) {
            all_answered = false;
            continue;
        }
        match download(server, id, &path) {
            Ok(true) => return Some(path),
            Ok(false) => {}
            Err(error) => {
                log::warn(format!("debuginfod server {server} is skipped: {error}"));
                crate::sync::lock(&SILENT).insert(server.into(), Instant::now());
                all_answered = false;
            }
        }
    }
    if all_answered {
        _ = draft_for(&path).and_then(|draft| draft.replace(&path));
    }
    None
}

fn draft_for(path: &Path) -> io::Result<Draft> {
    crate::sys::atomic::create_private_dir(crate::sys::atomic::folder_of(path))?;
    Draft::beside(path)
}

/// False if the server has no such file.
fn download(server: &str, id: BuildId, path: &Path) -> io::Result<bool> {
    // It fails only if a provider is installed already. ring lacks post-quantum key exchange,
    // which public debug files can do without, and builds in a fraction of the alternative's time.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    let seconds = |name, default| Some(Duration::from_secs(setting(name).unwrap_or(default).min(1 << 30)));
    let config = ureq::Agent::config_builder()
        .user_agent(concat!("perfmap-gen/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(seconds("DEBUGINFOD_TIMEOUT", 10))
        .timeout_connect(seconds("DEBUGINFOD_TIMEOUT", 10))
        .timeout_recv_response(seconds("DEBUGINFOD_TIMEOUT", 10))
        .timeout_global(seconds("DEBUGINFOD_MAXTIME", 600));
    let scheme = if server.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{}/buildid/{id}/debuginfo", server.trim_end_matches('/'));
    let response = match config.build().new_agent().get(url).call() {
        Err(ureq::Error::StatusCode(404)) => return Ok(false),
        response => response.map_err(ureq::Error::into_io)?,
    };
    let (mut draft, most) = (draft_for(path)?, setting("DEBUGINFOD_MAXSIZE").unwrap_or(limits::FILE));
    let size = io::copy(&mut response.into_body().into_reader().take(most.saturating_add(1)), draft.file())?;
    let file = crate::blob::Blob::from_file(draft.file().try_clone()?).and_then(crate::elf::Elf::parse);
    // Other programs trust this cache, so only the right file goes in.
    if size > most || !file.is_ok_and(|file| file.whole && file.build_id == Some(id)) {
        return Ok(false);
    }
    draft.replace(path).map(|()| true)
}
