//! Where a store's tasks run.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle, RuntimeFlavor};
use tokio::task::JoinHandle;

/// One thread for the whole process, started when it is first needed.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime for stores");
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("sluice-store".to_owned());
    thread
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("a thread for stores");
    handle
});

/// On a thread of our own, which runs whatever the app's runtimes do.
pub(crate) fn spawn<F: Future<Output: Send> + Send + 'static>(task: F) -> JoinHandle<F::Output> {
    RUNTIME.spawn(task)
}

/// The caller's runtime, if it has worker threads. A connection there saves each call two hops between
/// threads. A current-thread runtime will not do, since it may stand still while others need the connection.
pub(super) fn callers_runtime() -> Option<Handle> {
    let runtime = Handle::try_current().ok()?;
    (runtime.runtime_flavor() == RuntimeFlavor::MultiThread).then_some(runtime)
}
