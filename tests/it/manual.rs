//! The man pages, and the commands that the docs show.

use crate::lab;
use crate::support::{Lab, runscs};
use std::path::Path;

const TOP: &str = env!("CARGO_MANIFEST_DIR");

fn commands() -> Vec<clap::Command> {
    let mut top = perfmap_gen::cli::command();
    top.build();
    top.get_subcommands().cloned().chain([top.clone()]).collect()
}

fn page(command: &clap::Command) -> (String, String) {
    let source = concat!("perfmap-gen ", env!("CARGO_PKG_VERSION"));
    let plain = command.clone().after_help(None::<&str>);
    let (man, mut roff) =
        (clap_mangen::Man::new(plain).date("2026-12-25").source(source).manual("User Commands"), Vec::new());
    man.render(&mut roff).unwrap();
    let name = man.get_filename();
    let mut lines: Vec<_> = String::from_utf8(roff).unwrap().lines().map(|line| line.trim_end().to_owned()).collect();
    // mandoc wants the title in upper case, and no break where a paragraph has one already.
    let title = lines.iter_mut().find(|line| line.starts_with(".TH")).unwrap();
    *title = title.replacen(name.trim_end_matches(".1"), &name.trim_end_matches(".1").to_uppercase(), 1);
    let mut text = lines.join("\n").replace(".br\n\n.br\n", "\n").replace("\n\n.br\n", "\n\n") + "\n";
    let (example, status) = (command.get_after_help().unwrap().to_string(), "\n\nExit status: ");
    let (example, status) = example.split_once(status).map_or((&*example, None), |(first, rest)| (first, Some(rest)));
    text += &format!(
        ".SH EXAMPLES\n.nf{}\n.fi\n",
        example.trim_start_matches("Example:").replace("\n  ", "\n").replace('-', "\\-")
    );
    text += &status.map_or(".SH SEE ALSO\nperfmap\\-gen(1)\n".into(), |status| {
        format!(".SH EXIT STATUS\n{}\n", status.replace('-', "\\-"))
    });
    (name, text.lines().flat_map(wrapped).map(|line| line + "\n").collect())
}

/// mandoc's style wants text lines of at most 80 bytes.
fn wrapped(line: &str) -> Vec<String> {
    if line.starts_with('.') || line.contains(" | ") || line.len() <= 80 {
        return vec![line.into()];
    }
    line.split(' ').fold(Vec::<String>::new(), |mut lines, word| {
        match lines.last_mut() {
            Some(last) if last.len() + word.len() < 80 => *last += &format!(" {word}"),
            _ => lines.push(format!("{}{word}", if word.starts_with(['.', '\'']) { "\\&" } else { "" })),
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
            std::fs::write(man.join(&name), &text).unwrap();
        }
        assert!(std::fs::read_to_string(man.join(&name)).unwrap() == text, "{name} has drifted; run with UPDATE_MAN=1");
        assert_eq!(lab.run(&format!("mandoc -T lint {TOP}/man/{name}")).stdout, "");
        let words = name.trim_end_matches(".1").replace("gen-", "gen ");
        lab.sh(&format!("{words} --help")).prints("Example:\n").prints(&format!("  {words}"));
    }
    assert_eq!(std::fs::read_dir(Path::new(TOP).join("man")).unwrap().count(), commands().len());
}

/// Runs the `sh` blocks of a page in turn, with shorter waits, and returns all that they print.
#[track_caller]
fn run_page(lab: &Lab, page: &str, variables: &str) -> String {
    let text = std::fs::read_to_string(Path::new(TOP).join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let script = |block: &str| {
        let block = block
            .replace("sleep 5", "sleep 0.5")
            .replace("sleep 10", "sleep 0.5")
            .replace("10s", "0.5s")
            .replace("=1m ", "=1s ");
        let block = block.replace("perf --container", "perf --runtime-root state --container");
        // The first screen's commands build and test the project, which is what has led here.
        let block = block
            .replace("cargo run --release --", "perfmap-gen")
            .replace("tests/run", &format!("test -x {TOP}/tests/run"));
        format!(
            "{variables}; trap 'rm -f /tmp/perf-$$.map' EXIT; exec > printed\n{}",
            block.replace("fixtures/", "$F/")
        )
    };
    // To a file, since perf record would write its data to a pipe.
    blocks.map(|block| lab.sh(&script(block))).map(|_| lab.read("printed")).collect()
}

#[test]
fn the_commands_in_the_docs_work() {
    let lab = lab!("root" "perf" "runc" "busybox");
    let app = crate::hidden::deleted(&lab, "-g");
    lab.rootfs();
    lab.sh("cc -O1 $F/split.c -o rootfs/bin/app");
    let web = serde_json::json!({ "nerdctl/name": "web" });
    lab.sh("sed s/120000/300/ $F/workload.h > workload.h; cp $F/split.c .; cc -g -O1 split.c -o app");
    let pages = std::fs::read_dir(Path::new(TOP).join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let others = ["gvisor.md", "install.md", "performance.md"];
    for page in pages
        .filter(|page| page.ends_with(".md") && !others.contains(&&**page))
        .map(|page| format!("docs/{page}"))
        .chain(["README.md".into()])
    {
        lab.sh(&format!("perfmap-gen perf record $SAMPLING -o perf.data -p {} -- sleep 0.1", app.pid));
        let text = std::fs::read_to_string(Path::new(TOP).join(&page)).unwrap();
        let _web = text.contains("--container web").then(|| lab.container_with("runc", "exec /bin/app", web.clone()));
        let printed = run_page(&lab, &page, &format!("PID={}", app.pid));
        assert!(!text.contains("report --stdio\n") || printed.contains("[.] three_quarters"), "{page}: {printed}");
    }
}

#[test]
fn the_gvisor_walk_through_works() {
    let lab = lab!("root" "perf" "runsc" "busybox" "jq");
    lab.rootfs();
    lab.sh("cc -O1 -no-pie $F/split.c -o rootfs/bin/app; perfmap-gen --binary rootfs/bin/app --base 0 -o guest.map");
    for runsc in runscs() {
        let sandbox = lab.container(&runsc, "exec /bin/app");
        let printed =
            run_page(&lab, "docs/gvisor.md", &format!("SENTRY={} GOFER={}", sandbox.sentry(), sandbox.gofer()));
        assert!(printed.contains("[.] three_quarters") && printed.contains(": runs /bin/app"), "{printed}");
    }
}

#[test]
fn links_in_the_docs_lead_somewhere() {
    let docs = std::fs::read_dir(Path::new(TOP).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in
        docs.filter(|path| path.extension().is_some_and(|end| end == "md")).chain([Path::new(TOP).join("README.md")])
    {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let target = std::fs::read_to_string(target).unwrap_or_else(|_| panic!("{}: {link}", page.display()));
            let headings = target.lines().filter_map(|line| line.trim_start_matches('#').strip_prefix(' '));
            let mut anchors = headings.map(|heading| heading.to_lowercase().replace(' ', "-"));
            assert!(anchor.is_empty() || anchors.any(|known| known == anchor), "{}: {link}", page.display());
        }
    }
}
