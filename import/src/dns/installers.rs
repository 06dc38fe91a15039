//! The installers that keep CoreDNS's ConfigMap and Service under a name of their own.

use crate::draft::Draft;
use crate::input::Key;
use crate::note::Setting;

/// The installer, and the namespace and name of both objects.
const INSTALLERS: [(&str, &str, &str); 2] =
    [("RKE2", "kube-system", "rke2-coredns-rke2-coredns"), ("OpenShift", "openshift-dns", "dns-default")];

/// For one who asked the cluster for the usual ConfigMap, and got nothing.
pub fn where_to_look() -> String {
    let others = INSTALLERS.map(|(installer, namespace, name)| format!("{namespace}/{name} on {installer}"));
    format!(
        "kube-dns's ConfigMap is kube-system/kube-dns. CoreDNS's is usually kube-system/coredns. It is {}",
        others.join(", and ")
    )
}

/// Says which Service belongs to a Corefile, where its name is not the usual one.
pub fn note_service(corefile: &Key, draft: &mut Draft) {
    for (installer, namespace, name) in INSTALLERS.into_iter().filter(|(_, _, name)| corefile.map == *name) {
        let setting = Setting { place: corefile.text.whole(), text: "dns.service".into() };
        draft.unneeded(
            &setting,
            format!("{installer}'s DNS Service is {namespace}/{name}, which Portolan finds by itself"),
        );
    }
}
