//! Where the store's tasks run.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Handle, RuntimeFlavor};

/// One thread for the whole process, started when it is first needed.
static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().expect("a runtime for Redis");
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("sluice-redis".to_owned());
    thread
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("a thread for Redis");
    handle
});

/// On a thread of our own, which runs whatever the app's runtimes do.
pub(super) fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    RUNTIME.spawn(task);
}

/// On the caller's runtime if that has worker threads, which saves each call two hops between
/// threads. A current-thread runtime may stand still while others need the task.
pub(super) fn spawn_near_caller(task: impl Future<Output = ()> + Send + 'static) {
    match Handle::try_current() {
        Ok(runtime) if runtime.runtime_flavor() == RuntimeFlavor::MultiThread => {
            drop(runtime.spawn(task))
        }
        _ => spawn(task),
    }
}
