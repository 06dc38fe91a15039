//! A rewrite keeps to the names of its block.

use portolan_common::config::{Config, Domain, Rewrite};
use portolan_import::Fate;
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use regex::Regex;

use crate::{corefile, plugin, says};

/// As docs/dns.md describes `dns.rewrites`. The names have no final dot.
fn rewritten(rules: &[Rewrite], name: &str) -> String {
    let apply = |rule: &Rewrite| match (&rule.name, &rule.suffix, &rule.regex) {
        (Some(own), ..) => (own.as_str() == name).then(|| rule.to.clone()),
        (_, Some(suffix), _) => {
            let front = name.strip_suffix(suffix.as_str()).filter(|front| front.is_empty() || front.ends_with('.'));
            front.map(|front| format!("{front}{}", rule.to))
        }
        (.., None) => {
            let (from, dotted) = (rule.substring.as_ref()?, format!("{name}."));
            dotted.contains(from).then(|| dotted.replace(from, &rule.to))
        }
        (.., pattern) => {
            let (pattern, dotted) = (pattern.as_ref()?.regex(), format!("{name}."));
            let groups = pattern.captures(name).or_else(|| pattern.captures(&dotted))?;
            rule.expand(|number| Some(groups.get(number).map_or("", |group| group.as_str())))
        }
    };
    let is_within = |zone: &Domain| name == zone.as_str() || name.ends_with(&format!(".{zone}"));
    rules
        .iter()
        .filter(|rule| rule.zone.as_ref().is_none_or(is_within))
        .find_map(apply)
        .unwrap_or(name.into())
        .trim_end_matches('.')
        .into()
}

/// The rule is on the second line.
fn in_block(zones: &str, rule: &str) -> String {
    format!("{zones} {{\n rewrite name {rule}\n forward . 192.0.2.1\n}}\n")
}

fn rules(text: &str) -> Vec<Rewrite> {
    Config::parse(&corefile(text).unwrap().yaml).unwrap().dns.rewrites
}

#[test]
fn a_pattern_in_a_zones_block_catches_no_other_name() {
    for (rule, inside, result, outside) in [
        (r"regex (.+)\.(.+)\.test {1}.{2}.new", "x.acme.test", "x.acme.new", "x.other.test"),
        (r"regex (.*)\.acme\.test {1}.new", "x.acme.test", "x.new", "x.acme.test.shop.svc.cluster.local"),
        (r"regex ^(.*)\.(acme|other)\.test\.$ {1}.{2}.new", "x.acme.test", "x.acme.new", "x.other.test"),
        (r"regex (?i)^WWW-(.*) {1}", "www-x.acme.test", "x.acme.test", "www-x.other.test"),
        ("suffix .test .new", "acme.test", "acme.new", "other.test"),
        ("prefix old new", "old.acme.test", "new.acme.test", "old.other.test"),
        (r"regex (.+)\.(.+)\.(.+)\. {1}.{2}.new", "x.acme.test", "x.acme.new", "x.other.test"),
        ("substring old new", "old.x.old.acme.test", "new.x.new.acme.test", "x.old.other.test"),
    ] {
        let rules = rules(&in_block("acme.test", rule));
        assert_eq!([rewritten(&rules, inside), rewritten(&rules, outside)], [result, outside], "{rule}: {rules:?}");
    }
}

#[test]
fn an_outer_blocks_pattern_leaves_the_names_of_an_inner_block_alone() {
    let text = in_block(".", "suffix .test .new") + &in_block("acme.test", "a.acme.test b.acme.test");
    let results = ["x.other.test", "x.acme.test", "a.acme.test"].map(|name| rewritten(&rules(&text), name));
    assert_eq!(results, ["x.other.new", "x.acme.test", "b.acme.test"]);
}

#[test]
fn a_pattern_that_never_matched_does_not_start_to() {
    for pattern in [r"^(.*)\.test$", r"^(.*)\.(test|example)$", r"^(\w+)$", r"(.*)\.Test"] {
        let imported = plugin(&format!("rewrite name regex {pattern} {{1}}.new"));
        assert!(imported.config.dns.rewrites.is_empty() && says(&imported, Fate::Lost, "never matched"), "{pattern}");
    }
}

#[test]
fn a_rule_that_gave_no_valid_name_is_noted() {
    for (rule, is_noted) in [
        (r"^old\.(.*) new.{1}", true),
        (r"^(.*)\.old\.(test\.)$ {1}.{2}.", true),
        (r"^old\.(.*)\.$ new.{1}", false),
        (r"^(.*)\.old\.(test) {1}.{2}", false),
        (r"^old\.(.*) new.{1}test", false),
    ] {
        let imported = plugin(&format!("rewrite name regex {rule} answer auto"));
        assert_eq!(says(&imported, Fate::Changed, "two dots in a row"), is_noted, "{rule}");
    }
}

/// A name in the zone gets what a search for the pattern gives. Others never change.
#[test]
fn any_pattern_gives_the_same_names_in_its_zone_and_no_others() {
    let parts = [
        "(.*)",
        "(.+)",
        "(.+?)",
        r"(\w+)",
        "([^.]+)",
        "(a|b)",
        r"((?:a\.)+)",
        r"\.",
        r"\.",
        r"\.",
        ".",
        "a",
        "b",
        r"\.b",
        r"\.a\.b",
        r"\.?",
    ];
    let patterns = (
        prop::sample::select(vec!["", "^"]),
        prop::collection::vec(prop::sample::select(parts.to_vec()), 1..5),
        prop::sample::select(vec!["", r"\.$", r"\.$", r"\.b\.$"]),
        prop::sample::select(vec!["b", "a.b", "a.a.b"]),
    );
    let mut names = vec![String::new()];
    for index in 0..(1 + 3 + 9 + 27) {
        names.extend(["a", "b", "ab"].map(|label| format!("{label}.{}", names[index])));
    }
    let compared = std::cell::Cell::new(0);
    let check = |(start, parts, end, zone): (&str, Vec<&str>, &str, &str)| {
        let search = Regex::new(&format!("{start}{}{end}", parts.concat())).unwrap();
        let to: String = (1..search.captures_len()).map(|number| format!("x{{{number}}}")).collect::<String>() + "x";
        let imported = corefile(&in_block(zone, &format!("regex {search} {to}"))).unwrap();
        for dotted in &names[1..] {
            let name = dotted.trim_end_matches('.');
            let ours = rewritten(&imported.config.dns.rewrites, name);
            let is_inside = name == zone || name.ends_with(&format!(".{zone}"));
            match search.captures(dotted).filter(|_| is_inside) {
                None => prop_assert_eq!(ours, name, "{} in {}", search, zone),
                Some(groups) => {
                    let texts = groups.iter().skip(1).map(|group| format!("x{}", group.map_or("", |it| it.as_str())));
                    prop_assert_eq!(ours, texts.collect::<String>() + "x", "{} in {}: {}", search, zone, name);
                    compared.update(|count| count + 1);
                }
            }
        }
        Ok(())
    };
    let config = ProptestConfig { cases: 600, failure_persistence: None, ..ProptestConfig::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha)).run(&patterns, check).unwrap();
    assert!(compared.get() > 500, "only {} matches were compared", compared.get());
}
