//! The Services that a cluster imports from its cluster set (the multicluster Services API).

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{Service, ServiceKey, ServiceSpec, Slice};

/// Each ServiceImport as a Service, with the slices of all clusters that export it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clusterset {
    services: HashMap<Box<[u8]>, Arc<Service>>,
    namespaces: HashSet<Box<[u8]>>,
}

impl Clusterset {
    pub fn new<'a>(
        imports: impl IntoIterator<Item = &'a Arc<ServiceSpec>>,
        slices: impl IntoIterator<Item = &'a Arc<Slice>>,
    ) -> Self {
        let bare =
            |spec: &Arc<ServiceSpec>| Service { spec: spec.clone(), slices: Default::default(), from_endpoints: false };
        let mut services: HashMap<_, _> = imports.into_iter().map(|spec| (&spec.key, bare(spec))).collect();
        for slice in slices {
            services.get_mut(&slice.service).into_iter().for_each(|service| service.slices.push(slice.clone()));
        }
        Self {
            namespaces: services.keys().map(|key| key.namespace().as_bytes().into()).collect(),
            services: services.into_iter().map(|(key, service)| (key.as_bytes().into(), Arc::new(service))).collect(),
        }
    }

    /// Looks a Service up by the lower-case labels of a query, without allocating.
    pub fn service_named(&self, namespace: &[u8], name: &[u8]) -> Option<&Arc<Service>> {
        ServiceKey::with_bytes(namespace, name, |key| self.services.get(key))?
    }

    pub fn has_namespace(&self, name: &[u8]) -> bool {
        self.namespaces.contains(name)
    }
}
