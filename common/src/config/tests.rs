use super::*;

fn faults(text: &str) -> Vec<String> {
    Config::parse(text).unwrap_err().iter().map(Fault::to_string).collect()
}

#[test]
fn an_empty_file_or_key_gives_the_defaults() {
    for text in ["", "# nothing\n", "---\n", "{}", "proxy:\ndns:\n  port:\n"] {
        assert_eq!(Config::parse(text), Ok(Config::default()), "{text:?}");
    }
}

#[test]
fn yaml_and_json_read_alike() {
    let yaml = Config::parse("proxy:\r\n  mode: off\r\n  clusterCIDRs: [10.244.0.0/16]\r\n").unwrap();
    let json = Config::parse("{\n\t\"proxy\": {\"mode\": \"off\", \"clusterCIDRs\": [\"10.244.0.0/16\"]}\n}").unwrap();
    assert_eq!(yaml, json);
    assert_eq!((yaml.proxy.mode, yaml.proxy.cluster_cidrs), (Mode::Off, vec!["10.244.0.0/16".parse().unwrap()]));
}

#[test]
fn any_number_of_lines_may_be_commented_out() {
    let lines = ["dns:\n", "  upstreams:\n", "  - 192.0.2.1\n", ""];
    let commented = lines.join(&"  # - 192.0.2.2\n".repeat(500));
    assert_eq!(Config::parse(&commented).unwrap(), Config::parse(&lines.concat()).unwrap());
}

#[test]
fn the_defaults_survive_being_written_and_read() {
    assert_eq!(Config::parse(&serde_json::to_string(&Config::default()).unwrap()), Ok(Config::default()));
}

#[test]
fn every_misspelling_is_named_with_its_line_and_the_nearest_spelling() {
    let found = faults("kind: Config\nproxy:\n  mode: nftabels\n  clusterCidr: [10.0.0.0/8]\nlgo: {}\n");
    assert_eq!(found.len(), 3, "{found:?}");
    assert!(found[0].starts_with("line 3: proxy.mode: unknown value \"nftabels\". Did you mean `nftables`?"));
    assert!(
        found[1].starts_with("line 4: proxy.clusterCidr: unknown key \"clusterCidr\". Did you mean `clusterCIDRs`?")
    );
    assert!(found[2].starts_with("line 5: lgo: unknown key \"lgo\". Did you mean `log`?"), "{found:?}");
}

#[test]
fn a_wrong_value_is_named_with_its_line() {
    for (text, expected) in [
        ("proxy:\n  clusterCIDRs:\n  - 10.0.0.0/8\n  - 10.1/16\n", "line 4: proxy.clusterCIDRs[1]: "),
        ("proxy:\n  clusterCIDRs: 10.0.0.0/8\n", "line 2: proxy.clusterCIDRs: expected a list, such as [a, b], and"),
        (
            "dns: {allow: [10.0.0.0/33]}",
            "line 1: dns.allow[0]: the prefix length of \"10.0.0.0/33\" must be from 0 to 32",
        ),
        ("proxy: {clusterCIDRs: ['fd00::/129']}", "line 1: proxy.clusterCIDRs[0]: the prefix length of \"fd00::/129\""),
        ("proxy: {ipvs: {excludeCIDRs: [10.0.0.0/x]}}", "line 1: proxy.ipvs.excludeCIDRs[0]: the prefix length of"),
        ("dns: {hosts: {a.test: [10.0.0.1/33]}}", "line 1: dns.hosts.a.test[0]: invalid IP address syntax"),
        ("ipvs: {}\nkind: KubeProxyConfiguration\n", "line 2: these are kube-proxy's settings: convert them with"),
        ("proxy:\n  masqueradeAll: yes\n", "line 2: proxy.masqueradeAll: expected true or false, and found \"yes\""),
        ("dns: {port: '53'}", "line 1: dns.port: expected a whole number from 0 to 65535, and found \"53\": remove"),
        ("proxy:\n\n  masqueradeBit: 32\n", "line 3: proxy.masqueradeBit: a packet mark has bits 0 to 31"),
        ("proxy:\n  conntrack: {udpTimeout: 30}\n", "line 2: proxy.conntrack.udpTimeout: 30 is not a length of time"),
        ("proxy:\n  detectLocal: {mode: BridgeInterface}\n", "line 2: proxy.detectLocal.bridgeInterface: this mode"),
        ("apiServers: [192.0.2.1]\n", "line 1: apiServers[0]: \"192.0.2.1\" is not a URL"),
        ("proxy: {}\nproxy: {}\n", "line 2: duplicate"),
        ("kind: Config\n---\nkind: Config\n", "line 3: a second YAML document"),
        ("proxy: [\n", "line "),
        ("\n```yaml\nkind: Config\n```\n", "line 2: a Markdown code fence"),
        ("dns: {clusterDomain: caf\u{fffd}.test}", "line 1: dns.clusterDomain: "),
    ] {
        let found = faults(text);
        assert!(found.len() == 1 && found[0].starts_with(expected), "{text:?} gave {found:?}");
    }
}
