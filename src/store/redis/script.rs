//! Puts the Lua in `script/` together. Lua makes its functions anew in each run, so a batch gets a
//! script with only the parts that it uses.
//!
//! The script has no calendar. Each call brings the window's edges around the present. If they miss the server's
//! date, the script writes nothing and answers with that date, and the call is sent again.

use std::sync::OnceLock;

/// The algorithms come first, in the order of their numbers in `script/start.lua`.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Bucket,
    WarmUp,
    Window,
    Slots,
    Writes,
    Fair,
    Holds,
    FastPath,
    /// A script of its own, which shares only the clock.
    Query,
    /// Takes this instance's time from the last argument, for a server that does not tell its own.
    OwnClock,
    /// Takes the last argument for the server's time.
    #[cfg(test)]
    TestClock,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Parts(u16);

pub(super) struct Script {
    pub source: String,
    pub hash: String,
}

impl Script {
    /// The verb that runs it, and that verb's first argument.
    pub(super) fn call(&self, by_hash: bool) -> (&str, &str) {
        if by_hash { ("EVALSHA", &self.hash) } else { ("EVAL", &self.source) }
    }
}

impl Parts {
    pub(super) fn add(&mut self, part: Part) {
        self.0 |= 1 << part as u8;
    }

    #[cfg(test)]
    pub(super) fn remove(&mut self, part: Part) {
        self.0 &= !(1 << part as u8);
    }

    pub(super) fn script(self) -> &'static Script {
        static SCRIPTS: [OnceLock<Script>; 2048] = [const { OnceLock::new() }; 2048];
        SCRIPTS[usize::from(self.0)].get_or_init(|| {
            let source = self.source();
            Script { hash: redis::Script::new(&source).get_hash().to_owned(), source }
        })
    }

    fn source(self) -> String {
        let has = |part: Part| self.0 & (1 << part as u8) != 0;
        let optional = |part: Part, source: &'static str| if has(part) { source } else { "" };
        let clock = match has(Part::OwnClock) {
            true => include_str!("script/own_clock.lua"),
            false => include_str!("script/server_clock.lua"),
        };
        // Keys then outlive their time by an hour, since Redis expires them by the real clock.
        #[cfg(test)]
        let clock = match has(Part::TestClock) {
            true => {
                "local server_now, is_own_clock, SPARE_SECONDS = tonumber(ARGV[#ARGV]), false, 3600\n"
            }
            false => clock,
        };
        if has(Part::Query) {
            return [clock, include_str!("script/query.lua")].concat();
        }
        [
            clock,
            include_str!("script/start.lua"),
            optional(Part::FastPath, include_str!("script/fast_path.lua")),
            "if next_item < #items then\n",
            include_str!("script/common.lua"),
            optional(Part::Bucket, include_str!("script/bucket.lua")),
            optional(Part::WarmUp, include_str!("script/warm_up.lua")),
            optional(Part::Window, include_str!("script/window.lua")),
            optional(Part::Slots, include_str!("script/slots.lua")),
            optional(Part::Fair, include_str!("script/fair.lua")),
            optional(Part::Holds, include_str!("script/holds.lua")),
            include_str!("script/value.lua"),
            include_str!("script/take.lua"),
            optional(Part::Writes, include_str!("script/writes.lua")),
            include_str!("script/main.lua"),
            "end\n",
            include_str!("script/finish.lua"),
        ]
        .concat()
    }
}
