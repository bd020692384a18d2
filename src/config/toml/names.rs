//! What a policy file can only name, and the program must supply.

use std::sync::Arc;

use crate::config::cost::{Cost, PlanSource};
use crate::config::gauge::Gauge;
use crate::config::key::Key;
use crate::config::request::RequestHead;

pub(crate) type Condition = Arc<dyn Fn(&RequestHead<'_>) -> bool + Send + Sync>;

/// Looks up `custom:NAME` and gauges' names. An unknown name gives an `Err` with the known ones.
pub(crate) trait Names {
    fn key(&self, name: &str) -> Named<'_, Key>;
    fn cost(&self, name: &str) -> Named<'_, Cost>;
    fn plan(&self, name: &str) -> Named<'_, PlanSource>;
    fn condition(&self, name: &str) -> Named<'_, Condition>;
    fn gauge(&self, name: &str) -> Named<'_, Gauge>;
}

pub(crate) type Named<'a, T> = Result<T, Vec<&'a str>>;
