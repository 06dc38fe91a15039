//! `portolan config`. What it prints is itself a configuration.

use std::fmt::{self, Write};

use portolan_common::config::{Config, is_section};
use serde_json::Value;

use super::fleet::Daemons;
use super::output::{self, one_line};
use crate::admin::Request;
use crate::admin::report::{ConfigReport, listed};
use crate::cli::Query;

/// A list or a map that is longer than this gets a line for each item.
const MAX_INLINE: usize = 50;

pub fn main(query: &Query) -> anyhow::Result<()> {
    output::report(&Daemons::find(query, None)?.one()?.ask(&Request::Config, &["config"])?, query.output, as_text)
}

fn as_text(f: &mut String, report: &ConfigReport) -> fmt::Result {
    let ConfigReport { node, file, hash, overrides, fault, waiting_for_restart, settings } = report;
    let file = file.as_ref().map_or("no file".into(), |file| one_line(&file.display().to_string()));
    writeln!(f, "# The settings in force on {}: {hash}, from {file}", node.escape_debug())?;
    overrides.first().iter().try_for_each(|_| writeln!(f, "# With the overrides: {}", listed(overrides)))?;
    fault
        .iter()
        .try_for_each(|fault| writeln!(f, "# These are the last good ones, because of: {}", one_line(fault)))?;
    let waiting = || waiting_for_restart.iter();
    waiting()
        .next()
        .iter()
        .try_for_each(|_| writeln!(f, "# Waiting for a restart: {}", listed(waiting().map(|it| &it.key))))?;
    as_yaml(f, settings, &|key| Some(format!("after a restart: {}", waiting().find(|it| it.key == key)?.in_file)))
}

/// `comment` is given each key, such as `dns.ttl`.
pub fn as_yaml(f: &mut String, settings: &Value, comment: &dyn Fn(&str) -> Option<String>) -> fmt::Result {
    section(f, settings, &Config::default().to_value(), "", comment)
}

/// The `defaults` tell sections from maps. Each value is written as JSON, which is YAML too.
fn section(
    f: &mut String,
    keys: &Value,
    defaults: &Value,
    path: &str,
    comment: &dyn Fn(&str) -> Option<String>,
) -> fmt::Result {
    let margin = "  ".repeat(path.matches('.').count());
    for (name, value) in keys.as_object().into_iter().flatten() {
        if is_section(&defaults[name]) {
            writeln!(f, "{margin}{name}:")?;
            section(f, value, &defaults[name], &format!("{path}{name}."), comment)?;
            continue;
        }
        let comment = comment(&format!("{path}{name}")).map(|text| format!("  # {text}")).unwrap_or_default();
        let items: Vec<_> = match value {
            _ if value.to_string().len() <= MAX_INLINE => Vec::new(),
            Value::Array(items) => items.iter().map(|item| format!("- {item}")).collect(),
            Value::Object(items) => {
                items.iter().map(|(key, item)| format!("{}: {item}", Value::from(&**key))).collect()
            }
            _ => Vec::new(),
        };
        let inline = if items.is_empty() { format!(" {value}") } else { String::new() };
        writeln!(f, "{margin}{name}:{inline}{comment}")?;
        items.iter().try_for_each(|item| writeln!(f, "{margin}  {item}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_printed_reads_back_as_the_same_settings() {
        let config = Config::parse(
            "{proxy: {mode: off}, dns: {hosts: {a.test: [192.0.2.1, 192.0.2.2], b.test: ['2001:db8::1'], c.test: [192.0.2.3]},
              rewrites: [{regex: '^(.*)\\.old\\.test$', to: '{1}.new.test'}], records: [{name: t.test, type: TXT, value: 'a # b'}]}}",
        );
        let (config, mut text) = (config.unwrap(), String::new());
        as_yaml(&mut text, &config.to_value(), &|key| (key == "dns.hosts").then(|| "marked".into())).unwrap();
        assert!(text.contains("\n  hosts:  # marked\n    \"a.test\": [") && text.contains("\n  port: 53\n"), "{text}");
        assert_eq!(Config::parse(&text), Ok(config));
    }
}
