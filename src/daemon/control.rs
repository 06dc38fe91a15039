//! The part that answers on the control socket.

use std::io;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Semaphore, mpsc};

use crate::admin::{self, Request};
use crate::daemon::dns::Prober;
use crate::daemon::gather::{self, StatusSources};
use crate::daemon::part::{self, Switch, Tasks};
use crate::daemon::state_dir::StateDir;
use crate::daemon::{state_file, traffic};

const MAX_CLIENTS: usize = 16;
/// Each waits for seconds, and must leave room for other commands and for a successor.
const MAX_TOPS: usize = 8;
const DEADLINE: Duration = Duration::from_secs(25);
const RETRY: Duration = Duration::from_secs(1);

pub struct Handles {
    pub status: StatusSources,
    pub traffic: traffic::Handle,
    pub dns_pod: Prober,
    pub saver: state_file::Saver,
}

/// A successor's connection comes out of the channel. The socket is then closed until the part is next switched on.
pub fn spawn(tasks: &mut Tasks, handles: Handles) -> (Switch, mpsc::Receiver<UnixStream>) {
    let ((switch, mut switched), (leader, successors)) = (part::switch(), mpsc::channel(1));
    tasks.spawn(async move {
        loop {
            switched.while_on(async { Ok(leader.send(serve(&handles).await).await?) }).await?;
        }
    });
    (switch, successors)
}

/// Serves until a successor asks to take over, and gives its connection.
async fn serve(handles: &Handles) -> UnixStream {
    let listener = listen(&handles.status.state_dir).await;
    let tops = Semaphore::new(MAX_TOPS);
    let mut clients = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => match accepted {
                Ok((stream, _)) => clients.push(tokio::time::timeout(DEADLINE, answer(handles, &tops, stream))),
                Err(_) => tokio::time::sleep(RETRY).await,
            },
            Some(outcome) = clients.next() => if let Ok(Ok(Some(successor))) = outcome { return successor },
        }
    }
}

async fn listen(state_dir: &StateDir) -> UnixListener {
    let mut told = false;
    loop {
        match admin::listen(&state_dir.path().join(admin::SOCKET)) {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut told, true) => {
                tracing::warn!("cannot open the control socket, trying again: {error}");
            }
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
}

async fn answer(handles: &Handles, tops: &Semaphore, mut stream: UnixStream) -> io::Result<Option<UnixStream>> {
    let Handles { status, dns_pod, traffic, saver } = handles;
    let (request, client) = (admin::read_request(&mut stream).await?, &mut stream);
    match request {
        Request::TakeOver => return Ok(Some(stream)),
        Request::SaveState => admin::reply(client, saver.save().await).await?,
        Request::Status => admin::reply(client, gather::status(status).await).await?,
        Request::Config => admin::reply(client, Ok(gather::config(status))).await?,
        Request::Facts => admin::reply(client, gather::facts(status).await).await?,
        Request::ProbeFromPod(targets) => admin::reply(client, dns_pod.probe(targets).await).await?,
        Request::Explain { service } => admin::reply(client, gather::explanation(service, status).await).await?,
        Request::ExplainAddress(place) => admin::reply(client, gather::address(place, status).await).await?,
        Request::ExplainName { name, pod, from, r#type } => {
            admin::reply(client, gather::name(name, (pod.as_deref(), from), r#type, status).await).await?;
        }
        Request::TopServices { span } => admin::reply(client, top(tops, span, traffic.top(span)).await).await?,
        Request::TopDns { span, pod } => {
            admin::reply(client, top(tops, span, gather::top_dns(span, pod, status)).await).await?;
        }
    }
    Ok(None)
}

async fn top<T>(tops: &Semaphore, span: Duration, page: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    anyhow::ensure!(span <= admin::MAX_SPAN, "a page may take {} s at the most", admin::MAX_SPAN.as_secs());
    let _place =
        tops.try_acquire().map_err(|_| anyhow::anyhow!("{MAX_TOPS} `top` commands run on this node already"))?;
    page.await
}
