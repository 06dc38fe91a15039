//! A shell with kubectl and Helm, in which the manual's own commands are run.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use portolan_lab::{Cluster, EMULATED_PATIENCE, Lab, tool};
use serde_json::Value;

use crate::project::{released_file, source};

pub struct Operator {
    home: PathBuf,
    variables: BTreeMap<&'static str, String>,
}

impl Operator {
    pub fn new(lab: &Lab, cluster: &Cluster) -> Self {
        let home = lab.folder().join("operator");
        fs::create_dir(&home).unwrap();
        match released_file(".tgz") {
            Some(package) => {
                let replace = "cp -r \"$0\" deploy && rm -r deploy/chart && cp \"$1\" deploy/chart";
                outcome(Command::new("sh").args(["-c", replace]).args([source("deploy"), package]).current_dir(&home))
                    .unwrap();
            }
            None => symlink(source("deploy"), home.join("deploy")).unwrap(),
        }
        let variables = [
            ("PATH", path()),
            ("HOME", home.display().to_string()),
            ("KUBECONFIG", cluster.api().kubeconfig().display().to_string()),
        ];
        Self { home, variables: variables.into() }
    }

    pub fn set(&mut self, variable: &'static str, value: &str) {
        self.variables.insert(variable, value.into());
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.home.join(name)
    }

    /// Standard output, or on a failure both streams.
    pub fn try_run(&self, script: &str) -> Result<String, String> {
        let mut shell = Command::new("timeout");
        shell.arg(EMULATED_PATIENCE.as_secs().to_string()).args(["bash", "-euo", "pipefail", "-c", script]);
        outcome(shell.current_dir(&self.home).envs(&self.variables))
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        match self.try_run(script) {
            Ok(printed) => printed,
            Err(printed) => panic!("this failed:\n{script}\n{printed}"),
        }
    }

    /// What `kubectl get` finds in kube-system.
    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl -n kube-system get {what} -o json"))).unwrap()
    }

    /// Runs the commands under a heading of a page in docs/.
    #[track_caller]
    pub fn follow(&self, page: &str, heading: &str) -> String {
        self.run(&commands(page, heading).concat())
    }
}

/// The `sh` blocks between a heading and the next one.
#[track_caller]
pub fn commands(page: &str, heading: &str) -> Vec<String> {
    let text = fs::read_to_string(source(&format!("docs/{page}.md"))).unwrap();
    let section = text.split_once(&format!("# {heading}\n")).map_or("", |(_, rest)| rest);
    let section = section.split("\n##").next().unwrap();
    let blocks: Vec<_> = section.split("```sh\n").skip(1).map(|it| it.split("```").next().unwrap().into()).collect();
    assert!(!blocks.is_empty(), "docs/{page}.md has no commands under {heading:?}");
    blocks
}

/// A PATH with the lab's tools and `portolan`.
pub fn path() -> String {
    let programs = [tool("helm"), tool("kubectl"), Path::new(crate::project::BINARY).into()];
    let folders = programs.map(|program| format!("{}:", program.parent().unwrap().display()));
    folders.concat() + &env::var("PATH").unwrap()
}

pub fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let (printed, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    if output.status.success() { Ok(printed.into()) } else { Err(format!("{printed}{errors}({})", output.status)) }
}
