//! Which rules cover a request's method and path. A router stops at the best match, and this finds all.

use foldhash::HashMap;
use http::Method;
use smallvec::SmallVec;

use super::path::{self, Reading};
use super::request::RequestView;
use crate::config::{Affixes, Found, Policy, Route, Segment};

pub(super) struct RuleMatcher {
    /// The rules that have no route.
    everywhere: Vec<Match>,
    /// `None` if the policy names no route at all.
    root: Option<Node>,
}

/// A rule that covers the request.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub rule: u32,
    /// The index of the rule's route that matched. It is `Several` if different readings of the path
    /// match different routes, since the client could then choose which one it is counted under.
    pub route: Found<u32>,
    /// Whether an `exempt` or `except` route matched too.
    pub is_exempt: bool,
}

pub(super) type Matches = SmallVec<[Match; 8]>;

/// What it means that a route matches.
#[derive(Clone, Copy)]
enum Hit {
    Route {
        rule: u32,
        index: u32,
    },
    Except {
        rule: u32,
    },
    /// An `exempt` route, which applies to every rule.
    Exempt,
}

/// One position in the tree of patterns.
#[derive(Default)]
struct Node {
    literals: HashMap<Box<[u8]>, Box<Node>>,
    /// The length of the longest key in `literals`. A longer segment cannot match, and is not hashed.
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

/// What a route matches beyond its node.
#[derive(Clone, Copy, PartialEq)]
enum Tail {
    Nothing,
    /// `{*rest}`, which is one segment or more.
    Rest,
    /// Zero or more segments: the rest of `/v{*rest}`, which began in the segment that led here.
    ZeroOrMore,
    /// The pattern `*`.
    Anything,
}

impl RuleMatcher {
    pub(super) fn new(policy: &Policy) -> Self {
        let (mut everywhere, mut root) = (Vec::new(), None::<Node>);
        let mut insert = |route, hit| root.get_or_insert_default().insert(route, hit);
        policy.0.exempt.iter().for_each(|route| insert(route, Hit::Exempt));
        for (rule, checked) in (0..).zip(&policy.0.rules).filter(|(_, rule)| !rule.is_manual()) {
            if checked.routes.is_empty() {
                everywhere.push(Match { rule, route: Found::None, is_exempt: false });
            }
            for (index, route) in (0..).zip(&checked.routes) {
                insert(route, Hit::Route { rule, index });
            }
            checked.except.iter().for_each(|route| insert(route, Hit::Except { rule }));
        }
        Self { everywhere, root }
    }

    /// One match for each rule that covers the request, in the order of the rules. `found` is an empty
    /// buffer for them.
    #[inline]
    pub(super) fn find<'a>(&'a self, request: &RequestView, found: &'a mut Matches) -> &'a [Match] {
        match &self.root {
            Some(root) if self.search(root, request, found) => found,
            _ => &self.everywhere,
        }
    }

    /// Fills `found` with the matches. False, with `found` left empty, if no route matches.
    #[inline(never)]
    fn search(&self, root: &Node, request: &RequestView, found: &mut Matches) -> bool {
        let (method, path) = (request.head.method, request.path());
        let (mut is_exempt, mut is_plain) = (false, true);
        let mut excepted = SmallVec::<[u32; 4]>::new();
        path::for_each_reading(path, |segments, reading| {
            is_plain = reading == Reading::Plain;
            // Any reading brings a request under a rule, and only the exact spelling exempts it.
            root.walk(segments, reading, &mut |end, reading| match end.hit {
                _ if !end.covers(method) => {}
                Hit::Route { rule, index } => {
                    found.push(Match { rule, route: Found::One(index), is_exempt: false });
                }
                _ if !end.is_spelled_by(path, reading) => {}
                Hit::Except { rule } => excepted.push(rule),
                Hit::Exempt => is_exempt = true,
            });
        });
        if found.is_empty() && excepted.is_empty() && !is_exempt {
            return false;
        }
        found.insert_from_slice(0, &self.everywhere);
        if !found.is_sorted_by(|a, b| a.rule < b.rule) {
            // Of a rule's routes that match a plain path, the first counts.
            found.sort_unstable_by_key(|it| (it.rule, it.route));
            found.dedup_by(|later, first| {
                if later.rule == first.rule && later.route != first.route && !is_plain {
                    first.route = Found::Several;
                }
                later.rule == first.rule
            });
        }
        if is_exempt || !excepted.is_empty() {
            excepted.sort_unstable();
            let is_excepted = |rule| excepted.binary_search(&rule).is_ok();
            found.iter_mut().for_each(|it| it.is_exempt = is_exempt || is_excepted(it.rule));
        }
        true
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
            _ if reading != Reading::Plain => false,
            Tail::Rest | Tail::ZeroOrMore => true,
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
                    tail = Tail::ZeroOrMore;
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
