//! How much more of the host's memory this process may take.

use std::fs;
use std::path::Path;

/// The names of a memory controller's files.
struct Controller {
    /// Below `/sys/fs/cgroup`, and also its name in `/proc/self/cgroup`.
    name: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count cached files, which the kernel drops before it kills anything.
    reclaimable: [&'static str; 2],
}

const CGROUP_V2: Controller = Controller {
    name: "",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: ["active_file", "inactive_file"],
};
const CGROUP_V1: Controller = Controller {
    name: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_active_file", "total_inactive_file"],
};

/// What the host has free, or what is left within a cgroup's limit if that is less. Unknown outside Linux.
pub fn host_bytes_available() -> Option<usize> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<usize> {
    let mut available = statistic(&read(root, "proc/meminfo"), "MemAvailable:")? << 10;
    let memberships = read(root, "proc/self/cgroup");
    for controller in [CGROUP_V2, CGROUP_V1] {
        // A limit may be on any ancestor. A container sees its own cgroup as the top, whatever its path is said to be.
        for cgroup in controller.own_path(&memberships).ancestors() {
            let folder = root.join("sys/fs/cgroup").join(controller.name).join(cgroup);
            available = available.min(controller.bytes_left(&folder).unwrap_or(usize::MAX));
        }
    }
    Some(available)
}

impl Controller {
    /// Each line of `memberships` is `ID:CONTROLLER,CONTROLLER:PATH`.
    fn own_path<'a>(&self, memberships: &'a str) -> &'a Path {
        for line in memberships.lines() {
            if let [_, names, path] = line.splitn(3, ':').collect::<Vec<_>>()[..]
                && names.split(',').any(|name| name == self.name)
            {
                return Path::new(path.trim_start_matches('/'));
            }
        }
        Path::new("")
    }

    /// `None` if the cgroup has no limit.
    fn bytes_left(&self, folder: &Path) -> Option<usize> {
        let limit: usize = read(folder, self.limit).trim().parse().ok()?;
        let usage: usize = read(folder, self.usage).trim().parse().unwrap_or(0);
        let statistics = read(folder, "memory.stat");
        let reclaimable = self.reclaimable.iter().filter_map(|name| statistic(&statistics, name)).sum();
        Some(limit.saturating_sub(usage.saturating_sub(reclaimable)))
    }
}

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_default()
}

/// The number after `name`, on the line that starts with it.
fn statistic(text: &str, name: &str) -> Option<usize> {
    let line = text.lines().find(|line| line.split_whitespace().next() == Some(name))?;
    line.split_whitespace().nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host has 10,240 bytes free.
    fn available(memberships: &str, cgroup_files: &[(&str, &str)]) -> usize {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   10 kB\n");
        write("proc/self/cgroup", memberships);
        for (path, text) in cgroup_files {
            write(&format!("sys/fs/cgroup/{path}"), text);
        }
        available_under(root.path()).unwrap()
    }

    #[test]
    fn what_is_in_use_counts_against_the_tightest_limit_above_the_process() {
        assert_eq!(available("0::/\n", &[("memory.max", "max\n")]), 10_240);
        let nested = [
            ("pod/app/memory.max", "5000\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "700\n"),
            ("pod/memory.stat", "anon 400\ninactive_file 200\nactive_file 100\n"),
        ];
        assert_eq!(available("0::/pod/app\n", &nested), 600);
    }

    #[test]
    fn a_version_1_limit_is_found_at_the_top_of_a_containers_view() {
        let files = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.usage_in_bytes", "700\n"),
            ("memory/memory.stat", "inactive_file 5\ntotal_inactive_file 200\n"),
        ];
        assert_eq!(available("5:cpu,cpuacct:/other\n4:memory:/docker/1f\n", &files), 500);
        assert_eq!(available("4:memory:/\n", &[("memory/memory.limit_in_bytes", "9223372036854771712\n")]), 10_240);
    }
}
