//! A store on a database: its settings, and the one queue that all its keys share.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::connection::DatabaseServer;
use super::interface::Database;
use crate::error::Error;
use crate::store::remote::backend::{Backend, Server};
use crate::store::remote::background;
use crate::store::remote::context::StoreContext;
use crate::store::remote::driver::Driver;
use crate::store::remote::key_name::KeyName;
use crate::store::remote::queue::Queue;
use crate::store::remote::settings::Settings;
use crate::store::remote::store::RemoteStore;
use crate::time::SECOND;

type Open = dyn Fn(&Settings) -> Arc<dyn Server> + Send + Sync;

#[derive(Clone)]
pub(crate) struct DatabaseStore {
    settings: Settings,
    /// The file or the host, for the log.
    place: String,
    open: Arc<Open>,
    remote: Arc<OnceLock<Arc<RemoteStore>>>,
}

impl DatabaseStore {
    /// `open` must not connect yet. It is called for each store that is started, and for each ping.
    pub(crate) fn new<D: Database>(
        name: &'static str,
        place: String,
        open: impl Fn(&Settings) -> Arc<D> + Send + Sync + 'static,
    ) -> Self {
        let settings = Settings { deadline: SECOND, holds_locks: true, ..Settings::new(name) };
        let open = Arc::new(move |settings: &Settings| {
            Arc::new(DatabaseServer { database: open(settings), settings: settings.clone() }) as _
        });
        Self { settings, place, open, remote: Arc::default() }
    }

    pub(crate) fn with_settings(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        Self { remote: Arc::default(), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.settings.check()
    }

    pub(crate) async fn ping(&self) -> Result<(), Error> {
        self.check()?;
        let server = (self.open)(&self.settings);
        let connected = background::spawn(async { server.connect().await.map(drop) }).await;
        connected.map_err(|cause| Error::new(format!("{}: {cause}", self.settings.name)))?
    }

    pub(crate) fn remote(&self) -> &Arc<RemoteStore> {
        self.remote.get_or_init(|| {
            let context = Arc::new(StoreContext::new(self.settings.clone()));
            let queue = Arc::new(Queue::new(self.place.clone(), Arc::clone(&context)));
            Driver::start(Arc::clone(&queue), (self.open)(&self.settings));
            RemoteStore::new(context, Arc::new(OneQueue(queue)))
        })
    }
}

impl fmt::Debug for DatabaseStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(self.settings.name)
            .field("place", &self.place)
            .field("prefix", &self.settings.prefix)
            .finish_non_exhaustive()
    }
}

struct OneQueue(Arc<Queue>);

impl Backend for OneQueue {
    fn queue_for(&self, _: &KeyName<'_>) -> Arc<Queue> {
        Arc::clone(&self.0)
    }

    fn queues(&self) -> Vec<Arc<Queue>> {
        vec![Arc::clone(&self.0)]
    }
}

impl Drop for OneQueue {
    fn drop(&mut self) {
        self.0.retire();
    }
}
