//! Opening the app's policy and store, without becoming one of its instances.

use std::path::Path;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::cli::columns::Columns;
use crate::cli::output::Failure;
use crate::config::Policy;
use crate::config::toml::draft::read_draft;
use crate::config::toml::file::text_of;
use crate::error::Error;
use crate::http::RateLimitLayer;
use crate::store::Store;
use crate::store::remote::store::RemoteStore;

/// The deadline for a call to the store. It is longer than an app's, since a terminal may be far from the store.
const DEADLINE: Duration = Duration::from_secs(2);
const TIME_TO_CONNECT: Duration = Duration::from_secs(5);
/// A cluster whose first node is down needs a moment to find another.
const PAUSE_BEFORE_SECOND_TRY: Duration = Duration::from_millis(500);

pub(super) fn read_policy(path: &Path) -> Result<Policy, Error> {
    // A custom key may be a secret, so hide it in a ban's label.
    let columns = Columns { hides_keys: true, ..Columns::default() };
    read_draft(&text_of(path)?, Some(path), &columns)?.build()
}

pub(super) async fn open(
    policy: &Policy,
    url: &str,
    prefix: Option<&str>,
    warnings: &mut Vec<String>,
) -> Result<RateLimitLayer, Failure> {
    let mut store = Store::from_url(url)?.for_operator().deadline(DEADLINE);
    if let Some(prefix) = prefix {
        store = store.prefix(prefix);
    }
    let layer = RateLimitLayer::builder(policy.clone()).store(store.clone()).build()?;
    let remote =
        store.remote().ok_or("a store in memory can be reached only from inside its app")?;
    let silent = |_| format!("the store gave no answer within {TIME_TO_CONNECT:?}");
    let has_instances = timeout(TIME_TO_CONNECT, has_instances(remote)).await.map_err(silent)??;
    if !has_instances && policy.0.rules.iter().any(|rule| !rule.local) {
        let advice = "If the app is running, check `--store` and `--prefix`";
        warnings.push(format!("no instance is using this store and prefix now. {advice}"));
    }
    Ok(layer)
}

async fn has_instances(store: &RemoteStore) -> Result<bool, Error> {
    if let Ok(answer) = store.has_instances().await {
        return Ok(answer);
    }
    sleep(PAUSE_BEFORE_SECOND_TRY).await;
    store.has_instances().await
}
