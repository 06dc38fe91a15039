//! What is worked out from a Service when a query first needs it, and kept until the Service changes.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::RwLock;
use portolan_common::model::{Service, ServiceKey};

pub struct PerService<T> {
    build: fn(&Service) -> T,
    known: RwLock<HashMap<ServiceKey, Built<T>>>,
}

struct Built<T> {
    /// A record never changes, so the same allocation means the same Service.
    source: Weak<Service>,
    value: Arc<T>,
}

impl<T> PerService<T> {
    pub fn new(build: fn(&Service) -> T) -> Self {
        Self { build, known: RwLock::default() }
    }

    pub fn of(&self, service: &Arc<Service>) -> Arc<T> {
        if let Some(Built { source, value }) = self.known.read().get(&service.spec.key)
            && source.as_ptr() == Arc::as_ptr(service)
        {
            return value.clone();
        }
        // Built outside the lock, so that no other thread waits for it.
        let value = Arc::new((self.build)(service));
        let mut known = self.known.write();
        // The table grows only once it has lost the Services that are gone.
        if known.len() == known.capacity() {
            known.retain(|_, built| built.source.strong_count() > 0);
            let alive = known.len();
            known.reserve(alive);
        }
        known.insert(service.spec.key.clone(), Built { source: Arc::downgrade(service), value: value.clone() });
        value
    }
}

#[cfg(test)]
mod tests {
    use portolan_common::cache::View;
    use portolan_common::source::Manifest;

    use super::*;

    fn service(name: &str) -> Arc<Service> {
        let yaml = format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{clusterIP: None}}}}");
        let view: View = Manifest::parse(&yaml, "node1").unwrap().objects.into_iter().collect();
        view.services().next().unwrap().clone()
    }

    #[test]
    fn a_value_lasts_as_long_as_its_service() {
        let (values, web) = (PerService::new(|_| ()), service("web"));
        let first = values.of(&web);
        (0..200).for_each(|number| drop(values.of(&service(&format!("brief{number}")))));
        assert!(values.known.read().len() < 10);
        assert!(Arc::ptr_eq(&first, &values.of(&web)));
        assert!(!Arc::ptr_eq(&first, &values.of(&service("web"))));
    }
}
