//! The debuginfod client, against what its manual says.

use crate::lab;
use crate::support::{Lab, Output, wait_until};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

/// A stripped `app`, with its debug file under `my files`.
fn publish(lab: &Lab) {
    lab.sh("cc -O1 -g $F/split.c -o full; strip full -o app; objcopy --only-keep-debug full app.debug
        install -D app.debug \"my files/buildid/$(readelf -n app | awk '/Build ID/ { print $3 }')/debuginfo\"");
}

#[derive(Debug, PartialEq)]
struct Outcome {
    /// The map has names from the debug file.
    is_named: bool,
    /// The client's cache has the empty file by which it remembers that no server has the debug file.
    is_miss_cached: bool,
}

const NAMED: Outcome = Outcome {
    is_named: true,
    is_miss_cached: false,
};
const MISSING: Outcome = Outcome {
    is_named: false,
    is_miss_cached: true,
};
const SKIPPED: Outcome = Outcome {
    is_named: false,
    is_miss_cached: false,
};

struct Answer {
    output: Output,
    outcome: Outcome,
}

/// Maps `app` with an empty cache, and with these environment variables.
fn ask(lab: &Lab, settings: &str) -> Answer {
    let output = lab.sh(&format!(
        "rm -rf home; {settings} perfmap-gen --binary app --base 0 -o -"
    ));
    let empty_files = lab.run("find home -name debuginfo -empty").stdout;
    let outcome = Outcome {
        is_named: output.stdout.contains("one_quarter"),
        is_miss_cached: empty_files.contains("debuginfo"),
    };
    Answer { output, outcome }
}

/// Serves the debug file, after `delay` and with no stated size, to those who send `header`. It returns the setting
/// that points a client to this server.
fn serve(lab: &Lab, header: &'static str, delay: Duration) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let file = lab.read_bytes("app.debug");
    let urls = format!("DEBUGINFOD_URLS=http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            respond(client, &file, header, delay);
        }
    });
    urls
}

fn respond(mut client: TcpStream, file: &[u8], header: &str, delay: Duration) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let is_allowed =
        header.is_empty() || request.iter().any(|line| line.eq_ignore_ascii_case(header));
    thread::sleep(delay);
    let response = if is_allowed {
        [b"HTTP/1.0 200 OK\r\n\r\n", file].concat()
    } else {
        b"HTTP/1.0 401 Unauthorized\r\n\r\n".to_vec()
    };
    _ = client.write_all(&response);
}

#[test]
fn a_directory_serves_and_only_a_real_miss_is_marked() {
    let lab = lab!();
    publish(&lab);
    let directory = "DEBUGINFOD_URLS=file://$PWD/my%20files/";
    assert_eq!(ask(&lab, directory).outcome, NAMED);
    assert_eq!(ask(&lab, "DEBUGINFOD_URLS=file://$PWD").outcome, MISSING);
    for urls in [directory.into(), serve(&lab, "", Duration::ZERO)] {
        let Answer { output, outcome } = ask(&lab, &format!("DEBUGINFOD_MAXSIZE=100 {urls}"));
        output.says("DEBUGINFOD_MAXSIZE");
        assert_eq!(outcome, SKIPPED);
        assert_eq!(
            ask(&lab, &format!("DEBUGINFOD_MAXSIZE=0 {urls}")).outcome,
            NAMED
        );
    }
}

#[test]
fn headers_as_people_save_them() {
    let lab = lab!();
    publish(&lab);
    let urls = serve(&lab, "Authorization: Bearer a:b", Duration::ZERO);
    assert_eq!(ask(&lab, &urls).outcome, SKIPPED);
    let settings = format!("{urls} DEBUGINFOD_HEADERS_FILE=headers");
    ask(&lab, &settings)
        .output
        .says("DEBUGINFOD_HEADERS_FILE headers: No such file");
    for text in [
        "X-A: 1\nAuthorization: Bearer a:b\n",
        "\u{feff}Authorization:Bearer a:b \t\r\n \r\nX-A: 1",
    ] {
        lab.write("headers", text);
        assert_eq!(ask(&lab, &settings).outcome, NAMED, "{text:?}");
    }
    lab.write("headers", "X-A: 1\nBearer secret\n");
    let output = ask(&lab, &settings).output.says("header number 2");
    assert!(!output.stderr.contains("secret"));
}

fn assert_waits_for_a_slow_server(setting: &str) {
    let lab = lab!();
    publish(&lab);
    let urls = serve(&lab, "", Duration::from_secs(11));
    let answer = ask(&lab, &format!("{setting} {urls}"));
    assert_eq!(answer.outcome, NAMED, "{setting}");
}

#[test]
fn by_default_or_with_no_timeout_a_slow_server_is_waited_for() {
    thread::scope(|scope| {
        for setting in ["", "DEBUGINFOD_TIMEOUT=0", "DEBUGINFOD_TIMEOUT=-1"] {
            scope.spawn(move || assert_waits_for_a_slow_server(setting));
        }
    });
}

#[test]
fn the_system_s_certificates_are_trusted_and_no_others() {
    let lab = lab!("openssl");
    publish(&lab);
    lab.sh(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=ca -keyout ca.key -out ca.pem
        $new -subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let addr = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let _server = lab.spawn(&format!(
        "cd my*; exec openssl s_server -WWW -accept {addr} -cert ../server.pem -key ../key.pem"
    ));
    wait_until("it listens", || TcpStream::connect(addr).is_ok());
    ask(&lab, &format!("DEBUGINFOD_URLS=https://{addr}"))
        .output
        .says("certificate");
    let trusting = format!("SSL_CERT_FILE=ca.pem DEBUGINFOD_URLS=https://{addr}");
    assert_eq!(ask(&lab, &trusting).outcome, NAMED);
}
