//! The shape that docs/design.md describes: imports go one way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Each may import only from those before it.
const FOLDERS: [&str; 9] =
    ["clock", "algorithm", "config", "monitor", "store", "engine", "http", "limiter", "cli"];

/// A module's path from the crate's root.
type Module = Vec<String>;

/// The source of every module under `folder`, without its unit tests.
fn read_modules(folder: &Path, module: &[String], into: &mut BTreeMap<Module, String>) {
    for entry in std::fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut child = module.to_vec();
        if name != "mod" && name != "lib" {
            child.push(name.to_owned());
        }
        if ["bin", "tests", "model_check"].contains(&name) {
            continue;
        } else if path.is_dir() {
            read_modules(&path, &child, into);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source = std::fs::read_to_string(&path).unwrap();
            into.insert(child, source.split("mod tests {").next().unwrap().to_owned());
        }
    }
}

/// The paths in a `use` tree: `a::{b, c::{d}}` gives `a::b` and `a::c::d`.
fn paths(tree: &str) -> Vec<String> {
    let (mut paths, mut prefixes) = (Vec::new(), vec![String::new()]);
    for piece in tree.split_inclusive(['{', '}', ',']) {
        let path = prefixes.last().unwrap().clone() + piece.trim_matches(['{', '}', ',']).trim();
        if piece.ends_with('{') {
            prefixes.push(path);
            continue;
        }
        paths.extend((!path.ends_with("::")).then_some(path));
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

/// For each file, the files of this crate that it imports from.
fn imports() -> BTreeMap<Module, BTreeSet<Module>> {
    let mut sources = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut sources);
    let resolve = |from: &Module, path: &str| {
        let mut target = from.clone();
        for (index, segment) in path.split("::").enumerate() {
            match segment {
                "crate" => target.clear(),
                "super" => drop(target.pop()),
                "self" => {}
                _ if index == 0 => return None,
                _ => target.push(segment.to_owned()),
            }
        }
        while !sources.contains_key(&target) {
            target.pop();
        }
        (target != *from).then_some(target)
    };
    let imports_of = |(module, source): (&Module, &String)| {
        let code: Vec<_> = source.lines().filter(|line| !line.trim().starts_with("//")).collect();
        let code = format!(" {}", code.join(" "));
        let trees = code.split(" use ").skip(1).map(|rest| rest.split(';').next().unwrap());
        // A message may have the word too.
        let trees = trees.filter(|tree| !tree.contains('"'));
        (module.clone(), trees.flat_map(paths).filter_map(|path| resolve(module, &path)).collect())
    };
    sources.iter().map(imports_of).collect()
}

#[test]
fn folders_import_only_from_those_before_them() {
    let rank = |module: &Module| FOLDERS.iter().position(|name| module.first().unwrap() == name);
    let imports = imports();
    assert!(imports.values().flatten().count() > 300, "the imports were not found");
    for (module, targets) in imports.iter().filter(|(module, _)| !module.is_empty()) {
        for target in targets.iter().filter(|target| !target.is_empty()) {
            let is_allowed = rank(module).is_none() || rank(target) <= rank(module);
            assert!(is_allowed, "{module:?} imports {target:?}");
        }
    }
}

#[test]
fn only_the_list_of_stores_knows_redis_and_only_redis_knows_its_protocol() {
    let is_in_redis = |module: &Module| module.starts_with(&["store".into(), "redis".into()]);
    let knowing = imports().into_iter().filter(|(_, targets)| targets.iter().any(is_in_redis));
    let outside: Vec<_> = knowing.map(|(module, _)| module).filter(|it| !is_in_redis(it)).collect();
    assert_eq!(outside, [["store", "choice"]]);

    let mut sources = BTreeMap::new();
    read_modules(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src/store/remote"),
        &[],
        &mut sources,
    );
    assert!(sources.len() > 20 && sources.values().all(|source| !source.contains("redis::")));
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    // Without a circle, some file always imports none of those that are left.
    let mut left = imports();
    while let Some(leaf) = left.iter().find(|(_, targets)| targets.is_empty()) {
        let leaf = leaf.0.clone();
        left.remove(&leaf);
        left.values_mut().for_each(|targets| _ = targets.remove(&leaf));
    }
    assert!(left.is_empty(), "these are in a circle, or import from one: {left:?}");
}
