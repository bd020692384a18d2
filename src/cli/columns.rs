//! The command has none of the app's closures, so each `custom:NAME` reads the log's column of that name.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::config::cost::{Cost, PlanSource, whole_number};
use crate::config::gauge::Gauge;
use crate::config::key::{Key, KeyKind};
use crate::config::plan::Plan;
use crate::config::request::RequestHead;
use crate::config::toml::names::{Condition, Named, Names};

/// A request's `custom:` columns, as an extension.
#[derive(Clone, Default)]
pub(super) struct CustomValues(pub Vec<(Arc<str>, String)>);

impl CustomValues {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|(column, _)| column.eq_ignore_ascii_case(name))
            .map(|(_, value)| &**value)
    }
}

#[derive(Default)]
pub(super) struct Columns {
    pub gauges: RefCell<BTreeMap<String, Gauge>>,
    /// Whether custom keys are shown as digests.
    pub hides_keys: bool,
}

fn column(name: &str) -> impl Fn(&RequestHead<'_>) -> Option<String> + use<> {
    let name = name.to_owned();
    move |request| request.extensions.get::<CustomValues>()?.get(&name).map(str::to_owned)
}

impl Names for Columns {
    fn key(&self, name: &str) -> Named<'_, Key> {
        let mut key = Key::from_fn(column(name));
        if let KeyKind::Custom { name: own, is_readable, .. } = &mut key.0 {
            (*own, *is_readable) = (name.to_owned(), !self.hides_keys);
        }
        Ok(key)
    }

    fn cost(&self, name: &str) -> Named<'_, Cost> {
        let column = column(name);
        Ok(Cost::from_fn(move |request| whole_number(column(request)?.as_bytes())))
    }

    fn plan(&self, name: &str) -> Named<'_, PlanSource> {
        let column = column(name);
        Ok(PlanSource::from_fn(move |request| column(request).map(Plan::named)))
    }

    fn condition(&self, name: &str) -> Named<'_, Condition> {
        let column = column(name);
        Ok(Arc::new(move |request| {
            column(request)
                .is_some_and(|value| !matches!(&*value.to_ascii_lowercase(), "0" | "false" | "no"))
        }))
    }

    fn gauge(&self, name: &str) -> Named<'_, Gauge> {
        Ok(self
            .gauges
            .borrow_mut()
            .entry(name.to_owned())
            .or_insert_with(|| Gauge::new(name))
            .clone())
    }
}
