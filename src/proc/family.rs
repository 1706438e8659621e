//! A process's threads, its parent and its descendants.

use super::process::Process;
use super::procfs::{Numbering, Slot, numbered_entries, numbers};
use crate::base::id::Pid;
use crate::base::text::Name;

impl Process {
    pub fn parent(&self) -> Option<Self> {
        self.proc.at(self.parent).ok()
    }

    /// The process that it was forked from, if both still run the same program. An exec would have moved the stack.
    pub fn original(&self) -> Option<Self> {
        let stat = self.stat()?;
        if !stat.is_forked_without_exec || stat.stack == 0 {
            return None;
        }
        let parent = self.parent()?;
        (parent.stat()?.stack == stat.stack).then_some(parent)
    }

    /// Whether it has not run another program since it was forked.
    pub fn is_forked(&self) -> bool {
        self.stat().is_some_and(|stat| stat.is_forked_without_exec)
    }

    /// Whether any of its children still runs the same program.
    pub fn has_forks(&self) -> bool {
        let children = self.children().into_iter();
        let mut children = children.filter_map(|child| self.proc.at(child).ok());
        children.any(|child| child.original().is_some())
    }

    /// Its threads, as its /proc numbers them.
    fn tasks(&self) -> Vec<u32> {
        numbered_entries(&*self.dir, "task").unwrap_or_default()
    }

    /// Each thread's id, as perf sees it, and its comm.
    pub fn threads(&self) -> Vec<(Pid, Name)> {
        self.tasks()
            .into_iter()
            .filter_map(|task| self.thread(task))
            .collect()
    }

    fn thread(&self, task: u32) -> Option<(Pid, Name)> {
        let tid = match self.proc.numbering {
            Numbering::Outer(depth) => {
                let status = self.read(&format!("task/{task}/status")).ok()?;
                *numbers(&status, "NSpid:").get(depth)?
            }
            Numbering::Ours | Numbering::Given => task,
        };
        let comm = self.read(&format!("task/{task}/comm")).ok()?;
        Some((tid, Name::new(comm).without_suffix("\n")))
    }

    pub fn children(&self) -> Vec<Slot> {
        let tasks = self.tasks();
        let mut children = Vec::new();
        let mut has_lists = false;
        for task in &tasks {
            if let Ok(list) = self.read(&format!("task/{task}/children")) {
                has_lists = true;
                children.extend(numbers(&list, "").into_iter().map(Slot));
            }
        }
        if has_lists || tasks.is_empty() {
            children
        } else {
            self.search_for_children()
        }
    }

    /// Asks every process for its parent, on a kernel that keeps no lists of children.
    fn search_for_children(&self) -> Vec<Slot> {
        let mut children = Vec::new();
        for slot in self.proc.slots() {
            if self
                .proc
                .stat(slot)
                .is_some_and(|stat| stat.parent == self.slot.0)
            {
                children.push(slot);
            }
        }
        children
    }

    /// Each child is opened only when the iterator gets to it.
    pub(super) fn child_processes(&self) -> impl Iterator<Item = Self> {
        self.children()
            .into_iter()
            .filter_map(|slot| self.proc.at(slot).ok())
    }

    /// Parents come before their children.
    pub fn descendants(&self) -> Vec<Self> {
        let mut found: Vec<_> = self.child_processes().collect();
        let mut next = 0;
        while let Some(parent) = found.get(next) {
            let children: Vec<_> = parent.child_processes().collect();
            found.extend(children);
            next += 1;
        }
        found
    }
}
