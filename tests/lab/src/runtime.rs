//! The async runtime behind the synchronous API of the lab.

use std::sync::LazyLock;

/// Drives backends, probes and the API client. It is first used by [`crate::Lab`], from the lab's own namespace,
/// so that its threads stay there.
pub(crate) static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(2));
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build()
        .expect("start the lab's runtime")
});
