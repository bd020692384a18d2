//! Which numbers each key of a shard is counted in. A key holds only a 16-bit tag for them.

use std::sync::Arc;

use foldhash::HashMap;

use super::table::PlanTag;
use crate::algorithm::{CheckedLimit, Numbers};
use crate::config::{CheckedPlan, PlanTable};

/// A tag below this is an index into the rule's [`PlanTable`], and means the same in every shard. Any
/// other tag stands for numbers that came with a request, and lasts while a key of this shard has it.
pub(super) const FIRST_CUSTOM_TAG: usize = 1 << 15;

pub(super) struct PlanTags {
    configured: Arc<PlanTable>,
    custom: Vec<CustomPlan>,
    by_numbers: HashMap<Numbers, PlanTag>,
    unused: Vec<PlanTag>,
}

struct CustomPlan {
    /// Its entry in `by_numbers`. The limit's numbers can differ, if the plan is older than a reload.
    numbers: Numbers,
    limit: CheckedLimit,
    keys: usize,
}

impl PlanTags {
    pub(super) fn new(configured: Arc<PlanTable>) -> Self {
        Self { configured, custom: Vec::new(), by_numbers: HashMap::default(), unused: Vec::new() }
    }

    pub(super) fn get(&self, tag: PlanTag) -> &CheckedLimit {
        match usize::from(tag).checked_sub(FIRST_CUSTOM_TAG) {
            Some(index) => &self.custom[index].limit,
            None => &self.configured.limits[usize::from(tag)],
        }
    }

    /// The tag for a `plan` from `origin`, with its reference count raised by one. `None` if no tag is free.
    #[inline]
    pub(super) fn retain(&mut self, plan: &CheckedPlan, origin: &PlanTable) -> Option<PlanTag> {
        match self.configured.index_of(plan, origin) {
            Some(index @ ..FIRST_CUSTOM_TAG) => Some(index as PlanTag),
            _ => self.retain_custom(plan.numbers),
        }
    }

    fn retain_custom(&mut self, numbers: Numbers) -> Option<PlanTag> {
        let tag = self.by_numbers.get(&numbers).copied().or_else(|| self.add_custom(numbers))?;
        self.custom[usize::from(tag) - FIRST_CUSTOM_TAG].keys += 1;
        Some(tag)
    }

    fn add_custom(&mut self, numbers: Numbers) -> Option<PlanTag> {
        let limit = self.configured.limits[0].with_numbers(numbers);
        let plan = CustomPlan { numbers, limit, keys: 0 };
        let next = PlanTag::try_from(FIRST_CUSTOM_TAG + self.custom.len());
        let tag = self.unused.pop().or(next.ok())?;
        match self.custom.get_mut(usize::from(tag) - FIRST_CUSTOM_TAG) {
            Some(unused) => *unused = plan,
            None => self.custom.push(plan),
        }
        self.by_numbers.insert(numbers, tag);
        Some(tag)
    }

    /// Lowers the tag's reference count. A custom tag is freed with its last key.
    #[inline]
    pub(super) fn release(&mut self, tag: PlanTag) {
        if let Some(index) = usize::from(tag).checked_sub(FIRST_CUSTOM_TAG) {
            let plan = &mut self.custom[index];
            plan.keys -= 1;
            if plan.keys == 0 {
                self.by_numbers.remove(&plan.numbers);
                self.unused.push(tag);
            }
        }
    }

    /// After a reload, the tag for a key that had `tag` in `old`. A named plan is found by its name. If
    /// the name is gone, or the plan had no name, the key keeps its numbers until its next request.
    pub(super) fn successor(&mut self, old: &Self, tag: PlanTag) -> PlanTag {
        let listed = Some(usize::from(tag)).filter(|index| *index < FIRST_CUSTOM_TAG);
        let named = listed.and_then(|index| self.configured.successor(&old.configured, index));
        let plan = named.unwrap_or(CheckedPlan::unlisted(old.get(tag).numbers()));
        self.retain(&plan, &Arc::clone(&self.configured)).unwrap_or(0)
    }
}
