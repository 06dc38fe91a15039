//! Turns watch events into a view, and says which Services each of them changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::dns_service::USUAL_NAMES;
use super::sliceless::Sliceless;
use super::{Checkpoint, Request, SAVED_KINDS, View};
use crate::model::{Body, Kind, Object, ObjectRef, Service, ServiceKey, ServiceSpec, Slice, Target};

/// How many faults of objects the log names for one change. A first list may have thousands.
const FAULTS_LOGGED: usize = 10;

#[derive(Clone, Debug)]
pub enum Event {
    Apply(Object),
    Delete(ObjectRef),
    /// A list begins, and any unfinished list of that kind is dropped.
    ListStarted(Kind),
    /// One page. It has no effect until its list is finished.
    Listed(Vec<Object>),
    /// The list replaces everything of its kind, in one step.
    ListFinished(Kind),
    /// Answers [`Request::WatchEndpoints`]: the Endpoints of this Service, if it has any that we may read, are in.
    EndpointsRead(ServiceKey),
    /// The Endpoints of the whole cluster are no longer watched, only those of these Services.
    EndpointsNarrowed(Vec<ServiceKey>),
    /// When the change began that the next event reports. It is for metrics alone.
    Triggered(std::time::SystemTime),
    /// The events up to here give the objects of this kind as they were at this resource version.
    Reached(Kind, u64),
}

/// What a run of events did to the view.
#[derive(Debug, Default)]
pub struct Changes {
    /// Each Service whose record differs, with the record that it had.
    pub services: Vec<(ServiceKey, Option<Arc<Service>>)>,
}

#[derive(Default)]
pub struct Index {
    objects: HashMap<ObjectRef, Body>,
    problems: BTreeMap<ObjectRef, Box<[String]>>,
    /// Those found since the last commit.
    new_problems: usize,
    lists: HashMap<Kind, Vec<Object>>,
    listed: HashSet<Kind>,
    versions: HashMap<Kind, u64>,
    sliceless: Sliceless,
    /// Services that differ from their record in the view, and slices whose Service is missing.
    parts: HashMap<ServiceKey, Parts>,
    dirty: HashSet<ServiceKey>,
    changed: bool,
    view: View,
}

#[derive(Default)]
struct Parts {
    spec: Option<Arc<ServiceSpec>>,
    slices: SmallVec<[Arc<Slice>; 2]>,
}

impl Index {
    /// The view as of the last [`Self::commit`].
    pub fn view(&self) -> &View {
        &self.view
    }

    /// The kinds whose first list has not finished.
    pub fn unlisted(&self) -> impl Iterator<Item = Kind> {
        Kind::REQUIRED.into_iter().filter(|kind| !self.listed.contains(kind))
    }

    /// The objects that are not served in full, and why.
    pub fn problems(&self) -> impl Iterator<Item = (&ObjectRef, &[String])> {
        self.problems.iter().map(|(id, problems)| (id, &**problems))
    }

    pub fn body(&self, id: &ObjectRef) -> Option<&Body> {
        self.objects.get(id)
    }

    /// A Service as its list gave it, which is known before the view is synced.
    pub fn spec(&self, key: &ServiceKey) -> Option<&Arc<ServiceSpec>> {
        match self.parts.get(key) {
            Some(parts) => parts.spec.as_ref(),
            None => self.view.service(key).map(|service| &service.spec),
        }
    }

    /// [`View::dns_service`], before the view is synced. It goes by names alone.
    pub fn dns_service(&self, configured: Option<&ServiceKey>) -> Option<&Arc<ServiceSpec>> {
        match configured {
            Some(key) => self.spec(key),
            None => USUAL_NAMES.iter().find_map(|(namespace, name)| self.spec(&ServiceKey::new(namespace, name)?)),
        }
    }

    /// Call it after [`Self::commit`].
    pub fn checkpoint(&self) -> Checkpoint {
        // A Service that waits for its Endpoints is in the view as it was before.
        let is_whole = self.view.synced && self.parts.values().all(|parts| parts.spec.is_none());
        // Zero stands for a version that is no number.
        let [services, slices] = SAVED_KINDS.map(|kind| self.versions.get(&kind).copied().filter(|it| *it > 0));
        let Some(versions) = services.zip(slices).filter(|_| is_whole) else { return self.view.clone().into() };
        let problems = self.problems.iter().filter(|(id, _)| SAVED_KINDS.contains(&id.kind));
        Checkpoint {
            view: self.view.clone(),
            versions: Some(versions.into()),
            orphans: self.parts.values().flat_map(|parts| parts.slices.iter().cloned()).collect(),
            problems: problems.map(|(id, causes)| (id.clone(), causes.clone())).collect(),
        }
    }

    /// What the source should start or stop watching, since the last call.
    pub fn take_requests(&mut self) -> Vec<Request> {
        self.sliceless.take_requests()
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Apply(object) => self.apply(object),
            Event::Delete(id) => self.delete(&id),
            Event::ListStarted(kind) => drop(self.lists.insert(kind, Vec::new())),
            Event::Listed(page) => page.into_iter().for_each(|object| self.stage(object)),
            Event::ListFinished(kind) => self.reset(kind),
            Event::Triggered(_) => {}
            Event::Reached(kind, version) => drop(self.versions.insert(kind, version)),
            Event::EndpointsRead(key) => self.dirty.extend(self.sliceless.stop_waiting(&key)),
            Event::EndpointsNarrowed(kept) => {
                self.listed.remove(&Kind::Endpoints);
                let kept: Vec<_> = kept.iter().map(|key| ObjectRef::of(Kind::Endpoints, key)).collect();
                self.delete_all(Kind::Endpoints, &kept.iter().collect());
            }
        }
    }

    /// Brings the view up to date. `None` if nothing changed, or while a first list is still missing.
    pub fn commit(&mut self, unix_time: u32) -> Option<Changes> {
        if self.unlisted().next().is_some() {
            return None;
        }
        if let more @ 1.. = std::mem::take(&mut self.new_problems).saturating_sub(FAULTS_LOGGED) {
            tracing::warn!("objects have {more} more faults, which `portolan status` lists");
        }
        self.note_missing_slices();
        if !self.view.synced && self.sliceless.awaits_any() {
            return None;
        }
        let mut changes = Changes::default();
        for key in std::mem::take(&mut self.dirty) {
            if self.sliceless.awaits(&key) {
                continue;
            }
            let record = self.take_record(&key);
            let old = self.view.service(&key);
            if old.map(|old| &**old) != record.as_ref() {
                if record.as_ref().is_some_and(|new| new.from_endpoints) && !old.is_some_and(|old| old.from_endpoints) {
                    tracing::warn!(
                        "Service {key} has no EndpointSlice, and is served from its Endpoints: check that \
                         kube-controller-manager runs its endpointslice and endpointslice-mirroring controllers"
                    );
                }
                changes.services.push((key.clone(), old.cloned()));
                self.view.put(&key, record.map(Arc::new));
            }
        }
        if self.parts.capacity() > 4 * self.parts.len() + 64 {
            self.parts.shrink_to_fit();
        }
        let changed = std::mem::take(&mut self.changed) || !changes.services.is_empty() || !self.view.synced;
        changed.then(|| {
            self.view.synced = true;
            self.view.serial = unix_time;
            changes
        })
    }

    fn note_missing_slices(&mut self) {
        let all_known = self.listed.contains(&Kind::Endpoints);
        for (key, parts) in self.dirty.iter().filter_map(|key| self.parts.get_key_value(key)) {
            let needs_backends =
                parts.spec.as_ref().is_some_and(|spec| !matches!(spec.target, Target::ExternalName(_)));
            if needs_backends && parts.slices.is_empty() {
                // Going on without its Endpoints could take working backends out of the kernel.
                let has_backends = self.view.service(key).is_some_and(|old| old.endpoints().next().is_some());
                self.sliceless.add(key, !all_known && (has_backends || !self.view.synced));
            } else {
                self.sliceless.remove(key);
            }
        }
    }

    fn take_record(&mut self, key: &ServiceKey) -> Option<Service> {
        let Parts { spec, mut slices } = self.parts.remove(key)?;
        let Some(spec) = spec else {
            if !slices.is_empty() {
                self.parts.insert(key.clone(), Parts { spec: None, slices });
            }
            return None;
        };
        if self.sliceless.contains(key)
            && let Some(Body::Endpoints(slices)) = self.objects.get(&ObjectRef::of(Kind::Endpoints, key))
            && !slices.is_empty()
        {
            return Some(Service { spec, slices: slices.iter().cloned().collect(), from_endpoints: true });
        }
        slices.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Some(Service { spec, slices, from_endpoints: false })
    }

    /// Keeps a listed object until its list ends. An unchanged one shares the memory of the one we hold.
    fn stage(&mut self, mut object: Object) {
        if let Some(held) = self.objects.get(&object.id).filter(|held| **held == object.body) {
            object.body = held.clone();
        }
        self.lists.entry(object.id.kind).or_default().push(object);
    }

    fn reset(&mut self, kind: Kind) {
        let list = self.lists.remove(&kind).unwrap_or_default();
        self.delete_all(kind, &list.iter().map(|object| &object.id).collect());
        list.into_iter().for_each(|object| self.apply(object));
        self.listed.insert(kind);
        if kind == Kind::Endpoints {
            self.dirty.extend(self.sliceless.stop_all_waiting());
        }
    }

    fn delete_all(&mut self, kind: Kind, except: &HashSet<&ObjectRef>) {
        let gone: Vec<_> = self.objects.keys().filter(|id| id.kind == kind && !except.contains(id)).cloned().collect();
        gone.iter().for_each(|id| self.delete(id));
    }

    fn apply(&mut self, Object { id, body, problems }: Object) {
        if problems.is_empty() {
            self.problems.remove(&id);
        } else if self.problems.get(&id) != Some(&problems) {
            for problem in problems.iter().take(FAULTS_LOGGED.saturating_sub(self.new_problems)) {
                tracing::warn!("{id}: {problem}");
            }
            self.new_problems += problems.len();
            self.problems.insert(id.clone(), problems);
        }
        if self.objects.get(&id) != Some(&body) {
            if let Some(old) = self.objects.insert(id.clone(), body.clone()) {
                self.link(&id, old, false);
            }
            self.link(&id, body, true);
        }
    }

    fn delete(&mut self, id: &ObjectRef) {
        self.problems.remove(id);
        if let Some(old) = self.objects.remove(id) {
            self.link(id, old, false);
        }
    }

    /// Enters an object in what is derived from it, or takes it out.
    fn link(&mut self, id: &ObjectRef, body: Body, add: bool) {
        match body {
            Body::Service(spec) => self.edit(&spec.key).spec = add.then(|| spec.clone()),
            Body::Slice(slice) if add => self.edit(&slice.service).slices.push(slice.clone()),
            Body::Slice(slice) => self.edit(&slice.service).slices.retain(|other| other.name != slice.name),
            Body::Endpoints(slices) => {
                if let Some(slice) = slices.first().filter(|slice| self.sliceless.contains(&slice.service)) {
                    self.edit(&slice.service);
                }
            }
            Body::Namespace => {
                self.view.count_namespace(&id.name, add);
                self.changed = true;
            }
            Body::Node(node) => {
                self.view.node = add.then_some(node);
                self.changed = true;
            }
            Body::ServiceCidr(ranges) => {
                let mut all = self.view.service_cidrs.to_vec();
                for range in ranges {
                    match all.binary_search(&range) {
                        Ok(at) | Err(at) if add => all.insert(at, range),
                        Ok(at) => drop(all.remove(at)),
                        Err(_) => {}
                    }
                }
                self.view.service_cidrs = all.into();
                self.changed = true;
            }
            Body::Unused => {}
        }
    }

    fn edit(&mut self, key: &ServiceKey) -> &mut Parts {
        self.dirty.insert(key.clone());
        self.parts.entry(key.clone()).or_insert_with(|| match self.view.service(key) {
            Some(record) if record.from_endpoints => Parts { spec: Some(record.spec.clone()), ..Parts::default() },
            Some(record) => Parts { spec: Some(record.spec.clone()), slices: record.slices.clone() },
            None => Parts::default(),
        })
    }
}

impl FromIterator<Object> for View {
    /// The synced view of a cluster that holds exactly these objects.
    fn from_iter<I: IntoIterator<Item = Object>>(objects: I) -> Self {
        let mut index = Index::default();
        index.handle(Event::Listed(objects.into_iter().collect()));
        Kind::ALL.into_iter().for_each(|kind| index.handle(Event::ListFinished(kind)));
        index.commit(0);
        index.view
    }
}
