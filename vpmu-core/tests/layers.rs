//! The crate's modules form layers: each uses only those below it.

use std::fs;
use std::path::{Path, PathBuf};

/// From the lowest to the highest.
const LAYERS: &[&str] = &[
    "bits", "list", "encoding", "set", "table", "cpuid", "event", "format", "storm", "register",
    "facility", "error", "apic", "hardware", "snapshot", "vendor", "model", "filter", "domain",
    "cpu", "vcpu", "svm", "vmx", "native", "xen", "paravirt", "profiler",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| *layer == module)
}

#[test]
fn no_module_uses_a_higher_one() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut uses = 0;
    for path in sources(&root).into_iter().filter(|path| *path != root.join("lib.rs")) {
        let module = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let own = layer(module.trim_end_matches(".rs")).expect("every module has a layer");
        let text = fs::read_to_string(&path).unwrap();
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
            // A name taken from the root would hide which module it comes from.
            let used = rest.split(|it: char| !it.is_alphanumeric()).next().unwrap();
            assert!(layer(used).is_some_and(|used| used <= own), "{path:?} uses crate::{rest}");
            uses += 1;
        }
    }
    assert_ne!(uses, 0);
}
