//! Chooses the workload's steps, as the words that `fixtures/random.c` takes.
//!
//! It keeps a model of the files and processes, so that each step is possible and none breaks an assumption of proof.

use super::builds::{self, FUNCTIONS, JIT_NUMBERS};
use super::setup::{BuildIds, Route, Setup, Start, pick};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

type Path = &'static str;

const PROGRAMS: [Path; 2] = ["app0", "app1"];
/// The library that every program is linked with.
const LINKED: Path = "lib0.so";
const PLUGINS: [Path; 3] = ["lib1.so", "lib2.so", "lib3.so"];
const PATHS: [Path; 6] = ["app0", "app1", LINKED, "lib1.so", "lib2.so", "lib3.so"];

/// Each field is a list of steps, with spaces between them.
#[derive(Debug)]
pub struct Steps {
    /// These put the first files in place.
    pub install: String,
    /// These put files at the same paths on the host, if the workload is in a container.
    pub decoys: String,
    pub workload: String,
    /// These change files once the workload has ended.
    pub aftermath: String,
}

#[derive(Clone, Copy)]
enum Action {
    Run,
    Load,
    ReloadChanged,
    Unload,
    ChangeFile,
    Compile,
    FreeCode,
    Exec,
    Fork,
    Exit,
    Sleep,
    Scan,
}

/// Each action, with its weight.
const ACTIONS: [(Action, usize); 12] = [
    (Action::Run, 5),
    (Action::Load, 4),
    (Action::ReloadChanged, 3),
    (Action::Unload, 2),
    (Action::ChangeFile, 4),
    (Action::Compile, 5),
    (Action::FreeCode, 1),
    (Action::Exec, 2),
    (Action::Fork, 2),
    (Action::Exit, 2),
    (Action::Sleep, 3),
    (Action::Scan, 1),
];

#[derive(Clone, Copy)]
enum Change {
    /// A new file is renamed over the old one.
    Replace,
    /// The old file is deleted first, so the new one may get its inode number.
    Recreate,
    Overwrite,
    /// The file is overwritten and its time is set back, as by `cp -p`.
    Backdate,
    Swap,
    Delete,
    Touch,
}

const CHANGES: [Change; 7] = [
    Change::Replace,
    Change::Recreate,
    Change::Overwrite,
    Change::Backdate,
    Change::Swap,
    Change::Delete,
    Change::Touch,
];

/// One file, whatever paths it has had. Unlike an inode number, it is never used again.
#[derive(Clone, Copy, PartialEq)]
struct FileId(u32);

#[derive(Clone)]
struct Process {
    program: FileId,
    libraries: BTreeMap<Path, FileId>,
    compiled_pages: BTreeSet<u32>,
}

struct Model<'a> {
    setup: &'a Setup,
    rng: &'a mut Rng,
    files: BTreeMap<Path, FileId>,
    files_made: u32,
    functions_compiled: u32,
    /// The last one takes the steps, and each of the others waits for the next.
    processes: Vec<Process>,
    is_recording: bool,
    words: Vec<String>,
}

pub fn choose(setup: &Setup, rng: &mut Rng) -> Steps {
    let mut model = Model {
        setup,
        rng,
        files: BTreeMap::new(),
        files_made: 0,
        functions_compiled: 0,
        processes: Vec::new(),
        is_recording: false,
        words: Vec::new(),
    };
    let decoys = model.install();
    let install = model.install();
    let workload = model.workload();
    let aftermath = model.aftermath();
    Steps {
        install,
        decoys,
        workload,
        aftermath,
    }
}

impl Model<'_> {
    fn say(&mut self, step: impl Into<String>) {
        self.words.push(step.into());
    }

    fn finish(&mut self) -> String {
        take(&mut self.words).join(" ")
    }

    fn current(&mut self) -> &mut Process {
        self.processes.last_mut().unwrap()
    }

    fn install(&mut self) -> String {
        for path in PATHS {
            self.make_file("replace", path);
        }
        self.finish()
    }

    fn workload(&mut self) -> String {
        self.processes.push(self.new_process(PROGRAMS[0]));
        match self.setup.start {
            Start::Launch => self.recorded_part(),
            Start::Attach => {
                self.act(0, 10);
                self.scan();
                self.act(0, 3);
                self.say("ask,attach");
                self.recorded_part();
                self.say("ask,detach");
                self.act(0, 6);
            }
        }
        if self.setup.route == Route::InjectLive {
            self.say("ask,inject");
        }
        while self.processes.len() > 1 {
            self.exit();
        }
        self.say("ask,nothing");
        self.processes.clear();
        self.finish()
    }

    fn recorded_part(&mut self) {
        self.is_recording = true;
        self.run_anything();
        self.act(3, 12);
        if self.setup.loses_records {
            let request = pick(self.rng, &["ask,stall-recorder", "ask,stall-all"]);
            self.say(request);
            // This fills the buffer, so that the records of the next steps find no room.
            self.say("run,program,0,25");
            self.act(2, 6);
            self.say("ask,resume");
            self.say("sleep,10");
            self.run_anything();
        }
        self.act(3, 12);
        self.run_anything();
        self.is_recording = false;
    }

    fn aftermath(&mut self) -> String {
        for _ in 0..self.rng.u32(0..5) {
            let path = pick(self.rng, &PATHS);
            self.change(path);
        }
        self.finish()
    }

    /// Chooses some actions. One that is not possible at its turn is left out.
    fn act(&mut self, least: u32, most: u32) {
        let mut weighted = Vec::new();
        for (action, weight) in ACTIONS {
            weighted.extend(vec![action; weight]);
        }
        for _ in 0..self.rng.u32(least..=most) {
            let plugin = pick(self.rng, &PLUGINS);
            let path = pick(self.rng, &PATHS);
            match pick(self.rng, &weighted) {
                Action::Run => self.run_anything(),
                Action::Load => self.load(plugin),
                Action::ReloadChanged => {
                    self.unload(plugin);
                    self.change(plugin);
                    self.load(plugin);
                }
                Action::Unload => self.unload(plugin),
                Action::ChangeFile => self.change(path),
                Action::Compile => self.compile(),
                Action::FreeCode => self.free_code(),
                Action::Exec => self.exec(),
                Action::Fork => self.fork(),
                Action::Exit => self.exit(),
                Action::Sleep => self.sleep(),
                Action::Scan => self.scan(),
            }
        }
    }

    fn run(&mut self, owner: &str, function: u32) {
        let milliseconds = pick(self.rng, &[1, 2, 2, 6]);
        self.say(format!("run,{owner},{function},{milliseconds}"));
    }

    fn run_in_file(&mut self, owner: &str) {
        let function = self.rng.u32(0..FUNCTIONS);
        self.run(owner, function);
    }

    fn run_anything(&mut self) {
        let process = self.current().clone();
        let mut choices = vec![("program", self.rng.u32(0..FUNCTIONS))];
        for library in process.libraries.into_keys() {
            choices.push((library, self.rng.u32(0..FUNCTIONS)));
        }
        for page in process.compiled_pages {
            choices.push(("jit", page));
        }
        let (owner, function) = pick(self.rng, &choices);
        self.run(owner, function);
    }

    fn load(&mut self, plugin: Path) {
        if !self.current().libraries.contains_key(plugin) {
            self.ensure_exists(plugin);
            let file = self.files[plugin];
            // After a swap the file may be loaded under another name, and then the loader would not map it again.
            if self.current().maps(file) {
                return;
            }
            self.current().libraries.insert(plugin, file);
            self.say(format!("load,{plugin}"));
        }
        self.run_in_file(plugin);
    }

    fn unload(&mut self, plugin: Path) {
        if self.current().libraries.remove(plugin).is_some() {
            self.say(format!("unload,{plugin}"));
        }
    }

    fn compile(&mut self) {
        let page = self.rng.u32(0..FUNCTIONS);
        let number = JIT_NUMBERS.start + self.functions_compiled;
        assert!(JIT_NUMBERS.contains(&number));
        self.functions_compiled += 1;
        self.current().compiled_pages.insert(page);
        self.say(format!("compile,{page},{number}"));
        self.run("jit", page);
    }

    fn free_code(&mut self) {
        if !take(&mut self.current().compiled_pages).is_empty() {
            self.say("free");
        }
    }

    fn new_process(&self, program: Path) -> Process {
        Process {
            program: self.files[program],
            libraries: BTreeMap::from([(LINKED, self.files[LINKED])]),
            compiled_pages: BTreeSet::new(),
        }
    }

    fn exec(&mut self) {
        let program = pick(self.rng, &PROGRAMS);
        self.ensure_exists(program);
        self.ensure_exists(LINKED);
        *self.current() = self.new_process(program);
        self.say(format!("exec,{program}"));
        self.run_in_file("program");
    }

    fn fork(&mut self) {
        let child = self.current().clone();
        self.processes.push(child);
        self.say("fork");
        self.run_anything();
    }

    fn exit(&mut self) {
        if self.processes.len() > 1 {
            self.processes.pop();
            self.say("exit");
            self.run_anything();
        }
    }

    /// A pause lets whatever follows the workload catch up with it.
    fn sleep(&mut self) {
        let milliseconds = pick(self.rng, &[2, 10, 40]);
        self.say(format!("sleep,{milliseconds}"));
    }

    /// On the routes where nothing follows the workload, the user may run `perfmap-gen --pid` at any time.
    fn scan(&mut self) {
        let is_unwatched = matches!(
            self.setup.route,
            Route::InjectLive | Route::InjectLater | Route::Pipe
        );
        if is_unwatched && self.rng.bool() {
            self.say("ask,scan");
        }
    }

    fn ensure_exists(&mut self, path: Path) {
        if !self.files.contains_key(path) {
            self.make_file("recreate", path);
        }
    }

    fn make_file(&mut self, verb: &str, path: Path) {
        self.files_made += 1;
        self.files.insert(path, FileId(self.files_made));
        self.write(verb, path);
    }

    fn write(&mut self, verb: &str, path: Path) {
        let build = builds::choose(path, self.setup, self.rng);
        self.say(format!("{verb},{path},{build}"));
    }

    fn change(&mut self, path: Path) {
        let Some(&file) = self.files.get(path) else {
            return self.make_file("recreate", path);
        };
        let is_mapped = self.processes.iter().any(|process| process.maps(file));
        match pick(self.rng, &CHANGES) {
            // Proof assumes that nobody rewrites a mapped file, or sets a file's time back while perf records.
            Change::Overwrite | Change::Backdate if is_mapped => self.make_file("replace", path),
            Change::Backdate if self.is_recording => self.write("overwrite", path),
            // A deleted file would leave no trace of having shared its build ID.
            Change::Delete if self.setup.build_ids == BuildIds::Shared => {}
            Change::Replace => self.make_file("replace", path),
            Change::Recreate => self.make_file("recreate", path),
            Change::Overwrite => self.write("overwrite", path),
            Change::Backdate => self.write("backdate", path),
            Change::Swap => self.swap(path),
            Change::Touch => self.say(format!("touch,{path}")),
            Change::Delete => {
                self.files.remove(path);
                self.say(format!("delete,{path}"));
            }
        }
    }

    fn swap(&mut self, path: Path) {
        let other = if PROGRAMS.contains(&path) {
            pick(self.rng, &PROGRAMS)
        } else {
            pick(self.rng, &PLUGINS)
        };
        if other == path || !self.files.contains_key(other) {
            return;
        }
        let file = self.files[path];
        self.files.insert(path, self.files[other]);
        self.files.insert(other, file);
        self.say(format!("swap,{path},{other}"));
    }
}

impl Process {
    fn maps(&self, file: FileId) -> bool {
        self.program == file || self.libraries.values().any(|&library| library == file)
    }
}
