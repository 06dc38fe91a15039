use super::Manifest;

fn names(text: &str) -> Vec<String> {
    Manifest::parse(text, "node1").unwrap().objects.iter().map(|object| object.id.name.to_string()).collect()
}

fn refusal(text: &str) -> String {
    Manifest::parse(text, "node1").unwrap_err().to_string()
}

#[test]
fn json_is_read_with_any_spacing_order_and_escapes() {
    let text = r#" [ 1 , -2.5e3,"],[" , null , true,[ ] ,[{"metadata": {"name": "a"}, "\u006bind": "Namespace"}] , 3]
        {"items": [ {"metadata": {"name": "x", "name": "b"}}
        ], "kind": "Pod", "kind": "NamespaceList"}{"kind": 7} {"kind": "ServiceList", "items": null}"#;
    assert_eq!(names(text), ["a", "b"]);
    assert_eq!(Manifest::parse(text, "node1").unwrap().strays, 6);
}

#[test]
fn yaml_keys_and_scalars_of_any_type_pass() {
    let text = "kind: Namespace\n80: [1.5, -1, ~, {}, [], \"a,\", '\"']\ntrue: no\nmetadata: {<<: {name: a}}\n";
    assert_eq!(names(text), ["a"]);
}

#[test]
fn any_number_of_lines_may_be_commented_out() {
    let lines = ["kind: NamespaceList\n", "items:\n", "- metadata:\n", "    name: a\n"];
    assert_eq!(names(&lines.join(&"# - metadata: {name: b}\n".repeat(500))), ["a"]);
}

#[test]
fn many_objects_may_share_one_anchor() {
    let service = |number| format!("- {{metadata: {{name: s{number}}}, spec: *spec}}\n");
    let services: String = (0..500).map(service).collect();
    assert_eq!(names(&format!("kind: ServiceList\nspec: &spec {{clusterIP: None}}\nitems:\n{services}")).len(), 500);
}

#[test]
fn each_object_of_a_large_file_may_have_an_anchor_and_a_merge() {
    let service = |number| {
        format!(
            "---\napiVersion: v1\nkind: Service\nmetadata:\n  name: s{number}\n  \
             labels: &labels {{a: one, b: two, c: three, d: four, e: five, f: six}}\n\
             spec:\n  clusterIP: None\n  selector: {{<<: *labels}}\n"
        )
    };
    assert_eq!(names(&(0..20_000).map(service).collect::<String>()).len(), 20_000);
}

#[test]
fn the_tersest_useful_objects_are_within_the_limits_of_a_file_of_any_size() {
    let service = r#"{"metadata":{"name":"a"},"spec":{"clusterIP":"10.0.0.1","ports":[{"port":80}]}},"#;
    let endpoints = format!(r#"{{"subsets":[{{"addresses":[{}{{}}]}}]}},"#, r#"{"ip":"10.0.0.1"},"#.repeat(1000));
    for (kind, item, count) in [("Service", service, 60_000), ("Endpoints", &endpoints, 300)] {
        assert_eq!(names(&format!(r#"{{"kind":"{kind}List","items":[{}null]}}"#, item.repeat(count))).len(), count);
    }
}

#[test]
fn each_limit_is_named_and_holds_only_for_what_is_used() {
    let wide = |kind| format!(r#"{{"kind": "{kind}", "spec": {{"ports": [{}0]}}}}"#, "0,".repeat(250_000));
    for kind in ["Service", "NetworkPolicy"] {
        assert_eq!(refusal(&wide(kind)), format!("one {kind} has more than the limit of 250000 values: split it"));
        let list = |item: &str, count| format!(r#"{{"kind": "{kind}List", "items": [{}null]}}"#, item.repeat(count));
        let dense = format!(r#"{{"spec": {{"other": [{}0]}}}},"#, "0,".repeat(200_000));
        assert!(refusal(&list(&dense, 5)).starts_with("it has more values than the limit for a file of its size"));
        assert!(refusal(&list("{},", 22_000)).starts_with("it has more objects than the limit for a file of its size"));
    }
    assert!(names(&wide("Pod")).is_empty());
    let note = r#",\""#.repeat(600_000);
    assert_eq!(names(&format!(r#"{{"kind": "Namespace", "metadata": {{"name": "a", "note": "{note}"}}}}"#)), ["a"]);
    assert_eq!(refusal(&["[", "]"].map(|it| it.repeat(100_000)).concat()), "its lists are nested more than 16 deep");
}

#[test]
fn yaml_that_the_parser_would_hold_whole_is_refused_even_if_it_is_cut_short() {
    let many = "1,".repeat(10_000);
    let keys: String = (0..100_000).map(|number| format!("k{number}: 1\n")).collect();
    for (text, cause) in [
        (format!("<<: {{a: [{}", many.repeat(5)), "line 1: `<<` merges more than the limit of 50000 values"),
        (format!("a: &a {{b: [{many}]}}\n<<: [*a, *a, *a, *a, *a]"), "line 2: `<<` merges more than the limit"),
        (format!("a: 1\n? [{many}"), "line 2: a list or a map is used as a key"),
        (format!("{keys}last: 1"), "line 100001: a map has more than the limit of 100000 keys"),
        (format!("a: &a [{}]", many.repeat(30)), "line 1: its anchors (`&name`) hold too much"),
    ] {
        assert!(refusal(&text).starts_with(cause), "{}", refusal(&text));
    }
    // A map that has ended holds nothing.
    assert!(names(&format!("- &a {{b: [{many}]}}\n{}", "- {<<: *a}\n".repeat(6))).is_empty());
}
