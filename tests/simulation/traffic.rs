//! Random requests, and what each rule should make of them.

use std::net::SocketAddr;

use fastrand::Rng;
use http::Request;
use tower_sluice::Plan;

use crate::policies::{ANCHORS, Kind, PRO, RuleSpec};

pub const CLIENTS: u32 = 3;
/// The key of the requests that lack theirs.
pub const MISSING: &str = "(missing)";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tier {
    #[default]
    Basic,
    Pro,
    /// The same, with a billing day of its own.
    Billed,
    Staff,
}

#[derive(Clone, Copy, Debug)]
pub struct Visit {
    /// From `CLIENTS` up it is one of a flood.
    pub client: u32,
    pub tier: Tier,
    pub path: &'static str,
    pub host: &'static str,
    pub has_user: bool,
    pub has_flag: bool,
    pub is_exempt: bool,
    pub cost: Option<u64>,
}

/// What a request asks of one rule.
#[derive(Clone, Debug)]
pub struct Ask {
    /// As `Limiter::parse_key` reads it.
    pub key: String,
    pub cost: u64,
    pub count: u64,
    pub burst: u64,
    pub has_plan_anchor: bool,
}

impl Tier {
    fn name(self) -> &'static str {
        match self {
            Self::Basic => "basic",
            Self::Pro | Self::Billed => "pro",
            Self::Staff => "staff",
        }
    }

    pub fn plan(self) -> Plan {
        let plan = Plan::named(self.name());
        if self == Self::Billed { plan.anchor(ANCHORS[0].parse().unwrap()) } else { plan }
    }
}

impl Visit {
    /// The request that any policy lets a rested client make.
    pub fn plain(client: u32) -> Self {
        let (path, host, tier) = ("/a/2", "x.example", Tier::Basic);
        Self {
            client,
            tier,
            path,
            host,
            has_user: true,
            has_flag: false,
            is_exempt: false,
            cost: Some(1),
        }
    }

    pub fn new(random: &mut Rng, tiers: &[Tier]) -> Self {
        // Most come from the first client, so that its limits are reached.
        let client = random.u32(..2 * CLIENTS).saturating_sub(CLIENTS);
        Self {
            client,
            tier: if random.u8(..20) == 0 { Tier::Basic } else { tiers[client as usize] },
            path: ["/health", "/b", "/a/1"].get(random.usize(..20)).copied().unwrap_or("/a/2"),
            host: if random.u8(..10) == 0 { "y.example" } else { "x.example" },
            has_user: random.u8(..15) > 0,
            has_flag: random.bool(),
            is_exempt: random.u8(..40) == 0,
            cost: random.choice([None, Some(1), Some(1), Some(3), Some(500)]).unwrap(),
        }
    }

    fn address(&self) -> String {
        if self.is_exempt {
            "192.0.2.9".to_owned()
        } else {
            format!("198.18.{}.{}", self.client / 256, self.client % 256)
        }
    }

    pub fn user(&self) -> String {
        format!("u{}", self.client)
    }

    pub fn request(&self) -> Request<()> {
        let user = self.user();
        let query = if self.has_user { format!("?user={user}") } else { String::new() };
        let mut request = Request::get(format!("{}{query}", self.path))
            .header("host", self.host)
            .header("x-forwarded-for", self.address())
            .header("tenant", &user)
            .header("plan", self.tier.name())
            .extension(self.tier.plan())
            .extension(SocketAddr::from(([10, 0, 0, 1], 1)));
        if self.has_user {
            request = request
                .header("user", &user)
                .header("authorization", format!("Bearer {user}"))
                .header("cookie", format!("user={user}"))
                .extension(user);
        }
        if self.has_flag {
            request = request.header("flag", "on");
        }
        if let Some(cost) = self.cost {
            request = request.header("cost", cost);
        }
        request.body(()).unwrap()
    }

    pub fn key(&self, rule: &RuleSpec) -> String {
        let user = self.has_user.then(|| self.user());
        let key = match rule.key {
            "'global'" => Some(String::new()),
            "'ip'" => Some(self.address()),
            "'route'" => Some("/a/{page}".to_owned()),
            "'host'" => Some(self.host.to_owned()),
            "'param:page'" => self.path.strip_prefix("/a/").map(str::to_owned),
            "'manual'" => Some(self.user()),
            "['ip', 'header:user']" => user.map(|user| format!("{} {user}", self.address())),
            "'header:user | ip'" => user.or(Some(self.address())),
            _ => user,
        };
        key.unwrap_or(MISSING.to_owned())
    }

    fn is_covered_by(&self, rule: &RuleSpec) -> bool {
        let is_let_off = self.is_exempt
            || self.path == "/health"
            || (rule.has("route") && !self.path.starts_with("/a/"))
            || rule.get("except") == Some(self.path)
            || rule.get("host").is_some_and(|host| host != self.host)
            || rule.has(if self.has_flag { "unless" } else { "when" })
            || (rule.get("on_missing_key") == Some("skip") && self.key(rule) == MISSING);
        rule.is_manual() || !is_let_off
    }

    /// `None` if the rule does not apply. For a manual rule, the request is a call of its limiter.
    pub fn ask(&self, rule: &RuleSpec) -> Option<Ask> {
        let tier = if rule.has("plans") { self.tier } else { Tier::Basic };
        if tier == Tier::Staff || !self.is_covered_by(rule) {
            return None;
        }
        let is_pro = tier != Tier::Basic && !rule.has("fair_by") && rule.kind != Kind::Adaptive;
        let count = if is_pro { PRO * rule.count } else { rule.count };
        let burst = if is_pro { rule.pro_has_more().then_some(5) } else { rule.number("burst") };
        let cost = match rule.get("cost") {
            Some("header:cost") => self.cost.or(rule.number("default_cost")),
            _ => rule.number("cost"),
        };
        let brings_anchor = self.tier == Tier::Billed
            && (rule.is_manual() || rule.get("plan") == Some("custom:plan"));
        let has_plan_anchor =
            rule.kind == Kind::FixedWindow && (brings_anchor || (is_pro && rule.pro_has_more()));
        Some(Ask {
            key: self.key(rule),
            cost: cost.unwrap_or(1),
            count,
            burst: burst.unwrap_or(count),
            has_plan_anchor,
        })
    }
}
