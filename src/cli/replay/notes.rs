//! What the readers noticed on the way, for the summary and its warnings.

const MAX_CLIENT_FIELDS: usize = 8;

#[derive(Default)]
pub(super) struct Notes {
    /// The fields that gave a client's address.
    pub client_fields: Vec<String>,
    /// The field that the client's address was taken from, and another field with a different address on that line.
    pub other_client: Option<(String, String)>,
    pub bad_costs: Option<BadCosts>,
    /// Whether a request with a duration has a time finer than a second.
    pub has_fractions: bool,
    /// Whether a request took less than a second.
    pub has_short_durations: bool,
    /// A built-in format that fits a log which was read without it.
    pub suggested_format: Option<&'static str>,
}

/// Costs that are not whole numbers.
pub(super) struct BadCosts {
    pub count: u64,
    /// The field of the first bad cost. `line` is that cost's line number.
    pub field: String,
    pub line: u32,
}

impl Notes {
    pub(super) fn client_from(&mut self, field: &str) {
        let fields = &mut self.client_fields;
        if !fields.iter().any(|known| known == field) && fields.len() < MAX_CLIENT_FIELDS {
            fields.push(field.to_owned());
        }
    }

    pub(super) fn bad_cost(&mut self, field: &str, line: u32) {
        let first = || BadCosts { count: 0, field: field.to_owned(), line };
        self.bad_costs.get_or_insert_with(first).count += 1;
    }
}
