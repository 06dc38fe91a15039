//! The UDP thread allocates nothing for the queries that pods ask all day.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use hickory_proto::op::{Edns, ResponseCode};
use hickory_proto::rr::RecordType;
use hickory_proto::rr::rdata::opt::EdnsOption;
use portolan_common::cache::{SharedView, View};
use portolan_common::model::Watched;
use portolan_common::source::Manifest;
use serde_json::json;

use crate::cache::negative_answer;
use crate::fixture::{Fixture, WEB, own_pod, query, receive};
use crate::upstream::{Upstream, answer};

/// Other tests run servers too. This one's threads are told apart by a timer slack that they inherit from it.
const MARK: libc::c_int = 50_053;

static WATCHING: AtomicBool = AtomicBool::new(false);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn is_watched() -> bool {
    let mut name = [0u8; 16];
    WATCHING.load(Relaxed)
        // SAFETY: the first call takes no argument, and the second writes at most 16 bytes.
        && unsafe { libc::prctl(libc::PR_GET_TIMERSLACK) == MARK && libc::prctl(libc::PR_GET_NAME, &raw mut name) == 0 }
        && name.starts_with(b"dns-udp")
}

// SAFETY: it only counts, and leaves all the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(is_watched().into(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The usual cluster, in which the headless Service `big` has this many endpoints.
fn cluster_with_big(endpoints: u16) -> View {
    let endpoint =
        |n: u16| json!({"addresses": [format!("10.245.{}.{}", n >> 8, n & 255)], "hostname": format!("big-{n}")});
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"namespace": "shop", "name": "big", "labels": {"kubernetes.io/service-name": "big"}},
        "addressType": "IPv4",
        "ports": [{"name": "peer", "port": 1}],
        "endpoints": Vec::from_iter((0..endpoints).map(endpoint)),
    });
    let yaml = format!("{}---\n{slice}", include_str!("../answers/cluster.yaml"));
    Manifest::parse(&yaml, "node1").unwrap().objects.into_iter().collect()
}

#[test]
fn usual_and_negative_answers_cache_hits_and_searches_allocate_nothing() {
    let is_found = |query: &hickory_proto::op::Message| query.queries[0].name.num_labels() == 2;
    let upstream = Upstream::start(move |query| {
        let mut negative = negative_answer(query);
        if is_found(query) {
            negative.metadata.response_code = ResponseCode::NoError;
        }
        let has_records = is_found(query) && query.queries[0].query_type == RecordType::A;
        vec![if has_records { answer(query, 1..4, 60) } else { negative }]
    });
    // SAFETY: this takes a number, and touches no memory.
    unsafe { libc::prctl(libc::PR_SET_TIMERSLACK, MARK as libc::c_ulong) };
    let settings = json!({"upstreams": [upstream.address], "autopath": true, "nodeSearch": ["corp.test"]});
    let dns = Fixture::with_view(settings, SharedView::new(cluster_with_big(5000)));
    dns.server.set_pods(Watched::current([own_pod().into()].into_iter().collect()));
    let ask_all = || {
        // Whatever gathers or sorts the endpoints of a large Service for each query needs memory for that.
        for front in ["big", "_peer._tcp.big", "big-4711.big"] {
            for kind in [RecordType::A, RecordType::SRV] {
                let mut query = query(&format!("{front}.shop.svc.cluster.local"));
                query.queries[0].query_type = kind;
                let is_port = front.starts_with('_') && kind == RecordType::A;
                assert_eq!(receive(&dns.send(&query)).answers.is_empty(), is_port);
            }
        }
        assert_eq!(dns.ask("a.test.shop.svc.cluster.local").answers.len(), 4);
        let below = ["zoo", "zoo-0.zoo", "10-244-1-3.zoo", "alias", "db", "x", "web.shop"];
        let below = below.map(|front| format!("{front}.shop.svc.cluster.local"));
        for name in
            [WEB, "a.test", "web.shop.svc.cluster.local.corp.test"].into_iter().chain(below.iter().map(|name| &**name))
        {
            let mut query = query(name);
            receive(&dns.send(&query));
            query.edns.insert(Edns::new()).options_mut().insert(EdnsOption::Unknown(10, vec![7; 8]));
            receive(&dns.send(&query));
        }
    };
    ask_all();
    WATCHING.store(true, Relaxed);
    ask_all();
    assert_eq!(ALLOCATIONS.load(Relaxed), 0);
    dns.ask("uncached.test");
    assert!(ALLOCATIONS.load(Relaxed) > 0, "a miss does allocate, so the counting works");
}
