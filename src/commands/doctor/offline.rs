//! With no daemon to ask, `doctor` reads the cluster once by itself.

use std::time::Duration;

use portolan_common::cache::{Index, View};
use portolan_common::config::Config;
use portolan_common::source::{Api, Source};
use tokio::sync::mpsc;

use crate::admin::report::Facts;
use crate::cli;
use crate::daemon::gather::cluster_facts;
use crate::process;

const SYNC_DEADLINE: Duration = Duration::from_secs(20);

/// `None` without a kubeconfig.
pub fn facts(arguments: &cli::Doctor) -> anyhow::Result<Option<Facts>> {
    let config = arguments.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    let Some(kubeconfig) = &arguments.query.cluster.kubeconfig else { return Ok(None) };
    let node_name = cli::node_name(arguments.node_name.as_deref())?;
    process::block_on(async {
        let api = Api::new(Some(kubeconfig), &config.api_servers, &node_name).await?;
        api.wait_for_credentials().await;
        let answers = api.try_servers().await.iter().any(|(_, outcome)| outcome.is_ok());
        let source = Source::Api(Box::new(api));
        let view = if answers { read_once(&source).await } else { View::default() };
        Ok(Some(cluster_facts(&config, &source, &view, &[]).await))
    })?
}

/// Unsynced if the lists do not come in time.
async fn read_once(source: &Source) -> View {
    let ((feed, mut events), (requests, asked)) = (mpsc::channel::<Vec<_>>(1), mpsc::unbounded_channel());
    let mut index = Index::default();
    let sync = async {
        while let Some(events) = events.recv().await {
            events.into_iter().for_each(|event| index.handle(event));
            if index.commit(0).is_some() {
                break;
            }
            index.take_requests().into_iter().for_each(|request| drop(requests.send(request)));
        }
    };
    tokio::select! {
        () = source.run(feed, asked) => {}
        _ = tokio::time::timeout(SYNC_DEADLINE, sync) => {}
    }
    index.view().clone()
}
