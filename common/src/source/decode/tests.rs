use std::net::IpAddr;

use crate::model::{Body, DnsEgress, Locality, Object, Protocol, Target, TrafficPolicy};
use crate::source::Manifest;

fn one(yaml: &str) -> Object {
    let mut objects = Manifest::parse(yaml, "node1").unwrap().objects;
    assert_eq!(objects.len(), 1);
    objects.remove(0)
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn a_bare_service_gets_the_defaults_of_an_api_server() {
    let object = one("{kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.5, ports: [{port: 80}], \
                      sessionAffinity: ClientIP}}");
    let Body::Service(spec) = object.body else { panic!("{object:?}") };
    assert_eq!(spec.key.to_string(), "default/web");
    assert_eq!((&*spec.ports[0].name, spec.ports[0].protocol, spec.ports[0].port), ("", Protocol::Tcp, 80));
    assert_eq!((spec.affinity, spec.internal_policy, &spec.exposure), (Some(10_800), TrafficPolicy::Cluster, &None));
    assert!(object.problems.is_empty());
}

#[test]
fn old_spellings_of_addresses_are_read_as_kubernetes_reads_them() {
    let object = one("{kind: Service, metadata: {name: web}, spec: {type: LoadBalancer, clusterIP: 010.096.0.010, \
                      externalIPs: ['::ffff:192.0.2.1'], loadBalancerSourceRanges: [' 192.0.02.9/24 ']}}");
    let Body::Service(spec) = object.body else { panic!("{object:?}") };
    let exposure = spec.exposure.as_ref().unwrap();
    assert_eq!(spec.cluster_ips(), [ip("10.96.0.10")]);
    assert_eq!(exposure.external_ips, [ip("192.0.2.1")]);
    assert_eq!(exposure.source_ranges, Some(vec!["192.0.2.0/24".parse().unwrap()]));
}

#[test]
fn a_bad_field_costs_only_that_field() {
    let object =
        one("{kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.5, internalTrafficPolicy: Near, \
                      ports: [{port: 1, protocol: \"QU\\nIC\"}, {port: 70000}, {port: 80}, {port: 80}]}}");
    let Body::Service(spec) = &object.body else { panic!("{object:?}") };
    assert_eq!(spec.ports.iter().map(|port| port.port).collect::<Vec<_>>(), [80]);
    assert_eq!(object.problems.len(), 4, "{:?}", object.problems);
    assert!(object.problems[0].contains(r#""QU\nIC""#));
}

#[test]
fn the_failover_annotation_needs_no_quotes_and_a_bad_one_is_named() {
    let read = |value: &str| {
        let object = one(&format!(
            "{{kind: Service, metadata: {{name: web, annotations: {{portolan/failover: {value}}}}}, \
             spec: {{clusterIP: 10.96.0.5}}}}"
        ));
        let Body::Service(spec) = &object.body else { panic!("{object:?}") };
        (spec.failover, object.problems.join(""))
    };
    assert_eq!(["'false'", "false"].map(read), [(false, String::new()), (false, String::new())]);
    assert_eq!(read("true"), (true, String::new()));
    assert_eq!(read("0"), (true, r#"the annotation portolan/failover: "0" is unknown, and is taken as true"#.into()));
}

#[test]
fn unreadable_source_ranges_admit_no_one() {
    let object = one("{kind: Service, metadata: {name: web}, spec: {type: LoadBalancer, clusterIP: 10.96.0.5, \
                      loadBalancerSourceRanges: [office]}}");
    let Body::Service(spec) = object.body else { panic!("{object:?}") };
    assert_eq!(spec.exposure.as_ref().unwrap().source_ranges, Some(vec![]));
}

#[test]
fn an_undecodable_object_is_reported_with_its_name_and_field() {
    let object = one("{kind: Service, metadata: {name: web, namespace: shop}, spec: {ports: [{port: http}]}}");
    assert_eq!((object.id.to_string(), object.body), ("Service shop/web".into(), Body::Unused));
    assert!(object.problems[0].contains("spec.ports[0].port: invalid type"), "{:?}", object.problems);
}

#[test]
fn endpoints_get_default_conditions_and_a_place() {
    let object = one("{kind: EndpointSlice, metadata: {name: s, labels: {kubernetes.io/service-name: web}}, \
                      addressType: IPv4, ports: [{port: 80}, {name: all}], endpoints: [ \
                      {addresses: [10.0.0.1, 10.0.0.2], nodeName: node1, hostname: a}, {addresses: []}, \
                      {addresses: [10.0.0.3], nodeName: node2, conditions: {ready: false}}, {addresses: ['fd00::1']}]}");
    let Body::Slice(slice) = &object.body else { panic!("{object:?}") };
    let [first, second] = &*slice.endpoints else { panic!("{slice:?}") };
    assert_eq!(slice.ports.len(), 1);
    assert_eq!(first.addresses().collect::<Vec<_>>(), [ip("10.0.0.1"), ip("10.0.0.2")]);
    assert_eq!((first.ready, first.node, first.hostname()), (true, Locality::Here, Some("a")));
    assert_eq!((second.ready, second.serving, second.node), (false, true, Locality::Elsewhere));
    assert_eq!(&*object.problems, ["address fd00::1 is left out: the slice is for IPv4"]);
}

#[test]
fn documents_and_lists_are_opened_and_other_kinds_passed_over() {
    let text = "kind: Namespace\nmetadata: {name: a}\n---\n---\n\
                kind: List\nitems: [{kind: Deployment}, {kind: Namespace, metadata: {name: b}}]\n---\n\
                kind: ServiceList\nitems: [{metadata: {name: c}, spec: {type: ExternalName, externalName: X.test.}}]\n---\n\
                {apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: d}}\n---\nno: kind\n";
    let manifest = Manifest::parse(text, "node1").unwrap();
    let names: Vec<_> = manifest.objects.iter().map(|object| object.id.to_string()).collect();
    assert_eq!(names, ["Namespace a", "Namespace b", "Service default/c"]);
    assert!(
        matches!(&manifest.objects[2].body, Body::Service(spec) if spec.target == Target::ExternalName("x.test".into()))
    );
    assert_eq!(manifest.strays, 1);
}

#[test]
fn a_misspelt_kind_is_named() {
    for (kind, cause) in
        [("SERVICE", "`Service`"), ("EndpointSlices", "`EndpointSlice`"), ("Ｓｅｒｖｉｃｅ", "no kind")]
    {
        let error = Manifest::parse(&format!("kind: {kind}"), "node1").unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn only_a_policy_that_names_pods_alone_confines_dns() {
    let confines = |egress: &str| {
        let text = format!(
            "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: p, namespace: shop}}, \
             spec: {{podSelector: {{}}, egress: [{egress}]}}}}"
        );
        let policy = Manifest::parse(&text, "node1").unwrap().network_policies.remove(0);
        assert_eq!(policy.name, "shop/p");
        assert!(!policy.dns_egress.contains(&DnsEgress::Pods(Some("default".into()))));
        policy.confines_dns_to_pods("kube-system", ip("10.96.0.10"))
    };
    let dns_pods = "{to: [{namespaceSelector: {}}], ports: [{protocol: UDP, port: 53}]}";
    assert!(confines(dns_pods));
    assert!(confines(&format!("{dns_pods}, {{to: [{{ipBlock: {{cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}}}]}}")));
    assert!(!confines(&format!("{dns_pods}, {{to: [{{ipBlock: {{cidr: 10.96.0.10/32}}}}]}}")));
    assert!(!confines("{ports: [{protocol: UDP, port: 53}]}"));
    assert!(!confines("{to: [{podSelector: {}}]}"));
    assert!(!confines("{to: [{namespaceSelector: {}}], ports: [{port: 443}]}"));
}
