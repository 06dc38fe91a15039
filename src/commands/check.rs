//! `portolan check`.

use std::fmt::{self, Write};
use std::time::Duration;

use anyhow::{Context, ensure};
use portolan_common::config::{Config, Difference, NodeConfig};
use portolan_common::model::Labels;
use portolan_common::source::UserApi;
use portolan_import::{Checked, Input};
use serde::Serialize;
use serde_json::Value;

use super::{config, output};
use crate::admin::report::listed;
use crate::cli::Check;
use crate::process;

const NODE_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    file: String,
    configurations: Vec<Configuration>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Configuration {
    config_map: Option<String>,
    faults: Vec<String>,
    /// With `--node` or `--labels`.
    node: Option<ForNode>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ForNode {
    overrides: Vec<String>,
    /// As `status` will show it, once the node has restarted if it must.
    hash: String,
    /// Those that the overrides change.
    overridden_keys: Vec<String>,
    /// Those that are not at their defaults, or are overridden.
    settings: Value,
}

pub fn main(arguments: &Check) -> anyhow::Result<()> {
    let (input, labels) = (Input::read(&arguments.file)?, labels(arguments)?);
    let file = input.place().to_string();
    let configuration = |Checked { config_map, config, faults }| {
        let mut faults: Vec<_> = faults.iter().map(ToString::to_string).collect();
        let node = config.zip(labels.as_ref()).and_then(|(config, labels)| {
            let together = |found: Vec<_>| faults.extend(found.iter().map(|fault| format!("{file}: {fault}")));
            config.for_node(labels).map(|own| for_node(config, own)).map_err(together).ok()
        });
        Configuration { config_map, faults, node }
    };
    let configurations = portolan_import::check(&input)?.into_iter().map(configuration).collect();
    let report = Report { file, configurations };
    output::report(&report, arguments.output, as_text)?;
    let faults: Vec<_> = report.configurations.into_iter().flat_map(|it| it.faults).collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn labels(Check { labels, node, kubeconfig, context, .. }: &Check) -> anyhow::Result<Option<Labels>> {
    let Some(node) = node else { return Ok(labels.clone()) };
    let read = async { UserApi::new(kubeconfig.as_deref(), context.as_deref()).await?.node_labels(node).await };
    let read = process::block_on(async { anyhow::Ok(tokio::time::timeout(NODE_DEADLINE, read).await??) })?;
    read.map(Some).with_context(|| format!("cannot read the labels of the node {node:?}"))
}

fn for_node(shared: Config, NodeConfig { config, overrides }: NodeConfig) -> ForNode {
    let overridden = config.differences_from(&Config { node_overrides: Vec::new(), ..shared });
    let settings = Difference::new_values(config.differences_from(&Config::default()).iter().chain(&overridden));
    ForNode {
        overrides,
        hash: config.hash(),
        overridden_keys: overridden.into_iter().map(|it| it.key).collect(),
        settings,
    }
}

fn as_text(f: &mut String, Report { file, configurations }: &Report) -> fmt::Result {
    for Configuration { config_map, node, .. } in configurations.iter().filter(|it| it.faults.is_empty()) {
        let within = config_map.as_ref().map(|name| format!(" in the ConfigMap {}", name.escape_debug()));
        writeln!(f, "{file}: no fault found{}", within.unwrap_or_default())?;
        let Some(ForNode { overrides, hash, overridden_keys, settings }) = node else { continue };
        writeln!(
            f,
            "# That node gets the settings {hash}. Overrides: {}. Keys at their defaults are left out.",
            listed(overrides)
        )?;
        config::as_yaml(f, settings, &|key| overridden_keys.iter().any(|it| it == key).then(|| "overridden".into()))?;
    }
    Ok(())
}
