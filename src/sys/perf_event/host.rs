//! What this machine has and allows: its CPUs, and the kernel's settings for perf.

use std::fs;

/// The number in a sysctl below `kernel`, such as `perf_event_paranoid`.
pub(crate) fn setting(name: &str) -> Option<i64> {
    let text = fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?;
    text.trim().parse().ok()
}

/// What it takes to open any event. Debian's and Ubuntu's kernels have a level that CAP_PERFMON does not pass.
pub(crate) fn capability() -> &'static str {
    match setting("perf_event_paranoid") {
        Some(3..) => "CAP_SYS_ADMIN (or CAP_PERFMON with kernel.perf_event_paranoid at 2)",
        _ => "CAP_PERFMON",
    }
}

pub(crate) fn online_cpus() -> Vec<u32> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let cpus = parse_cpu_list(&list);
    if !cpus.is_empty() {
        return cpus;
    }
    // An empty container has no /sys, but /proc/stat has a line for each online CPU.
    cpus_in_stat(&fs::read_to_string("/proc/stat").unwrap_or_default())
}

/// Parses a list such as `0-3,8`.
fn parse_cpu_list(list: &str) -> Vec<u32> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        if let Ok(first) = first.parse::<u32>()
            && let Ok(last) = last.parse()
        {
            cpus.extend(first..=last);
        }
    }
    cpus
}

/// The numbers in the lines that start like `cpu3 `.
fn cpus_in_stat(stat: &str) -> Vec<u32> {
    let mut cpus = Vec::new();
    for line in stat.lines() {
        let label = line.split(' ').next().unwrap_or_default();
        if let Some(number) = label.strip_prefix("cpu")
            && let Ok(cpu) = number.parse()
        {
            cpus.push(cpu);
        }
    }
    cpus
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_come_from_a_list_or_from_the_lines_of_stat() {
        assert_eq!(parse_cpu_list("0-2,8\n"), [0, 1, 2, 8]);
        assert!(parse_cpu_list("").is_empty());
        assert_eq!(
            cpus_in_stat("cpu  9 9\ncpu0 4 4\ncpu2 5 5\nctxt 7\n"),
            [0, 2]
        );
    }
}
