//! From an offset to a name: which package a stripped binary is from, and the steps that we print to get its names.

use crate::lab;
use crate::support::{Lab, Output, wait_until};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// Makes `rootfs` a Debian whose package `demo` has a stripped `/bin/app`, with a library that is never sampled. The
/// program's debug file goes under `debug`, as a package has it, and under `served`, as a server has it.
fn stripped_debian(lab: &Lab) {
    lab.rootfs();
    lab.sh(r#"mkdir -p rootfs/{etc,var/lib/dpkg/info}
        echo 'void idle(void) {}' | cc -s -shared -xc - -o rootfs/lib/x86_64-linux-gnu/libidle.so
        cc -O1 -g $F/split.c -o full -Wl,--no-as-needed -Lrootfs/lib/x86_64-linux-gnu -lidle
        strip full -o rootfs/bin/app; objcopy --only-keep-debug full app.debug
        id=$(readelf -n full | awk '/Build ID/ { print $3 }'); echo -n $id > id
        install -D app.debug debug/usr/lib/debug/.build-id/${id:0:2}/${id:2}.debug
        install -D app.debug served/buildid/$id/debuginfo
        printf 'ID=debian\nVERSION_ID="12"\n' > rootfs/etc/os-release
        printf 'Package: demo\nArchitecture: amd64\nVersion: 1:2.0-3\n' > rootfs/var/lib/dpkg/status
        printf '/usr/bin/app\n/lib/x86_64-linux-gnu/libidle.so\n' > rootfs/var/lib/dpkg/info/demo:amd64.list"#);
}

const PACKAGE: &str = "package demo 1:2.0-3 of debian 12, debug package demo-dbgsym";

/// Records the program in a container with the wrapper, and removes the container and its files.
fn record_container(lab: &Lab, settings: &str) -> Output {
    let container = lab.container("runc", "exec /bin/app");
    let pid = container.process_mapping("/bin/app");
    let output = lab.sh(&format!(
        "perfmap-gen {settings} perf record ${{SAMPLING#-q}} -o perf.data -p {pid} -- sleep 0.5"
    ));
    drop(container);
    lab.sh("rm -r rootfs");
    output
}

/// The command between backquotes in the last step of a summary.
#[track_caller]
fn advised_command(summary: &str) -> &str {
    let (_, step) = summary.rsplit_once("next: ").expect(summary);
    let mut quoted = step.split('`').skip(1).step_by(2);
    quoted
        .find(|text| text.starts_with("perfmap-gen "))
        .expect(step)
}

fn build_deb(lab: &Lab, compression: &str, name: &str) {
    lab.sh(&format!(
        r#"mkdir -p debug/DEBIAN
        printf 'Package: demo-dbgsym\nVersion: 1\nArchitecture: amd64\nMaintainer: -\nDescription: -\nBuild-Ids: %s\n' $(cat id) > debug/DEBIAN/control
        dpkg-deb -Z{compression} --build debug {name}"#
    ));
}

/// The first line of a request.
fn read_request(client: &TcpStream) -> String {
    let lines = BufReader::new(client).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    request.into_iter().next().unwrap_or_default()
}

/// A server on loopback that notes the first line of each request, and then lets `answer` go on.
fn listen(
    answer: impl Fn(TcpStream, &str) + Send + 'static,
) -> (SocketAddr, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = listener.local_addr().unwrap();
    let requests = Arc::new(Mutex::new(Vec::new()));
    let noted = requests.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let request = read_request(&client);
            noted.lock().unwrap().push(request.clone());
            answer(client, &request);
        }
    });
    (addr, requests)
}

/// Acts as a proxy that leads to `server`, whichever host is asked for.
fn tunnel(mut client: TcpStream, server: SocketAddr) {
    let mut server = TcpStream::connect(server).unwrap();
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
    let mut from_client = client.try_clone().unwrap();
    let mut to_server = server.try_clone().unwrap();
    thread::spawn(move || io::copy(&mut from_client, &mut to_server));
    _ = io::copy(&mut server, &mut client);
    _ = client.shutdown(std::net::Shutdown::Both);
}

/// The variables that send all requests to a proxy.
fn through(proxy: SocketAddr) -> String {
    format!("unset NO_PROXY no_proxy; export ALL_PROXY=http://{proxy}")
}

#[test]
fn the_printed_step_gets_the_names_from_the_distribution_s_server() {
    let lab = lab!("root" "perf" "runc" "busybox" "openssl");
    stripped_debian(&lab);
    let summary = record_container(&lab, "").says(PACKAGE).stderr;
    lab.names("perf.data").assert_absent("three_quarters");

    lab.sh(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=ca -keyout ca.key -out ca.pem
        $new -subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=DNS:debuginfod.debian.net -addext basicConstraints=CA:FALSE",
    );
    let addr = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let addr = addr.unwrap();
    let _server = lab.spawn(&format!(
        "cd served; exec openssl s_server -WWW -accept {addr} -cert ../server.pem -key ../key.pem"
    ));
    wait_until("it listens", || TcpStream::connect(addr).is_ok());
    let (proxy, requests) = listen(move |client, _| tunnel(client, addr));

    // The recording itself knows the distribution, so the store is not needed. The user's headers are not read for a
    // public server, and another server's miss says nothing of this one.
    lab.sh(
        "rm -r home/.local; install -D /dev/null home/.cache/debuginfod_client/$(cat id)/debuginfo",
    );
    lab.sh(&format!(
        "{} SSL_CERT_FILE=ca.pem DEBUGINFOD_HEADERS_FILE=absent; {}",
        through(proxy),
        advised_command(&summary)
    ))
    .says("downloading https://debuginfod.debian.net/buildid/");
    lab.names("perf.data").assert_split();
    let requests = requests.lock().unwrap();
    assert_eq!(*requests, ["CONNECT debuginfod.debian.net:443 HTTP/1.1"]);
}

#[test]
fn when_the_server_fails_the_step_is_the_debug_package() {
    let lab = lab!("root" "perf" "runc" "busybox" "dpkg-deb");
    stripped_debian(&lab);
    record_container(&lab, "");
    for command in ["explain -i perf.data", "report"] {
        lab.sh(&format!("perfmap-gen {command}"))
            .prints(PACKAGE)
            .prints(&format!("`perfmap-gen --debuginfod distro {command}`"));
    }
    lab.sh("cat perf.data | perfmap-gen inject -i - --output=-piped")
        .says("`perfmap-gen --debuginfod distro inject -i ./-piped --in-place`");
    let summary = lab.sh("perfmap-gen inject --json -o copy.data").json();
    let package = &summary["nameless"][0]["packaging"]["package"];
    assert_eq!(package["debug_package"], "demo-dbgsym");

    let (proxy, _) = listen(|mut client, _| _ = client.write_all(b"HTTP/1.1 502 No\r\n\r\n"));
    let proxy = through(proxy);
    let summary = lab
        .sh(&format!(
            "{proxy}; perfmap-gen inject --in-place --debuginfod distro"
        ))
        .says("`apt-get download demo-dbgsym=1:2.0-3`");
    build_deb(&lab, "xz", "demo-dbgsym_1_amd64.deb");
    lab.sh("rm -r debug served full app.debug");
    lab.sh(&format!("{proxy}; {}", advised_command(&summary.stderr)))
        .says("unpacking ./demo-dbgsym_1_amd64.deb");
    lab.names("perf.data").assert_split();
}

#[test]
fn only_sampled_binaries_are_asked_for() {
    let lab = lab!("root" "perf" "runc" "busybox");
    stripped_debian(&lab);
    let idle = lab.sh("readelf -n rootfs/lib/*/libidle.so | awk '/Build ID/ { printf $3 }'");
    let id = lab.read("id");
    let file = lab.read_bytes("app.debug");
    let (server, requests) = listen(move |mut client, request| {
        if request.contains(&id) {
            _ = client.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &file[..]].concat());
        } else {
            _ = client.write_all(b"HTTP/1.0 404 No\r\n\r\n");
        }
    });
    let output = record_container(&lab, &format!("--debuginfod http://{server}"));
    lab.names("perf.data").assert_split();
    assert!(!requests.lock().unwrap().concat().contains(&idle.stdout));
    let recorded_at = output.stderr.find("Captured and wrote").unwrap();
    assert!(output.stderr.find("downloading").unwrap() > recorded_at);
}

#[test]
fn a_stripped_file_from_a_server_is_not_kept_and_a_password_is_not_shown() {
    let lab = lab!("root" "perf" "runc" "busybox");
    stripped_debian(&lab);
    let stripped = lab.read_bytes("rootfs/bin/app");
    record_container(&lab, "");
    let (server, _) = listen(move |mut client, _| {
        _ = client.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &stripped[..]].concat());
    });
    let output = lab
        .sh(&format!(
            "perfmap-gen report --debuginfod http://me:secret@{server}"
        ))
        .says("it is not a whole debug file")
        .prints("next: run");
    assert!(!(output.stdout + &output.stderr).contains("secret"));
    lab.sh("perfmap-gen report --debuginfod file://$PWD/served")
        .prints("three_quarters");
}

#[test]
fn archives_given_later_reach_stock_perf() {
    let lab = lab!("root" "perf" "runc" "busybox" "dpkg-deb");
    stripped_debian(&lab);
    record_container(&lab, "");
    lab.sh("mkdir given tmp; tar -C debug -czf files.tar.gz usr; tar -cf flat.tar app.debug");
    build_deb(&lab, "zstd", "given/demo.ddeb");
    build_deb(&lab, "none", "demo.deb");
    for given in ["demo.deb", "given", "files.tar.gz", "flat.tar"] {
        lab.sh(&format!(
            "TMPDIR=tmp perfmap-gen inject -o fixed.data --debug-dir {given}; test -z \"$(ls -A tmp)\""
        ));
        lab.names("fixed.data").assert_split();
    }
    lab.sh("perfmap-gen --debug-dir demo.deb perf script -G -F ip,sym,dso")
        .names()
        .assert_split();
    lab.sh(
        "perfmap-gen pack --debug-dir demo.deb -o pack.tar; rm -r home
        perfmap-gen unpack pack.tar -o unpacked.data",
    );
    lab.names("unpacked.data").assert_split();

    lab.run("head -c 2000 demo.deb > cut.deb; perfmap-gen report --debug-dir cut.deb")
        .exits(1)
        .says("cannot use --debug-dir cut.deb: it is cut short");
    lab.run("perfmap-gen report --debuginfod debian")
        .exits(2)
        .says("it takes `distro`");
}

/// What `explain` says of the package of the first binary of a process whose path has `path`.
fn packaging_of(lab: &Lab, pid: u32, path: &str) -> serde_json::Value {
    let explained = lab
        .sh(&format!("perfmap-gen explain --json --pid {pid}"))
        .json();
    let binaries = explained["processes"][0]["binaries"].as_array().unwrap();
    let mut matching = binaries
        .iter()
        .filter(|row| row["path"].as_str().unwrap().contains(path));
    matching.next().unwrap()["packaging"].clone()
}

#[test]
fn the_package_is_the_one_that_dpkg_names() {
    let lab = lab!("dpkg-query");
    let shell = lab.start("bash -c 'echo ready; read line'");
    for (path, name) in [("libc.so", "libc6"), ("bin/bash", "bash")] {
        let version = lab.sh(&format!(
            "dpkg-query -W -f '${{Version}}' {name}:$(dpkg --print-architecture)"
        ));
        let package = &packaging_of(&lab, shell.pid, path)["package"];
        assert_eq!(package["name"], name);
        assert_eq!(package["version"], version.stdout);
    }
}

#[test]
fn other_databases_and_a_file_that_was_upgraded() {
    let lab = lab!("root" "runc" "busybox");
    stripped_debian(&lab);
    let container = lab.container("runc", "exec /bin/app");
    let pid = container.process_mapping("/bin/app");
    let packaging = || packaging_of(&lab, pid, "/bin/app");
    assert!(packaging_of(&lab, pid, "libidle")["package"].is_object());

    lab.sh(
        "cd rootfs/var/lib/dpkg; mkdir status.d; mv status status.d/demo
        echo '0123  usr/bin/app' > status.d/demo.md5sums",
    );
    assert_eq!(packaging()["package"]["name"], "demo");
    let unlisted = packaging_of(&lab, pid, "libidle");
    assert!(unlisted["distribution"].is_null(), "{unlisted}");

    lab.sh(
        r"cd rootfs; rm -r var; mkdir -p lib/apk/db; echo ID=alpine > etc/os-release
        printf 'P:demo-bin\nV:2.0-r1\no:demo\nF:bin\nR:app\n' > lib/apk/db/installed",
    );
    assert_eq!(packaging()["package"]["debug_package"], "demo-dbg");

    // The database now describes the new file, so its version is not that of the running one.
    lab.sh("rm rootfs/bin/app; cc -s $F/split.c -o rootfs/bin/app");
    let upgraded = packaging();
    assert_eq!(upgraded["distribution"]["id"], "alpine");
    assert!(upgraded["package"].is_null(), "{upgraded}");
}
