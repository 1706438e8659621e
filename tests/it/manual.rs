//! The man pages, and the commands, output and links in the docs.

use crate::lab;
use crate::support::{Lab, Running, runscs};
use std::fs;
use std::path::Path;

const TOP: &str = env!("CARGO_MANIFEST_DIR");

fn commands() -> Vec<clap::Command> {
    let mut top = perfmap_gen::cli::command();
    top.build();
    top.get_subcommands()
        .cloned()
        .chain([top.clone()])
        .collect()
}

fn page(command: &clap::Command) -> (String, String) {
    let source = concat!("perfmap-gen ", env!("CARGO_PKG_VERSION"));
    let plain = command.clone().after_help(None::<&str>);
    let (man, mut roff) = (
        clap_mangen::Man::new(plain)
            .date("2026-12-25")
            .source(source)
            .manual("User Commands"),
        Vec::new(),
    );
    man.render(&mut roff).unwrap();
    let name = man.get_filename();
    let mut lines: Vec<_> = String::from_utf8(roff)
        .unwrap()
        .lines()
        .map(|line| line.trim_end().to_owned())
        .collect();
    // mandoc wants the title in upper case, and no break where a paragraph has one already.
    let title = lines
        .iter_mut()
        .find(|line| line.starts_with(".TH"))
        .unwrap();
    *title = title.replacen(
        name.trim_end_matches(".1"),
        &name.trim_end_matches(".1").to_uppercase(),
        1,
    );
    let mut text = lines
        .join("\n")
        .replace(".br\n\n.br\n", "\n")
        .replace("\n\n.br\n", "\n\n")
        + "\n";
    let (example, status) = (
        command.get_after_help().unwrap().to_string(),
        "\n\nExit status: ",
    );
    let (example, status) = example
        .split_once(status)
        .map_or((&*example, None), |(first, rest)| (first, Some(rest)));
    text += &format!(
        ".SH EXAMPLES\n.nf{}\n.fi\n",
        example
            .trim_start_matches("Example:")
            .replace("\n  ", "\n")
            .replace('-', "\\-")
    );
    text += &status.map_or(".SH SEE ALSO\nperfmap\\-gen(1)\n".into(), |status| {
        format!(".SH EXIT STATUS\n{}\n", status.replace('-', "\\-"))
    });
    (
        name,
        text.lines()
            .flat_map(wrapped)
            .map(|line| line + "\n")
            .collect(),
    )
}

/// mandoc's style wants text lines of at most 80 bytes.
fn wrapped(line: &str) -> Vec<String> {
    if line.starts_with('.') || line.contains(" | ") || line.len() <= 80 {
        return vec![line.into()];
    }
    line.split(' ')
        .fold(Vec::<String>::new(), |mut lines, word| {
            match lines.last_mut() {
                Some(last) if last.len() + word.len() < 80 => *last += &format!(" {word}"),
                _ => lines.push(format!(
                    "{}{word}",
                    if word.starts_with(['.', '\'']) {
                        "\\&"
                    } else {
                        ""
                    }
                )),
            }
            lines
        })
}

#[test]
fn each_command_has_a_current_man_page_and_an_example() {
    let lab = lab!("mandoc");
    for command in commands() {
        let ((name, text), man) = (page(&command), Path::new(TOP).join("man"));
        if std::env::var_os("UPDATE_MAN").is_some() {
            fs::write(man.join(&name), &text).unwrap();
        }
        assert!(
            fs::read_to_string(man.join(&name)).unwrap() == text,
            "{name} has drifted; run with UPDATE_MAN=1"
        );
        assert_eq!(
            lab.run(&format!("mandoc -T lint {TOP}/man/{name}")).stdout,
            ""
        );
        let words = name.trim_end_matches(".1").replace("gen-", "gen ");
        lab.sh(&format!("{words} --help"))
            .prints("Example:\n")
            .prints(&format!("  {words}"));
    }
    assert_eq!(
        fs::read_dir(Path::new(TOP).join("man")).unwrap().count(),
        commands().len()
    );
}

fn read_page(page: &str) -> String {
    fs::read_to_string(Path::new(TOP).join(page)).unwrap()
}

/// The pages under docs/, as paths from the top of the repository.
fn pages_in_docs() -> Vec<String> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(Path::new(TOP).join("docs")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if name.ends_with(".md") {
            pages.push(format!("docs/{name}"));
        }
    }
    pages.sort();
    pages
}

/// A fenced block of a page. An `sh` block has commands, and a `text` block has output.
struct Block<'a> {
    language: &'a str,
    content: &'a str,
}

fn blocks(text: &str) -> Vec<Block<'_>> {
    let mut blocks = Vec::new();
    for fenced in text.split("```").skip(1).step_by(2) {
        let (language, content) = fenced.split_once('\n').unwrap();
        blocks.push(Block { language, content });
    }
    blocks
}

/// The commands of a block, with shorter waits, and with the lab's processes in place of the examples'.
fn adapt_to_lab(commands: &str) -> String {
    let replacements = [
        ("sleep 5", "sleep 0.5"),
        ("sleep 10", "sleep 0.5"),
        ("10s", "0.5s"),
        ("=1m ", "=1s "),
        (
            "perf --container web",
            "perf --runtime-root state --container web",
        ),
        ("9512", "$PID"),
        ("9600", "$SIBLING"),
        ("fixtures/", "$F/"),
        // These two build and test the project, which is what has led here.
        (
            "cargo install --locked --path .",
            "test -f $F/../Cargo.lock",
        ),
        ("tests/run", "test -x $F/../tests/run"),
    ];
    let mut commands = commands.to_owned();
    for (example, actual) in replacements {
        commands = commands.replace(example, actual);
    }
    commands
}

/// Runs the commands of a block after `setup`, and returns their output and their messages.
#[track_caller]
fn run_block(lab: &Lab, setup: &str, commands: &str) -> String {
    // The output goes to a file, since perf record would write its data to a pipe.
    let script = format!("{setup}\nexec > printed\n{}", adapt_to_lab(commands));
    let messages = lab.sh(&script).stderr;
    let printed = lab.read("printed") + &messages;
    // The pages show their commands as run in /srv.
    let directory = lab.path("").display().to_string();
    printed.replace(&directory, "/srv/")
}

/// The words of a line, with `#` for each number, address, ID or percentage, since those differ between runs.
fn shape(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for word in line.split_whitespace() {
        let is_number = word.contains(|c: char| c.is_ascii_digit())
            && word
                .chars()
                .all(|c| c.is_ascii_hexdigit() || "x.%(),".contains(c));
        if is_number {
            words.push("#");
        } else if word == "mappings;" {
            // The summary counts mappings, so this plural differs between runs too.
            words.push("mapping;");
        } else {
            words.push(word);
        }
    }
    words
}

#[test]
fn lines_are_compared_without_their_numbers_and_spacing() {
    let shown = shape(" 72.30%  server  [.] 0x5a5bf (98d65956fe4f)");
    assert_eq!(shown, ["#", "server", "[.]", "#", "#"]);
    assert_ne!(shape("1% [.] 0x5a5bf"), shape("1% [.] main.parse"));
    assert_ne!(shape("1% [.] add"), shape("1% [.] face"));
}

/// Asserts that each line that a page shows was printed.
#[track_caller]
fn assert_printed(page: &str, shown: &str, printed: &str) {
    for line in shown.lines().filter(|line| !line.is_empty()) {
        assert!(
            printed.lines().any(|actual| shape(actual) == shape(line)),
            "{page} shows this line:\n{line}\nbut its commands print:\n{printed}"
        );
    }
}

/// Runs the `sh` blocks of a page in turn, checks its `text` blocks, and returns all that was printed.
#[track_caller]
fn run_page(lab: &Lab, page: &str, setup: &str) -> String {
    let text = read_page(page);
    let mut outputs: Vec<String> = Vec::new();
    // Output that comes before any command, as at the top of the README, may be from any block.
    let mut preview = String::new();
    for block in blocks(&text) {
        match (block.language, outputs.last()) {
            ("sh", _) => outputs.push(run_block(lab, setup, block.content)),
            ("text", Some(printed)) => assert_printed(page, block.content, printed),
            ("text", None) => preview += block.content,
            _ => {}
        }
    }
    let printed = outputs.concat();
    assert_printed(page, &preview, &printed);
    printed
}

#[test]
fn the_commands_in_the_docs_work() {
    let lab = lab!("root" "perf" "runc" "busybox");
    // The container runs the same build as the deleted program, so that `--binary-ns` finds a copy there.
    let app = crate::support::deleted(&lab, "-g");
    lab.rootfs();
    lab.sh("cc -O1 -g $F/split.c -o rootfs/bin/app");
    let annotations = serde_json::json!({ "nerdctl/name": "web" });
    lab.sh(
        "sed s/120000/300/ $F/workload.h > workload.h; cp $F/split.c .; cc -g -O1 split.c -o app",
    );
    let covered_elsewhere = [
        "docs/gvisor.md",
        "docs/images.md",
        "docs/install.md",
        "docs/overnight.md",
        "docs/performance.md",
        "docs/tutorial.md",
    ];
    let mut pages = pages_in_docs();
    pages.retain(|page| !covered_elsewhere.contains(&page.as_str()));
    pages.push("README.md".into());
    for page in pages {
        lab.sh(&format!(
            "perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.1",
            app.pid
        ));
        let text = read_page(&page);
        let mut setup = format!("PID={}", app.pid);
        let _web;
        if text.contains("--container web") {
            let web = lab.container_with("runc", "exec /bin/app", annotations.clone());
            setup += &format!(" SIBLING={}", web.process_mapping("/bin/app"));
            _web = web;
        }
        let printed = run_page(&lab, &page, &setup);
        assert!(
            !text.contains("report --stdio\n") || printed.contains("[.] three_quarters"),
            "{page}: {printed}"
        );
    }
}

#[test]
fn the_recipe_for_a_night_works() {
    let lab = lab!("root" "perf" "runc" "busybox");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
    let annotations = serde_json::json!({ "nerdctl/name": "web" });
    let web = lab.container_with("runc", "exec /bin/app", annotations);
    let text = read_page("docs/overnight.md");
    let cron = blocks(&text).remove(0);
    let (_, command) = cron.content.split_once(" root ").unwrap();
    lab.sh(&format!("{} --runtime-root state", command.trim()));
    let setup = format!("PID={}", web.process_mapping("/bin/app"));
    let printed = run_page(&lab, "docs/overnight.md", &setup);
    let rows = printed
        .lines()
        .filter(|line| line.contains("three_quarters"));
    assert_eq!(rows.count(), 3, "one for each report:\n{printed}");
    assert!(printed.contains("# Recorded from "), "{printed}");
}

/// A podman whose mounts, network and state are apart from the machine's.
struct PrivatePodman<'a> {
    lab: &'a Lab,
    /// Defines a shell function, `podman`, that runs it.
    setup: String,
    _namespaces: Running,
}

impl<'a> PrivatePodman<'a> {
    fn start(lab: &'a Lab) -> Self {
        lab.write(
            "containers.conf",
            "[containers]
            default_ulimits = ['nofile=1024:1024', 'nproc=1024:1024']
            [engine]
            runtime = 'runc'",
        );
        lab.write(
            "namespaces",
            "for directory in /run /opt /var/lib /dev/shm; do mount -t tmpfs none $directory; done
            mkdir etc work; mount -t overlay none -o lowerdir=/etc,upperdir=etc,workdir=work /etc
            echo ready; exec sleep 600",
        );
        let namespaces = lab.start("unshare --mount --net sh -e namespaces");
        let setup = format!(
            r#"podman() {{
                CONTAINERS_CONF=$PWD/containers.conf nsenter --target {} --mount --net --wd=$PWD \
                    podman --root $PWD/r --runroot /run/p --cgroup-manager cgroupfs --events-backend file "$@"
            }}"#,
            namespaces.pid
        );
        Self {
            lab,
            setup,
            _namespaces: namespaces,
        }
    }
}

impl Drop for PrivatePodman<'_> {
    fn drop(&mut self) {
        self.lab
            .run(&format!("{}\npodman rm -f -t 0 demo", self.setup));
    }
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    let lab = lab!("root" "perf" "podman" "runc" "go");
    let podman = PrivatePodman::start(&lab);
    run_page(&lab, "docs/tutorial.md", &podman.setup);
    lab.names("perf.data")
        .assert_split_of("main.parse", "main.render", 85.0);

    let drawn = lab.read("flame.svg");
    let shown = read_page("docs/flame.svg");
    for function in ["main.main", "main.serve", "main.parse", "main.render"] {
        let frame = format!("<title>{function} (");
        assert!(drawn.contains(&frame), "{function} is not drawn");
        assert!(
            shown.contains(&frame),
            "{function} is not in docs/flame.svg"
        );
    }
}

#[test]
fn podman_s_images_name_a_container_that_has_gone() {
    let lab = lab!("root" "perf" "podman" "runc" "busybox");
    let podman = PrivatePodman::start(&lab);
    // The second layer of `shop:v2` replaces the program of `shop:v1`, and removes the directory that it came from.
    lab.write("podman", format!("{}\npodman \"$@\"", podman.setup));
    lab.sh(
        "mkdir -p root/{bin,new}; cp $(command -v busybox) root/bin
        cc -O1 -static -DMAJOR=other_major -DMINOR=other_minor -DPADDING $F/split.c -o root/app
        cc -O1 -static $F/split.c -o root/new/app; tar -C root -c . | bash podman import -q - shop:v1
        bash podman run --name demo --network none shop:v1 /bin/busybox sh -c 'mv /new/app /app; rmdir /new'
        bash podman commit -q demo shop:v2
        $PERF record $SAMPLING --buildid-mmap -- bash podman run --rm --network none shop:v2 /app 400 > out",
    );
    let shown = lab.sh("$PERF script -c app -F ip,sym,dso; cp perf.data stock.data");
    shown.names().assert_unnamed();
    run_page(&lab, "docs/images.md", &podman.setup);
    for format in ["docker-dir", "oci-archive", "oci-dir"] {
        lab.sh(&format!(
            "rm -rf home; bash podman save -q --format {format} -o {format} shop:v2"
        ));
        lab.our_names(&format!("-i stock.data --comm app --image {format}"))
            .assert_split_of("three_quarters", "one_quarter", 95.0);
    }
}

#[test]
fn the_gvisor_walk_through_works() {
    let lab = lab!("root" "perf" "runsc" "busybox" "jq");
    lab.rootfs();
    lab.sh("cc -O1 -no-pie $F/split.c -o rootfs/bin/app; perfmap-gen --binary rootfs/bin/app --base 0 -o guest.map");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "exec /bin/app");
        let printed = run_page(
            &lab,
            "docs/gvisor.md",
            &format!("SENTRY={} GOFER={}", sandbox.sentry(), sandbox.gofer()),
        );
        assert!(
            printed.contains("[.] three_quarters") && printed.contains(": runs /bin/app"),
            "{printed}"
        );
    }
}

/// The anchors of a page's headings, as GitHub makes them: in lower case, with hyphens for spaces and no punctuation.
fn anchors(text: &str) -> Vec<String> {
    let mut anchors = Vec::new();
    let outside_blocks = text.split("```").step_by(2);
    for line in outside_blocks.flat_map(str::lines) {
        if !line.starts_with('#') {
            continue;
        }
        let heading = line.trim_start_matches('#').trim();
        let mut anchor = heading.to_lowercase().replace(' ', "-");
        anchor.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        anchors.push(anchor);
    }
    anchors
}

#[test]
fn links_in_the_docs_lead_somewhere() {
    let mut pages = pages_in_docs();
    pages.extend(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(String::from));
    for page in pages {
        for rest in read_page(&page).split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let mut target = Path::new(TOP).join(&page);
            if !file.is_empty() {
                target.set_file_name(file);
            }
            let Ok(text) = fs::read_to_string(target) else {
                panic!("{page}: {link} leads to no file");
            };
            assert!(
                anchor.is_empty() || anchors(&text).iter().any(|known| known == anchor),
                "{page}: {link} leads to no heading"
            );
        }
    }
}
