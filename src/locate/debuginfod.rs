//! Debug files from the servers in `DEBUGINFOD_URLS`, through the cache that gdb and perf use.

use crate::id::BuildId;
use crate::sys::atomic::Draft;
use crate::{limits, log};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use ureq::http::{HeaderName, HeaderValue};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// How long a server's failure is remembered, and a miss unless the cache says otherwise.
const RETRY_AFTER: Duration = Duration::from_secs(600);

/// The servers that failed, and the URLs of files that were refused. Other programs must not take those for misses.
static SKIPPED: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

/// A limit from the environment. Zero or less is none.
fn limit(name: &str, default: i64) -> Option<u64> {
    let value = std::env::var(name).ok().and_then(|value| value.trim().parse().ok()).unwrap_or(default);
    u64::try_from(value).ok().filter(|&value| value > 0)
}

fn seconds(name: &str, default: i64) -> Option<Duration> {
    limit(name, default).map(|seconds| Duration::from_secs(seconds.min(1 << 30)))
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

enum Answer {
    Saved,
    Missing,
    /// It has a file that we do not take, for this reason.
    Refused(&'static str),
}

/// The cached debug file for `id`, downloaded first if need be.
pub(super) fn fetch(id: BuildId) -> Option<PathBuf> {
    let (servers, cache) = (servers()?, cache()?);
    let path = cache.join(id.to_string()).join("debuginfo");
    let miss_time = || std::fs::read_to_string(cache.join("cache_miss_s")).ok()?.trim().parse().ok();
    let is_recent = |age| age < miss_time().map_or(RETRY_AFTER, Duration::from_secs);
    // An empty file marks a miss.
    match std::fs::metadata(&path) {
        Ok(meta) if meta.len() > 0 => return Some(path),
        Ok(meta) if meta.modified().ok()?.elapsed().is_ok_and(is_recent) => return None,
        _ => {}
    }
    let mut is_missing = true;
    for server in servers.split_whitespace().filter(|server| !server.starts_with("ima:")) {
        let scheme = if server.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}/buildid/{id}/debuginfo", server.trim_end_matches('/'));
        let is_skipped =
            |key: &str| crate::sync::lock(&SKIPPED).get(key).is_some_and(|since| since.elapsed() < RETRY_AFTER);
        if is_skipped(server) || is_skipped(&url) {
            is_missing = false;
            continue;
        }
        let (key, warning) = match download(&url, id, &path) {
            Ok(Answer::Saved) => return Some(path),
            Ok(Answer::Missing) => continue,
            Ok(Answer::Refused(why)) => (&*url, format!("{url} is skipped: {why}")),
            Err(error) => (server, format!("debuginfod server {server} is skipped: {error}")),
        };
        log::warn(warning);
        crate::sync::lock(&SKIPPED).insert(key.into(), Instant::now());
        is_missing = false;
    }
    if is_missing {
        _ = draft_for(&path).and_then(|draft| draft.replace(&path));
    }
    None
}

fn draft_for(path: &Path) -> io::Result<Draft> {
    crate::sys::atomic::create_private_dir(crate::sys::atomic::folder_of(path))?;
    Draft::beside(path)
}

/// The lines of `DEBUGINFOD_HEADERS_FILE`. They hold secrets, so a message gives only a line's number.
fn headers() -> io::Result<Vec<(HeaderName, HeaderValue)>> {
    let Some(path) = std::env::var_os("DEBUGINFOD_HEADERS_FILE").filter(|path| !path.is_empty()) else {
        return Ok(Vec::new());
    };
    let failure = |why: String| io::Error::other(format!("DEBUGINFOD_HEADERS_FILE {}: {why}", path.display()));
    let text = std::fs::read(&path).map_err(|error| failure(crate::error::cause(&error)))?;
    let header = |line: &[u8]| {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        HeaderName::from_bytes(name.trim_ascii()).ok().zip(HeaderValue::from_bytes(value[1..].trim_ascii()).ok())
    };
    let bad = |number| failure(format!("its header number {number} is not `NAME: VALUE` in UTF-8"));
    crate::text::lines(&text).zip(1..).map(|(line, number)| header(line).ok_or_else(|| bad(number))).collect()
}

fn agent(timeout: Option<Duration>) -> ureq::Agent {
    // A container may have no certificates, and then those that are built in serve.
    static ROOTS: LazyLock<RootCerts> = LazyLock::new(|| match &rustls_native_certs::load_native_certs().certs[..] {
        [] => RootCerts::WebPki,
        system => system.iter().map(|root| Certificate::from_der(root).to_owned()).into(),
    });
    // It fails only if a provider is installed already. ring lacks post-quantum key exchange,
    // which public debug files can do without, and builds in a fraction of the alternative's time.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    _ = provider.install_default();
    let config = ureq::Agent::config_builder()
        .user_agent(concat!("perfmap-gen/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(ROOTS.clone()).build())
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout)
        .timeout_global(seconds("DEBUGINFOD_MAXTIME", 0));
    config.build().new_agent()
}

/// A file's content, and its size if that is stated.
type Body = (Box<dyn Read>, Option<u64>);

/// `None` if there is no such file.
fn open(url: &str, timeout: Option<Duration>) -> io::Result<Option<Body>> {
    if let Some(path) = url.strip_prefix("file://") {
        let path: Vec<_> = percent_encoding::percent_decode_str(path.trim_start_matches("localhost")).collect();
        return match crate::sys::fs::Root::HOST.open(OsStr::from_bytes(&path).as_ref()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.map(|file| Some((Box::new(file.clone().into_reader()) as _, Some(file.len())))),
        };
    }
    let request =
        headers()?.into_iter().fold(agent(timeout).get(url), |request, (name, value)| request.header(name, value));
    let body = match request.call() {
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        response => response.map_err(ureq::Error::into_io)?.into_body(),
    };
    let size = body.content_length();
    Ok(Some((Box::new(body.into_reader()), size)))
}

/// As in elfutils, a server has `timeout` for each 100 KiB.
fn copy(mut from: impl Read, to: &mut File, timeout: Option<Duration>) -> io::Result<u64> {
    let (mut buffer, mut total, mut since) = (vec![0; 64 << 10], 0, (0, Instant::now()));
    loop {
        let len = from.read(&mut buffer)?;
        io::Write::write_all(to, &buffer[..len])?;
        total += len as u64;
        if len == 0 {
            return Ok(total);
        } else if total - since.0 >= 100 << 10 {
            since = (total, Instant::now());
        } else if timeout.is_some_and(|timeout| since.1.elapsed() > timeout) {
            return Err(io::Error::other("timeout: it sends less than 100 KiB in DEBUGINFOD_TIMEOUT"));
        }
    }
}

fn download(url: &str, id: BuildId, path: &Path) -> io::Result<Answer> {
    const TOO_LARGE: Answer = Answer::Refused("it is larger than DEBUGINFOD_MAXSIZE, or than our limit");
    let (timeout, most) = (seconds("DEBUGINFOD_TIMEOUT", 90), limit("DEBUGINFOD_MAXSIZE", 0).unwrap_or(limits::FILE));
    let Some((body, size)) = open(url, timeout)? else { return Ok(Answer::Missing) };
    if size.is_some_and(|size| size > most) {
        return Ok(TOO_LARGE);
    }
    let mut draft = draft_for(path)?;
    if copy(body.take(most.saturating_add(1)), draft.file(), timeout)? > most {
        return Ok(TOO_LARGE);
    }
    let file = crate::blob::Blob::from_file(draft.file().try_clone()?).and_then(crate::elf::Elf::parse);
    // Other programs trust this cache, so only the right file goes in.
    if !file.is_ok_and(|file| file.whole && file.build_id == Some(id)) {
        return Ok(Answer::Refused("it is not a whole ELF file with that build ID"));
    }
    draft.replace(path).map(|()| Answer::Saved)
}
