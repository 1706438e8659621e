//! Debug files from debuginfod servers, through the cache that gdb and perf use.

use crate::base::error::cause;
use crate::base::id::BuildId;
use crate::base::sync::lock;
use crate::base::text::{Name, without_credentials};
use crate::base::{limits, log, text};
use crate::symbols::elf::Elf;
use crate::sys::atomic::{AtomicFile, create_private_dir, directory_of};
use crate::sys::blob::Blob;
use crate::sys::fs::Root;
use percent_encoding::percent_decode_str;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};
use ureq::http::{HeaderName, HeaderValue};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// How long a server's failure is remembered, and a miss unless the cache says otherwise.
const RETRY_AFTER: Duration = Duration::from_secs(600);
/// As in elfutils, a server must send this much in each `DEBUGINFOD_TIMEOUT`.
const LEAST_PROGRESS: u64 = 100 << 10;
const DEFAULT_TIMEOUT_SECONDS: i64 = 90;
/// A longer time limit could overflow when it is added to the present.
const MOST_SECONDS: u64 = 1 << 30;

/// The servers that failed, and the URLs of files that were refused. They are kept out of the cache, since other
/// programs must not take them for misses.
static SKIPPED: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

fn is_skipped(server_or_url: &str) -> bool {
    let skipped = lock(&SKIPPED);
    skipped
        .get(server_or_url)
        .is_some_and(|since| since.elapsed() < RETRY_AFTER)
}

fn skip(server_or_url: &str) {
    lock(&SKIPPED).insert(server_or_url.into(), Instant::now());
}

/// A limit from the environment. Zero or less is none.
fn limit(name: &str, default: i64) -> Option<u64> {
    let value = match std::env::var(name) {
        Ok(value) => value.trim().parse().unwrap_or(default),
        Err(_) => default,
    };
    (value > 0).then_some(value as u64)
}

fn time_limit(name: &str, default_seconds: i64) -> Option<Duration> {
    let seconds = limit(name, default_seconds)?;
    Some(Duration::from_secs(seconds.min(MOST_SECONDS)))
}

/// The path in an environment variable, unless it is empty.
fn path_in(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    (!value.is_empty()).then(|| value.into())
}

/// The directory that elfutils would use.
fn cache_directory() -> Option<PathBuf> {
    if let Some(given) = path_in("DEBUGINFOD_CACHE_PATH") {
        return Some(given);
    }
    let home = path_in("HOME");
    if let Some(home) = &home {
        let legacy = home.join(".debuginfod_client_cache");
        if legacy.is_dir() {
            return Some(legacy);
        }
    }
    let base = match path_in("XDG_CACHE_HOME") {
        Some(base) => base,
        None => home?.join(".cache"),
    };
    Some(base.join("debuginfod_client"))
}

/// How long the cache remembers that no server had a file.
fn miss_lifetime(cache: &Path) -> Duration {
    let setting = fs::read_to_string(cache.join("cache_miss_s")).unwrap_or_default();
    setting
        .trim()
        .parse()
        .map_or(RETRY_AFTER, Duration::from_secs)
}

/// The servers in `DEBUGINFOD_URLS`.
pub(super) fn default_servers() -> Vec<String> {
    let urls = std::env::var("DEBUGINFOD_URLS").unwrap_or_default();
    // A word that starts with `ima:` is an option of elfutils.
    let servers = urls
        .split_whitespace()
        .filter(|word| !word.starts_with("ima:"));
    servers.map(String::from).collect()
}

/// One file that is asked for.
struct Request<'a> {
    id: BuildId,
    /// The binary that it is for.
    binary: &'a Name,
    /// Its place in the cache.
    path: &'a Path,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Trust {
    /// The user has named the server, so it gets the user's headers, which may hold secrets.
    Named,
    Public,
}

enum Answer {
    Saved,
    Missing,
    /// The server has a file that we do not take, for this reason.
    Refused(&'static str),
}

/// The cached debug file for `id`, downloaded first if need be. The servers are asked in this order: those that are
/// `given`, those in `DEBUGINFOD_URLS`, and the `public` one of the binary's distribution.
pub(super) fn fetch(
    id: BuildId,
    binary: &Name,
    given: &[&str],
    public: Option<&str>,
) -> Option<PathBuf> {
    // Downloads take turns, so that each is made once and has the terminal to itself.
    static TURN: Mutex<()> = Mutex::new(());
    let defaults = default_servers();
    if given.is_empty() && defaults.is_empty() && public.is_none() {
        return None;
    }
    let cache = cache_directory()?;
    let path = cache.join(id.to_string()).join("debuginfo");
    let _turn = lock(&TURN);
    let request = Request {
        id,
        binary,
        path: &path,
    };
    let is_saved = fs::metadata(&path).is_ok_and(|meta| meta.len() > 0)
        || given
            .iter()
            .any(|server| ask(server, Trust::Named, &request) == Outcome::Saved)
        || ask_defaults(&defaults, &cache, &request)
        || public.is_some_and(|server| ask(server, Trust::Public, &request) == Outcome::Saved);
    is_saved.then_some(path)
}

/// Asks the servers in `DEBUGINFOD_URLS`, and says whether one had the file. In the cache an empty file means that
/// none of them has it. That says nothing of other servers, and other programs go by it too.
fn ask_defaults(servers: &[String], cache: &Path, request: &Request<'_>) -> bool {
    let missed = fs::metadata(request.path).and_then(|meta| meta.modified());
    let age = missed.ok().and_then(|time| time.elapsed().ok());
    if servers.is_empty() || age.is_some_and(|age| age < miss_lifetime(cache)) {
        return false;
    }
    let mut is_missing_everywhere = true;
    for server in servers {
        match ask(server, Trust::Named, request) {
            Outcome::Saved => return true,
            Outcome::Missing => {}
            Outcome::Skipped => is_missing_everywhere = false,
        }
    }
    if is_missing_everywhere && let Ok(empty) = atomic_file_for(request.path) {
        _ = empty.replace(request.path);
    }
    false
}

#[derive(PartialEq, Eq)]
enum Outcome {
    Saved,
    Missing,
    /// The server has failed, or its file was refused.
    Skipped,
}

fn ask(server: &str, trust: Trust, request: &Request<'_>) -> Outcome {
    let url = url_of(server, request.id);
    if is_skipped(server) || is_skipped(&url) {
        return Outcome::Skipped;
    }
    let shown = without_credentials(server);
    match download(&url, trust, request) {
        Ok(Answer::Saved) => return Outcome::Saved,
        Ok(Answer::Missing) => {
            log::info(format!("{shown} has no debug file for {}", request.binary));
            return Outcome::Missing;
        }
        Ok(Answer::Refused(why)) => {
            log::warn(format!("{} is skipped: {why}", without_credentials(&url)));
            skip(&url);
        }
        Err(error) => {
            log::warn(format!("debuginfod server {shown} is skipped: {error}"));
            skip(server);
        }
    }
    Outcome::Skipped
}

fn url_of(server: &str, id: BuildId) -> String {
    let scheme = if server.contains("://") {
        ""
    } else {
        "http://"
    };
    let server = server.trim_end_matches('/');
    format!("{scheme}{server}/buildid/{id}/debuginfo")
}

fn atomic_file_for(path: &Path) -> io::Result<AtomicFile> {
    create_private_dir(directory_of(path))?;
    AtomicFile::beside(path)
}

fn download(url: &str, trust: Trust, request: &Request<'_>) -> io::Result<Answer> {
    let Request { id, binary, path } = *request;
    const TOO_LARGE: Answer =
        Answer::Refused("it is larger than DEBUGINFOD_MAXSIZE, or than our limit");
    let timeout = time_limit("DEBUGINFOD_TIMEOUT", DEFAULT_TIMEOUT_SECONDS);
    let largest = limit("DEBUGINFOD_MAXSIZE", 0).unwrap_or(limits::FILE);
    let response = match url.strip_prefix("file://") {
        Some(location) => open_file(location)?,
        None => get(url, trust, timeout)?,
    };
    let Some(Download {
        content,
        stated_size,
    }) = response
    else {
        return Ok(Answer::Missing);
    };
    if stated_size.is_some_and(|size| size > largest) {
        return Ok(TOO_LARGE);
    }
    let shown = without_credentials(url);
    log::info(format!("downloading {shown} for {binary}"));
    let mut progress = log::Progress::new("downloading", stated_size.unwrap_or(largest));
    let mut atomic_file = atomic_file_for(path)?;
    let size = copy(
        content.take(largest.saturating_add(1)),
        atomic_file.file(),
        timeout,
        &mut progress,
    )?;
    if size > largest {
        return Ok(TOO_LARGE);
    }
    // Other programs trust this cache, so only the right file goes in.
    let elf = Blob::from_file(atomic_file.file().try_clone()?).and_then(Elf::parse);
    if !elf.is_ok_and(|elf| elf.whole && elf.build_id == Some(id) && is_debug_file(&elf)) {
        return Ok(Answer::Refused(
            "it is not a whole debug file with that build ID",
        ));
    }
    atomic_file.replace(path)?;
    Ok(Answer::Saved)
}

/// A dwz file may have nothing but strings.
fn is_debug_file(elf: &Elf) -> bool {
    elf.has_symtab() || elf.has_dwarf() || elf.section(".debug_str").is_some()
}

/// A file that a server has begun to send.
struct Download {
    content: Box<dyn Read>,
    stated_size: Option<u64>,
}

/// Opens what follows `file://` in a URL. It gives `None` if there is no such file.
fn open_file(location: &str) -> io::Result<Option<Download>> {
    let path: Vec<u8> = percent_decode_str(location.trim_start_matches("localhost")).collect();
    match Root::HOST.open(OsStr::from_bytes(&path).as_ref()) {
        Ok(file) => Ok(Some(Download {
            stated_size: Some(file.len()),
            content: Box::new(file.into_reader()),
        })),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Asks a server. It gives `None` if there is no such file.
fn get(url: &str, trust: Trust, timeout: Option<Duration>) -> io::Result<Option<Download>> {
    let headers = match trust {
        Trust::Named => headers()?,
        Trust::Public => Vec::new(),
    };
    let mut request = agent(timeout).get(url);
    for (name, value) in headers {
        request = request.header(name, value);
    }
    let body = match request.call() {
        Ok(response) => response.into_body(),
        Err(ureq::Error::StatusCode(404)) => return Ok(None),
        Err(error) => return Err(error.into_io()),
    };
    Ok(Some(Download {
        stated_size: body.content_length(),
        content: Box::new(body.into_reader()),
    }))
}

/// The lines of `DEBUGINFOD_HEADERS_FILE`. They hold secrets, so a message gives only a line's number.
fn headers() -> io::Result<Vec<(HeaderName, HeaderValue)>> {
    let Some(path) = path_in("DEBUGINFOD_HEADERS_FILE") else {
        return Ok(Vec::new());
    };
    let failure = |why: String| {
        io::Error::other(format!("DEBUGINFOD_HEADERS_FILE {}: {why}", path.display()))
    };
    let content = fs::read(&path).map_err(|error| failure(cause(&error)))?;
    let mut headers = Vec::new();
    for (line, number) in text::lines(&content).zip(1..) {
        let Some(header) = parse_header(line) else {
            return Err(failure(format!(
                "its header number {number} is not `NAME: VALUE` in UTF-8"
            )));
        };
        headers.push(header);
    }
    Ok(headers)
}

fn parse_header(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let colon = memchr::memchr(b':', line)?;
    let name = HeaderName::from_bytes(line[..colon].trim_ascii()).ok()?;
    let value = HeaderValue::from_bytes(line[colon + 1..].trim_ascii()).ok()?;
    Some((name, value))
}

/// The system's certificates. A container may have none, and then those that are built in serve.
fn root_certificates() -> RootCerts {
    let system = rustls_native_certs::load_native_certs().certs;
    if system.is_empty() {
        return RootCerts::WebPki;
    }
    system
        .iter()
        .map(|root| Certificate::from_der(root).to_owned())
        .into()
}

fn agent(timeout: Option<Duration>) -> ureq::Agent {
    static ROOTS: LazyLock<RootCerts> = LazyLock::new(root_certificates);
    // ring lacks post-quantum key exchange, which public debug files can do without, and builds in a fraction of the
    // alternative's time.
    #[allow(deprecated)]
    let provider = rustls::crypto::ring::default_provider();
    // This fails only if a provider is installed already.
    _ = provider.install_default();
    let config = ureq::Agent::config_builder()
        .user_agent(concat!("perfmap-gen/", env!("CARGO_PKG_VERSION")))
        .tls_config(TlsConfig::builder().root_certs(ROOTS.clone()).build())
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_recv_response(timeout)
        .timeout_per_read(timeout)
        .timeout_global(time_limit("DEBUGINFOD_MAXTIME", 0));
    config.build().new_agent()
}

/// Copies a download and returns its size. It fails if the server takes more than `timeout` for [`LEAST_PROGRESS`].
fn copy(
    mut from: impl Read,
    to: &mut File,
    timeout: Option<Duration>,
    progress: &mut log::Progress,
) -> io::Result<u64> {
    let mut buffer = vec![0; 64 << 10];
    let mut total = 0;
    let mut total_at_checkpoint = 0;
    let mut checkpoint = Instant::now();
    loop {
        let len = from.read(&mut buffer)?;
        if len == 0 {
            return Ok(total);
        }
        to.write_all(&buffer[..len])?;
        progress.advance(len as u64);
        total += len as u64;
        if total - total_at_checkpoint >= LEAST_PROGRESS {
            total_at_checkpoint = total;
            checkpoint = Instant::now();
        } else if timeout.is_some_and(|timeout| checkpoint.elapsed() > timeout) {
            return Err(io::Error::other(
                "timeout: it sends less than 100 KiB in DEBUGINFOD_TIMEOUT",
            ));
        }
    }
}
