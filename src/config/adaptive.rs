use crate::algorithm::AdaptiveSlots;
use crate::error::{Error, require};

/// The bounds of an [adaptive](crate::Limit::adaptive) concurrency limit. The defaults suit most services.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Adaptive {
    initial: Option<u64>,
    min: Option<u64>,
    max: Option<u64>,
}

impl Adaptive {
    /// The default bounds.
    pub fn new() -> Self {
        Self::default()
    }

    /// The slots that a key starts with. They are enforced from the first request, which suits a batch of
    /// calls that all begin at once. By default a key starts with `max`, and is limited only on evidence.
    pub fn initial(mut self, slots: u64) -> Self {
        self.initial = Some(slots);
        self
    }

    /// The fewest slots. Default: 1.
    pub fn min(mut self, slots: u64) -> Self {
        self.min = Some(slots);
        self
    }

    /// The most slots. Default: 1,000,000, which is also the highest allowed.
    pub fn max(mut self, slots: u64) -> Self {
        self.max = Some(slots);
        self
    }

    pub(super) fn checked(&self) -> Result<AdaptiveSlots, Error> {
        let (min, max) = (self.min.unwrap_or(1), self.max.unwrap_or(AdaptiveSlots::MAX));
        require((1..=AdaptiveSlots::MAX).contains(&max), "max", max, "1 to 1000000")?;
        require((1..=max).contains(&min), "min", min, format_args!("1 to `max`, which is {max}"))?;
        if let Some(initial) = self.initial {
            let range = format!("from `min` to `max`, which are {min} and {max}");
            require((min..=max).contains(&initial), "initial", initial, range)?;
        }
        Ok(AdaptiveSlots { initial: self.initial, min, max })
    }
}
