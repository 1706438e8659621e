//! The debuginfod client, against what its manual says.

use crate::lab;
use crate::support::{Lab, Output, wait_until};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;

/// A stripped `app`, with its debug file under `my files`.
fn publish(lab: &Lab) {
    lab.sh("cc -O1 -g $F/split.c -o full; strip full -o app; objcopy --only-keep-debug full app.debug
        install -D app.debug \"my files/buildid/$(readelf -n app | awk '/Build ID/ { print $3 }')/debuginfo\"");
}

/// Maps it with an empty cache. The result says whether it got names, and whether a miss is marked.
fn ask(lab: &Lab, settings: &str) -> (Output, [bool; 2]) {
    let output = lab.sh(&format!("rm -rf home; {settings} perfmap-gen --binary app --base 0 -o -"));
    let is_marked = lab.run("find home -name debuginfo -empty").stdout.contains("debuginfo");
    let is_named = output.stdout.contains("one_quarter");
    (output, [is_named, is_marked])
}

const NAMED: [bool; 2] = [true, false];
const MISSING: [bool; 2] = [false, true];
const SKIPPED: [bool; 2] = [false, false];

/// Serves the debug file, after `delay` and with no stated size, to those who send `header`.
fn serve(lab: &Lab, header: &'static str, delay: Duration) -> String {
    let (listener, file) = (TcpListener::bind("127.0.0.1:0").unwrap(), std::fs::read(lab.path("app.debug")).unwrap());
    let urls = format!("DEBUGINFOD_URLS=http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let is_allowed = header.is_empty() || request.iter().any(|line| line.eq_ignore_ascii_case(header));
            std::thread::sleep(delay);
            let (status, body) = if is_allowed { ("200 OK", &file[..]) } else { ("401 Unauthorized", &[][..]) };
            _ = client.write_all(&[format!("HTTP/1.0 {status}\r\n\r\n").as_bytes(), body].concat());
        }
    });
    urls
}

#[test]
fn a_folder_serves_and_only_a_real_miss_is_marked() {
    let lab = lab!();
    publish(&lab);
    let folder = "DEBUGINFOD_URLS=file://$PWD/my%20files/";
    assert_eq!(ask(&lab, folder).1, NAMED);
    assert_eq!(ask(&lab, "DEBUGINFOD_URLS=file://$PWD").1, MISSING);
    for urls in [folder.into(), serve(&lab, "", Duration::ZERO)] {
        let (output, outcome) = ask(&lab, &format!("DEBUGINFOD_MAXSIZE=100 {urls}"));
        output.says("DEBUGINFOD_MAXSIZE");
        assert_eq!(outcome, SKIPPED);
        assert_eq!(ask(&lab, &format!("DEBUGINFOD_MAXSIZE=0 {urls}")).1, NAMED);
    }
}

#[test]
fn headers_as_people_save_them() {
    let lab = lab!();
    publish(&lab);
    let urls = serve(&lab, "Authorization: Bearer a:b", Duration::ZERO);
    assert_eq!(ask(&lab, &urls).1, SKIPPED);
    let settings = format!("{urls} DEBUGINFOD_HEADERS_FILE=headers");
    ask(&lab, &settings).0.says("DEBUGINFOD_HEADERS_FILE headers: No such file");
    for text in ["X-A: 1\nAuthorization: Bearer a:b\n", "\u{feff}Authorization:Bearer a:b \t\r\n \r\nX-A: 1"] {
        lab.write("headers", text);
        assert_eq!(ask(&lab, &settings).1, NAMED, "{text:?}");
    }
    lab.write("headers", "X-A: 1\nBearer secret\n");
    assert!(!ask(&lab, &settings).0.says("header number 2").stderr.contains("secret"));
}

#[test]
fn by_default_or_with_no_timeout_a_slow_server_is_waited_for() {
    let check = |setting: &str| {
        let lab = lab!();
        publish(&lab);
        assert_eq!(ask(&lab, &format!("{setting} {}", serve(&lab, "", Duration::from_secs(11)))).1, NAMED, "{setting}");
    };
    std::thread::scope(|scope| {
        for setting in ["", "DEBUGINFOD_TIMEOUT=0", "DEBUGINFOD_TIMEOUT=-1"] {
            scope.spawn(move || check(setting));
        }
    });
}

#[test]
fn the_system_s_certificates_are_trusted_and_no_others() {
    let lab = lab!("openssl");
    publish(&lab);
    lab.sh("new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=ca -keyout ca.key -out ca.pem
        $new -subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE");
    let addr = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let _server =
        lab.spawn(&format!("cd my*; exec openssl s_server -WWW -accept {addr} -cert ../server.pem -key ../key.pem"));
    wait_until("it listens", || std::net::TcpStream::connect(addr).is_ok());
    ask(&lab, &format!("DEBUGINFOD_URLS=https://{addr}")).0.says("certificate");
    assert_eq!(ask(&lab, &format!("SSL_CERT_FILE=ca.pem DEBUGINFOD_URLS=https://{addr}")).1, NAMED);
}
