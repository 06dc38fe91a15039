//! Readiness: a list of named conditions, which parts register. The daemon is ready while all of them are met.

use tokio::sync::watch;

/// For each condition, in the order of their registration, why it is not met.
type Reasons = Vec<Option<String>>;

#[derive(Clone, Default)]
pub struct Readiness(watch::Sender<Reasons>);

/// One entry of the list. Only the part that holds it changes that entry.
pub struct Condition {
    reasons: watch::Sender<Reasons>,
    index: usize,
}

impl Readiness {
    /// The condition starts out unmet. `name` reads like "the proxy".
    pub fn register(&self, name: &str) -> Condition {
        let index = self.0.borrow().len();
        self.0.send_modify(|reasons| reasons.push(Some(format!("{name} is starting"))));
        Condition { reasons: self.0.clone(), index }
    }

    /// Empty once the daemon is ready.
    pub fn waiting_for(&self) -> Vec<String> {
        self.0.borrow().iter().flatten().cloned().collect()
    }

    pub fn is_ready(&self) -> bool {
        all_met(&self.0.borrow())
    }

    pub async fn ready(&self) {
        // The sender lives in `self`, so the wait cannot fail.
        let _ = self.0.subscribe().wait_for(all_met).await;
    }
}

impl Condition {
    /// Makes the daemon unready. Says whether the reason is a new one.
    pub fn unmet(&self, reason: impl Into<String>) -> bool {
        self.set(Some(reason.into()))
    }

    pub fn met(&self) {
        if self.set(None) && all_met(&self.reasons.borrow()) {
            tracing::info!("ready");
        }
    }

    fn set(&self, reason: Option<String>) -> bool {
        self.reasons
            .send_if_modified(|reasons| std::mem::replace(&mut reasons[self.index], reason) != reasons[self.index])
    }
}

fn all_met(reasons: &Reasons) -> bool {
    reasons.iter().all(Option::is_none)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_daemon_is_ready_only_while_every_condition_is_met() {
        let readiness = Readiness::default();
        let (cache, dns) = (readiness.register("the cache"), readiness.register("DNS"));
        assert_eq!(readiness.waiting_for(), ["the cache is starting", "DNS is starting"]);
        dns.met();
        assert!(!readiness.is_ready());
        cache.met();
        assert!(readiness.is_ready());
        assert_eq!([dns.unmet("no port"), dns.unmet("no port"), dns.unmet("no route")], [true, false, true]);
        assert_eq!((readiness.is_ready(), readiness.waiting_for()), (false, vec!["no route".to_owned()]));
    }
}
