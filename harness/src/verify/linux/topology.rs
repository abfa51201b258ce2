//! A CPU's neighbours, from sysfs.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::verify::Neighbour;

/// `cpus` is the folder that has one for each CPU. Those that are offline are not listed there.
pub fn neighbours(cpus: &Path, own: usize) -> Result<Vec<Neighbour>, String> {
    let folder = cpus.join(format!("cpu{own}"));
    let mut near = list(&folder.join("topology/thread_siblings_list"))?;
    let siblings = near.clone();
    // Some processors and hypervisors describe no caches.
    for cache in fs::read_dir(folder.join("cache")).into_iter().flatten().flatten() {
        if fs::read_to_string(cache.path().join("level")).is_ok_and(|level| level.trim() == "2") {
            near.extend(list(&cache.path().join("shared_cpu_list"))?);
        }
    }
    near.remove(&own);
    Ok(near.into_iter().map(|cpu| Neighbour { cpu, is_sibling: siblings.contains(&cpu) }).collect())
}

/// Reads a list such as `0-1,68`.
fn list(path: &Path) -> Result<BTreeSet<usize>, String> {
    let text = fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let mut cpus = BTreeSet::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.parse::<usize>(), last.parse()) {
            (Ok(first), Ok(last)) => cpus.extend(first..=last),
            _ => return Err(format!("{} is not a list of CPUs", path.display())),
        }
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siblings_are_told_from_other_cores_at_the_l2_cache() {
        let cpus = tempfile::tempdir().unwrap();
        let put = |name: &str, text: &str| {
            let path = cpus.path().join("cpu1").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        assert!(neighbours(cpus.path(), 1).unwrap_err().contains("thread_siblings_list"));
        put("topology/thread_siblings_list", "1\n");
        assert_eq!(neighbours(cpus.path(), 1), Ok(Vec::new()));

        put("topology/thread_siblings_list", "1,69\n");
        put("cache/index2/level", "2\n");
        put("cache/index2/shared_cpu_list", "0-1,68-69\n");
        put("cache/index3/level", "3\n");
        put("cache/index3/shared_cpu_list", "0-135\n");
        let found = neighbours(cpus.path(), 1).unwrap();
        let found = Vec::from_iter(found.iter().map(|it| (it.cpu, it.is_sibling)));
        assert_eq!(found, [(0, false), (68, false), (69, true)]);

        put("cache/index2/shared_cpu_list", "0-\n");
        assert!(neighbours(cpus.path(), 1).unwrap_err().contains("not a list"));
    }
}
