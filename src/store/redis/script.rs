//! Puts the Lua in `script/` together. Lua makes its functions anew in each run, so a batch gets a
//! script with only the parts that it uses.

use std::sync::OnceLock;

/// The algorithms come first, in the order of their numbers in `script/common.lua`.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Bucket,
    WarmUp,
    Window,
    Slots,
    Endings,
    Fair,
    Holds,
    /// Takes the time from the last argument, in place of the server's.
    #[cfg(test)]
    TestClock,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Parts(u8);

pub(super) struct Script {
    pub source: String,
    pub hash: String,
}

impl Parts {
    pub(super) fn add(&mut self, part: Part) {
        self.0 |= 1 << part as u8;
    }

    /// A bit of its own for each combination. A store has the test clock in all its scripts or in none.
    pub(super) fn bit(self) -> u128 {
        1 << (self.0 % 128)
    }

    pub(super) fn script(self) -> &'static Script {
        static SCRIPTS: [OnceLock<Script>; 256] = [const { OnceLock::new() }; 256];
        SCRIPTS[usize::from(self.0)].get_or_init(|| {
            let source = self.source();
            Script { hash: redis::Script::new(&source).get_hash().to_owned(), source }
        })
    }

    fn source(self) -> String {
        let has = |part: Part| self.0 & (1 << part as u8) != 0;
        let optional = |part: Part, source: &'static str| if has(part) { source } else { "" };
        let clock = include_str!("script/clock.lua");
        // Keys then outlive their time by an hour, since Redis expires them by the real clock.
        #[cfg(test)]
        let clock = if has(Part::TestClock) {
            "local server_now, SPARE_SECONDS = tonumber(ARGV[#ARGV]), 3600\n"
        } else {
            clock
        };
        [
            clock,
            include_str!("script/common.lua"),
            optional(Part::Bucket, include_str!("script/bucket.lua")),
            optional(Part::WarmUp, include_str!("script/warm_up.lua")),
            optional(Part::Window, include_str!("script/window.lua")),
            optional(Part::Slots, include_str!("script/slots.lua")),
            optional(Part::Fair, include_str!("script/fair.lua")),
            optional(Part::Holds, include_str!("script/holds.lua")),
            include_str!("script/value.lua"),
            include_str!("script/take.lua"),
            optional(Part::Endings, include_str!("script/endings.lua")),
            include_str!("script/main.lua"),
        ]
        .concat()
    }
}
