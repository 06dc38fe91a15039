//! Finds out from the source which of a module's children use each other. Code under `#[cfg(test)]` does not count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The name under which a module's own items appear beside its children.
pub const PARENT: &str = "(the parent)";

/// Names from the crate's root down.
type ItemPath = Vec<String>;

/// For each child, the others that it uses.
pub type Graph = BTreeMap<String, BTreeSet<String>>;

#[derive(Default)]
pub struct Crate {
    modules: BTreeSet<ItemPath>,
    /// Each path that the source names, with the module that names it.
    references: Vec<(ItemPath, ItemPath)>,
    /// Where each name that a `use` brings into a module comes from.
    imported: BTreeMap<ItemPath, ItemPath>,
}

impl Crate {
    pub fn read(root: &Path) -> Self {
        let mut found = Self::default();
        found.read_file(root, root.parent().unwrap(), &[]);
        found
    }

    /// How the children of the module at `scope` use each other. A re-export counts as the child that it comes from.
    pub fn graph(&self, scope: &[&str]) -> Graph {
        let scope: ItemPath = scope.iter().map(ToString::to_string).collect();
        assert!(self.modules.contains(&scope), "there is no module {scope:?}");
        let child = |path: &[String]| {
            let own = path.get(..=scope.len()).filter(|own| self.modules.contains(*own));
            path.starts_with(&scope).then(|| own.map_or(PARENT.into(), |own| own[scope.len()].clone()))
        };
        let mut graph = Graph::new();
        for (user, path) in &self.references {
            let path = path.get(..=scope.len()).and_then(|name| self.imported.get(name)).unwrap_or(path);
            if let Some((user, used)) = child(user).zip(child(path)).filter(|(user, used)| user != used) {
                graph.entry(user).or_default().insert(used);
            }
        }
        graph
    }

    /// `folder` holds the files of the module's children.
    fn read_file(&mut self, file: &Path, folder: &Path, module: &[String]) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.read_module(text.parse().unwrap(), folder, module);
    }

    fn read_module(&mut self, source: TokenStream, folder: &Path, module: &[String]) {
        self.modules.insert(module.to_vec());
        let tokens = without_tests(source);
        for window in tokens.windows(3).filter(|window| is(&window[0], "mod")) {
            let name = window[1].to_string();
            let (inner, child) = (folder.join(&name), [module, &[name]].concat());
            match &window[2] {
                TokenTree::Group(body) => self.read_module(body.stream(), &inner, &child),
                _ if inner.join("mod.rs").exists() => self.read_file(&inner.join("mod.rs"), &inner, &child),
                _ => self.read_file(&inner.with_extension("rs"), &inner, &child),
            }
        }
        self.read_paths(&tokens, module);
    }

    fn read_paths(&mut self, tokens: &[TokenTree], module: &[String]) {
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let follows = |back: usize, word| at >= back && is(&tokens[at - back], word);
            match token {
                TokenTree::Group(group) if !follows(2, "mod") => {
                    self.read_paths(&without_tests(group.stream()), module)
                }
                TokenTree::Ident(_) if continues(&tokens[at + 1..]) => {
                    let (paths, length) = paths_at(&tokens[at..], &[]);
                    for (name, path) in paths {
                        let path = self.absolute(&path, module);
                        if follows(1, "use") {
                            self.imported.insert([module, &[name]].concat(), path.clone());
                        }
                        self.references.push((module.to_vec(), path));
                    }
                    at += length - 1;
                }
                _ => {}
            }
            at += 1;
        }
    }

    fn absolute(&self, path: &[String], module: &[String]) -> ItemPath {
        let ups = path.iter().take_while(|name| *name == "super").count();
        match path[0].as_str() {
            "crate" => path[1..].to_vec(),
            "self" => [module, &path[1..]].concat(),
            "super" => [&module[..module.len().saturating_sub(ups)], &path[ups..]].concat(),
            _ if self.modules.contains(&[module, &path[..1]].concat()) => [module, path].concat(),
            // Another crate's, or a name that a `use` of this module has accounted for.
            _ => module.to_vec(),
        }
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn continues(rest: &[TokenTree]) -> bool {
    matches!(rest, [first, second, ..] if is(first, ":") && is(second, ":"))
}

/// The paths in `a::b` or `a::{b, c::d as e}`, each with the name that it goes by, and how many tokens they take.
fn paths_at(tokens: &[TokenTree], prefix: &[String]) -> (Vec<(String, ItemPath)>, usize) {
    let (mut path, mut at) = (prefix.to_vec(), 0);
    loop {
        match tokens.get(at) {
            Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                let inner: Vec<_> = group.stream().into_iter().collect();
                let items = inner.split(|token| is(token, ",")).filter(|item| !item.is_empty());
                return (items.flat_map(|item| paths_at(item, &path).0).collect(), at + 1);
            }
            Some(TokenTree::Ident(name)) => {
                path.extend((name != "self" || path.is_empty()).then(|| name.to_string()));
                at += 1;
                if !continues(&tokens[at..]) {
                    break;
                }
                at += 2;
            }
            _ => break,
        }
    }
    let name = match &tokens[at..] {
        [word, alias, ..] if is(word, "as") => alias.to_string(),
        _ => path.last().unwrap().clone(),
    };
    (vec![(name, path)], at)
}

/// Leaves out each item under `#[cfg(test)]`. An item ends with a semicolon or a block.
fn without_tests(source: TokenStream) -> Vec<TokenTree> {
    let (mut kept, mut skipping) = (Vec::new(), false);
    for token in source {
        let block = matches!(&token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
        if skipping {
            skipping = !block && !is(&token, ";");
        } else if !block && token.to_string().replace(' ', "") == "[cfg(test)]" {
            skipping = true;
        } else {
            kept.push(token);
        }
    }
    kept
}

/// Some children that use each other in a circle, with the first again at the end.
pub fn circle(graph: &Graph) -> Option<Vec<&str>> {
    // Whatever uses nothing that is left is in no circle.
    let mut left: BTreeSet<&str> = graph.keys().map(String::as_str).collect();
    let next = |left: &BTreeSet<&str>, user: &str| graph[user].iter().find(|used| left.contains(used.as_str()));
    while let Some(end) = left.iter().copied().find(|user| next(&left, user).is_none()) {
        left.remove(end);
    }
    let mut walk = vec![*left.first()?];
    loop {
        let used = next(&left, walk.last()?)?;
        let seen = walk.iter().position(|earlier| earlier == used);
        walk.push(used);
        if let Some(start) = seen {
            return Some(walk.split_off(start));
        }
    }
}
