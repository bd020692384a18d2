//! Which rules cover a request's method and path. A router stops at the best match, and this finds all.

use foldhash::HashMap;
use http::Method;
use smallvec::SmallVec;

use super::path::{self, Reading};
use super::request::RequestView;
use crate::config::{Affixes, Found, Policy, Route, Segment};

pub(super) struct RuleMatcher {
    /// The rules that have no route.
    everywhere: Vec<Hit>,
    /// `None` if the policy names no route at all.
    root: Option<Node>,
}

/// A rule that covers the request.
pub(super) struct Match {
    pub rule: usize,
    /// The index of the rule's route that matched.
    pub route: Found<usize>,
    /// An `exempt` or `except` route matched too.
    pub is_let_off: bool,
}

/// What a matching route means. Sorting brings each rule's hits together, with `Except` last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Hit {
    rule: u32,
    kind: HitKind,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HitKind {
    NoRoute,
    Route(u32),
    Except,
    /// From every rule.
    Exempt,
}

/// One position in the tree of patterns.
#[derive(Default)]
struct Node {
    literals: HashMap<Box<[u8]>, Box<Node>>,
    /// A longer segment is not worth hashing.
    longest_literal: usize,
    /// For `{name}` as a whole segment.
    param: Option<Box<Node>>,
    /// For a parameter with text around it, such as `img-{id}.png`.
    affixed: HashMap<Affixes, Node>,
    endings: SmallVec<[RouteEnd; 1]>,
}

/// A route whose pattern leads to a node.
struct RouteEnd {
    method: Option<Method>,
    tail: Tail,
    has_trailing_slash: bool,
    hit: Hit,
}

/// What a route takes after its node.
#[derive(Clone, Copy, PartialEq)]
enum Tail {
    Nothing,
    /// `{*rest}`, which is one segment or more.
    Rest,
    /// The rest of `/v{*rest}`, which has begun in the segment that led here.
    MoreOrNothing,
    /// The pattern `*`.
    Anything,
}

impl RuleMatcher {
    pub(super) fn new(policy: &Policy) -> Self {
        let (mut everywhere, mut root) = (Vec::new(), None::<Node>);
        let mut insert = |route, hit| root.get_or_insert_default().insert(route, hit);
        for route in &policy.0.exempt {
            insert(route, Hit { rule: 0, kind: HitKind::Exempt });
        }
        for (rule, config) in (0..).zip(&policy.0.rules).filter(|(_, rule)| !rule.is_manual()) {
            if config.routes.is_empty() {
                everywhere.push(Hit { rule, kind: HitKind::NoRoute });
            }
            for (index, route) in (0..).zip(&config.routes) {
                insert(route, Hit { rule, kind: HitKind::Route(index) });
            }
            for route in &config.except {
                insert(route, Hit { rule, kind: HitKind::Except });
            }
        }
        Self { everywhere, root }
    }

    /// Calls `visit` once for each rule that covers the request, in the order of the rules.
    #[inline]
    pub(super) fn for_each_match(&self, request: &RequestView<'_>, mut visit: impl FnMut(Match)) {
        let mut search = Search { hits: SmallVec::new(), is_exempt: false, reading: Reading::Only };
        let mut hits = &self.everywhere[..];
        if let Some(root) = &self.root {
            hits.iter().for_each(|hit| search.hits.push(*hit));
            search.run(root, request.head.method, request.path());
            if !search.hits.is_sorted() {
                search.hits.sort_unstable();
            }
            hits = &search.hits;
        }
        for hits in hits.chunk_by(|a, b| a.rule == b.rule) {
            let route = match hits[0].kind {
                HitKind::NoRoute => Found::None,
                HitKind::Route(_) if search.is_in_doubt(hits) => Found::Several,
                HitKind::Route(index) => Found::One(index as usize),
                HitKind::Except | HitKind::Exempt => continue,
            };
            let is_let_off = search.is_exempt || hits[hits.len() - 1].kind == HitKind::Except;
            visit(Match { rule: hits[0].rule as usize, route, is_let_off });
        }
    }
}

/// What the tree has for one request.
struct Search {
    hits: SmallVec<[Hit; 8]>,
    is_exempt: bool,
    reading: Reading,
}

impl Search {
    fn run(&mut self, root: &Node, method: &Method, path: &str) {
        path::for_each_reading(path, |segments, reading| {
            self.reading = reading;
            root.walk(segments, reading, &mut |end, reading| {
                let is_exact = end.is_spelled_by(path, reading);
                // Any reading brings a request under a rule, and only the exact spelling lets it off.
                match end.hit.kind {
                    _ if !end.covers(method) => {}
                    HitKind::Exempt => self.is_exempt |= is_exact,
                    HitKind::Except if !is_exact => {}
                    _ => self.hits.push(end.hit),
                }
            });
        });
    }

    /// Whether different readings of the path match different routes of one rule. The client could
    /// then choose which route it is counted under.
    fn is_in_doubt(&self, hits: &[Hit]) -> bool {
        let is_other_route = |hit: &Hit| matches!(hit.kind, HitKind::Route(_)) && *hit != hits[0];
        self.reading != Reading::Only && hits.iter().any(is_other_route)
    }
}

impl RouteEnd {
    fn covers(&self, method: &Method) -> bool {
        let Some(own) = &self.method else { return true };
        own == method || (own == Method::GET && method == Method::HEAD)
    }

    /// Whether a `path` that has led here is the route's exact spelling.
    #[inline]
    fn is_spelled_by(&self, path: &str, reading: Reading) -> bool {
        match self.tail {
            Tail::Anything => true,
            _ if reading != Reading::Only => false,
            Tail::Rest | Tail::MoreOrNothing => true,
            Tail::Nothing => self.has_trailing_slash == path.ends_with('/'),
        }
    }
}

impl Node {
    fn insert(&mut self, route: &Route, hit: Hit) {
        let has_trailing_slash = route.pattern.ends_with('/');
        let end = |tail| RouteEnd { method: route.method.clone(), tail, has_trailing_slash, hit };
        let (mut node, mut tail) = (self, Tail::Nothing);
        for segment in &route.segments {
            match segment {
                Segment::Literal(text) => node = node.literal(text),
                Segment::Param(_, affixes) if *affixes == Affixes::default() => {
                    node = node.param.get_or_insert_default();
                }
                Segment::Param(_, affixes) => {
                    node = node.affixed.entry(affixes.clone()).or_default()
                }
                Segment::Rest(_, affixes) if *affixes == Affixes::default() => tail = Tail::Rest,
                // `/v{*rest}` is `/v/{*rest}`, or else `/v{name}` with anything after it.
                Segment::Rest(_, affixes) => {
                    node.literal(affixes.before()).endings.push(end(Tail::Rest));
                    node = node.affixed.entry(affixes.clone()).or_default();
                    tail = Tail::MoreOrNothing;
                }
                Segment::Anything => tail = Tail::Anything,
            }
        }
        node.endings.push(end(tail));
    }

    fn literal(&mut self, text: &[u8]) -> &mut Self {
        self.longest_literal = self.longest_literal.max(text.len());
        self.literals.entry(text.into()).or_default()
    }

    /// Calls `found` with each route that matches the segments of `path` from here.
    fn walk(&self, path: &[&[u8]], reading: Reading, found: &mut impl FnMut(&RouteEnd, Reading)) {
        // Routers differ on whether a parameter may be empty.
        let reading_with = |value: &[u8]| {
            if value.is_empty() { reading.max(Reading::OneOfSeveral) } else { reading }
        };
        let (mut node, mut segments) = (self, path);
        while let Some((segment, rest)) = segments.split_first() {
            for end in node.endings.iter().filter(|end| end.tail != Tail::Nothing) {
                found(end, reading);
            }
            if let Some(child) = &node.param {
                child.walk(rest, reading_with(segment), found);
            }
            for (affixes, child) in &node.affixed {
                if let Some(value) = affixes.strip(segment) {
                    child.walk(rest, reading_with(value), found);
                }
            }
            if segment.len() > node.longest_literal {
                return;
            }
            let Some(child) = node.literals.get(*segment) else { return };
            (node, segments) = (child, rest);
        }
        if reading == Reading::Prefix {
            return node.visit_all(found);
        }
        for end in node.endings.iter().filter(|end| end.tail != Tail::Rest) {
            found(end, reading);
        }
    }

    /// Calls `found` with every route from here down.
    #[cold]
    fn visit_all(&self, found: &mut dyn FnMut(&RouteEnd, Reading)) {
        self.endings.iter().for_each(|end| found(end, Reading::Prefix));
        let params = self.param.as_deref().into_iter().chain(self.affixed.values());
        for child in self.literals.values().map(Box::as_ref).chain(params) {
            child.visit_all(found);
        }
    }
}
