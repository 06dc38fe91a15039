//! Finds the texts to import: in a bare file and beside it, or in the keys of ConfigMaps.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use glob::Pattern;
use portolan_common::config::Document;
use portolan_common::text_file;
use serde_json::Value;

use crate::note::{Error, Place};

const MAX_INPUT: u64 = 16 << 20;
/// Where installers mount CoreDNS's ConfigMap.
const MOUNT: &str = "/etc/coredns";

#[derive(Clone)]
pub struct Input {
    pub(crate) text: Text,
    /// Where the files that it names are. With `None`, no file is opened.
    folder: Option<PathBuf>,
    pub(crate) is_piped: bool,
    /// That of a node, which is the one that CoreDNS's pod has.
    pub(crate) resolv_conf: Option<Text>,
}

impl Input {
    /// `-` is standard input.
    pub fn read(path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") {
            let text = Text::loaded("standard input", text_file::read_from(std::io::stdin(), MAX_INPUT))?;
            return Ok(Self { text, folder: Some(PathBuf::new()), is_piped: true, resolv_conf: None });
        }
        let (text, folder) = (Text::read(path)?, path.parent().map(Path::to_owned));
        Ok(Self { text, folder, is_piped: false, resolv_conf: None })
    }

    /// An input with no other file around it.
    pub fn alone(name: &str, text: &str) -> Self {
        Self { text: Text::new(name, text), folder: None, is_piped: false, resolv_conf: None }
    }

    /// Adds a node's resolv.conf to a Corefile. Its servers are copied wherever Portolan cannot follow the file.
    pub fn with_resolv_conf(self, file: Self) -> Self {
        Self { resolv_conf: Some(file.text), ..self }
    }

    /// As messages name it.
    pub fn place(&self) -> Place {
        self.text.whole()
    }

    pub(crate) fn folder(&self) -> Files {
        self.folder.clone().map_or(Files::Keys(Vec::new()), Files::Folder)
    }
}

/// A file, or the value of a ConfigMap's key.
#[derive(Clone)]
pub(crate) struct Text {
    pub body: Arc<str>,
    file: Arc<str>,
    /// The lines of the file that come before the body.
    offset: u64,
}

impl Text {
    fn new(file: &str, body: &str) -> Self {
        Self { body: body.into(), file: file.into(), offset: 0 }
    }

    fn read(path: &Path) -> Result<Self, Error> {
        Self::loaded(&path.display().to_string(), text_file::read(path, MAX_INPUT))
    }

    fn loaded(file: &str, body: std::io::Result<String>) -> Result<Self, Error> {
        let body = body.map_err(|error| Self::new(file, "").whole().error(format!("cannot be read: {error}")))?;
        Ok(Self::new(file, &body))
    }

    pub fn place(&self, line: impl Into<Option<u64>>) -> Place {
        Place { file: self.file.clone(), line: line.into().map(|line| line + self.offset) }
    }

    pub fn whole(&self) -> Place {
        Place { file: self.file.clone(), line: Some(self.offset).filter(|line| *line > 0) }
    }

    /// Tells YAML and JSON from a Corefile before either is parsed, so that a fault is named in the right terms.
    pub fn holds_objects(&self) -> bool {
        let is_key = |line: &str| {
            ["apiVersion:", "kind: ", "\"apiVersion\"", "\"kind\""].iter().any(|key| line.starts_with(key))
        };
        self.body.lines().any(|line| is_key(line.trim_start_matches([' ', '\t', '{', '[', '-'])))
            || self.body.trim_start().starts_with("{\"")
    }

    pub fn documents(&self) -> Result<Vec<Document>, Error> {
        Document::parse_all(&self.body).map_err(|fault| self.place(fault.line).error(fault.cause))
    }

    pub fn config_map_keys(&self, documents: &[Document]) -> Vec<Key> {
        self.config_maps(documents).into_iter().flat_map(|map| map.keys).collect()
    }

    /// All ConfigMaps among this text's `documents`, in Lists too.
    pub fn config_maps(&self, documents: &[Document]) -> Vec<ConfigMap> {
        let lines: Vec<_> = self.body.lines().collect();
        let mut maps = Vec::new();
        for document in documents {
            let root = document.value();
            let items = root["items"].as_array().into_iter().flatten().enumerate();
            for (path, object) in
                [(String::new(), root)].into_iter().chain(items.map(|(at, item)| (format!("items[{at}]."), item)))
            {
                if object["kind"] != "ConfigMap" && root["kind"] != "ConfigMapList" {
                    continue;
                }
                let map = object["metadata"]["name"].as_str().unwrap_or("ConfigMap");
                let mut keys = Vec::new();
                for (name, value) in object["data"].as_object().into_iter().flatten() {
                    let Value::String(body) = value else { continue };
                    // Only in a literal block does each line of the value have its own line in the file.
                    let opens_block = |line: &u64| {
                        let line = lines.get((*line as usize).wrapping_sub(1));
                        line.and_then(|line| line.split_once(':'))
                            .is_some_and(|(_, rest)| rest.trim_start().starts_with('|'))
                    };
                    let text = match document.line_of(&format!("{path}data.{name}")).filter(opens_block) {
                        Some(offset) => Self { offset, ..Self::new(&self.file, body) },
                        None => Self::new(&format!("{} ({map}, key {name})", self.file), body),
                    };
                    keys.push(Key { map: map.into(), name: name.clone(), text });
                }
                let place = self.place(document.line_of(&format!("{path}metadata.name")));
                maps.push(ConfigMap { name: map.into(), place, keys });
            }
        }
        maps
    }
}

pub(crate) struct ConfigMap {
    pub name: String,
    pub place: Place,
    pub keys: Vec<Key>,
}

pub(crate) struct Key {
    /// The name of its ConfigMap.
    pub map: String,
    pub name: String,
    pub text: Text,
}

/// The files that a Corefile can name. Its paths are those inside CoreDNS's pod.
pub(crate) enum Files {
    /// A key is taken for any path that ends in its name, since only the pod's spec says where it is mounted.
    Keys(Vec<Key>),
    /// Stands for the folder of the Corefile.
    Folder(PathBuf),
}

impl Files {
    /// The files that a path or a glob names, in the order of their names.
    pub fn find(&self, written: &str) -> Result<Vec<Text>, Error> {
        let path = Path::new(written);
        match self {
            Self::Keys(keys) => {
                let Some(pattern) = path.file_name().and_then(|name| Pattern::new(name.to_str()?).ok()) else {
                    return Ok(Vec::new());
                };
                let mut found: Vec<_> =
                    keys.iter().filter(|key| key.name != "Corefile" && pattern.matches(&key.name)).collect();
                found.sort_by_key(|key| &key.name);
                Ok(found.into_iter().map(|key| key.text.clone()).collect())
            }
            Self::Folder(folder) => {
                let folder = PathBuf::from(Pattern::escape(&folder.to_string_lossy()));
                let matches = |path: &Path| -> Vec<_> {
                    let all = glob::glob(&folder.join(path).to_string_lossy()).into_iter().flatten().flatten();
                    all.filter(|path| path.is_file()).collect()
                };
                let beside = path.strip_prefix(MOUNT).map(matches).ok().filter(|found| !found.is_empty());
                beside.unwrap_or_else(|| matches(path)).iter().map(|path| Text::read(path)).collect()
            }
        }
    }

    /// One file that came with the Corefile. This machine's file of the same path is not the one that CoreDNS reads.
    pub fn given(&self, written: &str) -> Result<Option<Text>, Error> {
        let path = Path::new(written);
        let beside = path.strip_prefix(MOUNT).ok().or(path.is_relative().then_some(path));
        let Some(name) = beside.or(path.file_name().map(Path::new)) else { return Ok(None) };
        Ok(self.find(&Pattern::escape(&name.to_string_lossy()))?.into_iter().next())
    }

    pub fn how_to_give(&self) -> &'static str {
        match self {
            Self::Keys(_) => "pass a ConfigMap that has it as a key, in the same List",
            Self::Folder(_) => "put it in the Corefile's folder",
        }
    }

    /// What to do about a file that was not found.
    pub fn advice(&self) -> &'static str {
        match self {
            Self::Keys(_) => "If it is in another ConfigMap, pass both in one List",
            Self::Folder(_) => "If CoreDNS has it, copy it from /etc/coredns to the Corefile's folder",
        }
    }
}
