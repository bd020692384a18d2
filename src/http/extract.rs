//! Reading a [`Key`] out of a request.

use http::Method;

use super::client_ip::Client;
use super::path::Reading;
use super::request::RequestView;
use super::{grpc, path};
use crate::config::key::{Key, KeyKind};
use crate::config::key_writer::{AsKey, KeyWriter};
use crate::config::request::Found;
use crate::config::route::Route;

/// Why a request has no key, from the least to the most serious.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Missing {
    Absent,
    GivenTwice,
    PeerAddress,
}

/// `route` is the rule's route that matched.
pub(super) fn write_key(
    key: &Key,
    request: &RequestView<'_>,
    route: Found<&Route>,
    writer: &mut KeyWriter,
) -> Result<(), Missing> {
    writer.shows_text = matches!(
        key.0,
        KeyKind::Route | KeyKind::Param(_) | KeyKind::Custom { is_readable: true, .. }
    );
    match &key.0 {
        KeyKind::Global | KeyKind::Manual => Ok(()),
        KeyKind::Ip => write_address(request.client(), writer),
        KeyKind::Bearer => write_text(request.bearer(), writer),
        KeyKind::Header(header) => write_text(Found::among(header.values(&request.head)), writer),
        KeyKind::Cookie(name) => write_text(request.cookie(name), writer),
        KeyKind::Query(name) => write_text(request.query(name), writer),
        KeyKind::Route => write_text(route_name(request, route), writer),
        KeyKind::Param(name) => write_text(param(name, request, route), writer),
        KeyKind::Custom { write, .. } if write(&request.head, writer) => Ok(()),
        KeyKind::Custom { .. } => Err(Missing::Absent),
        KeyKind::All(parts) => {
            // The most serious reason wins, so that a key given twice is never skipped.
            let missing =
                parts.iter().filter_map(|part| write_key(part, request, route, writer).err());
            missing.max().map_or(Ok(()), Err)
        }
        KeyKind::First(alternatives) => write_first(alternatives, request, route, writer),
    }
}

fn write_first(
    alternatives: &[Key],
    request: &RequestView<'_>,
    route: Found<&Route>,
    writer: &mut KeyWriter,
) -> Result<(), Missing> {
    let (mut number, mut most_serious) = (0, Missing::Absent);
    for key in alternatives {
        let mut attempt = writer.fork();
        // An address has a tag of its own, so it needs no number.
        if !matches!(key.0, KeyKind::Ip) {
            attempt.alternative(number);
            number += 1;
        }
        match write_key(key, request, route, &mut attempt) {
            Ok(()) => {
                *writer = attempt;
                return Ok(());
            }
            Err(Missing::GivenTwice) => return Err(Missing::GivenTwice),
            Err(missing) => most_serious = most_serious.max(missing),
        }
    }
    Err(most_serious)
}

fn write_address(client: Client, writer: &mut KeyWriter) -> Result<(), Missing> {
    match client {
        Client::Known(address) | Client::Assumed(address) => writer.address(address.0),
        Client::Unknown => return Err(Missing::Absent),
        Client::NoPeer => return Err(Missing::PeerAddress),
    }
    Ok(())
}

fn write_text(found: Found<impl AsRef<[u8]>>, writer: &mut KeyWriter) -> Result<(), Missing> {
    match found {
        Found::One(text) => text.as_ref().write_key(writer),
        Found::None => return Err(Missing::Absent),
        Found::Several => return Err(Missing::GivenTwice),
    }
    Ok(())
}

/// The rule's pattern, or else the gRPC method, or else the router's pattern.
fn route_name<'a>(request: &RequestView<'a>, route: Found<&'a Route>) -> Found<&'a str> {
    if !matches!(route, Found::None) {
        return route.and_then(|route| Found::One(&*route.pattern));
    }
    // Any client can claim to speak gRPC, so that is believed only where no router knows better.
    let matched = request.matched_route();
    let is_service = |name: &str| name.contains(|c: char| c == '.' || c.is_ascii_uppercase());
    let is_grpc_method = request.head.method == Method::POST
        && matched.is_none_or(|pattern| {
            pattern.split_once("/{*").is_some_and(|(name, _)| is_service(name))
        })
        && grpc::is_grpc(request.head.headers)
        && grpc::is_method_path(request.path());
    if is_grpc_method { Found::One(request.path()) } else { Found::among(matched.into_iter()) }
}

/// A parameter of the rule's route, or else of the router's. If the path's readings disagree on its
/// value, the client could choose its bucket, and so it counts as given twice.
fn param(name: &str, request: &RequestView<'_>, route: Found<&Route>) -> Found<Vec<u8>> {
    let of_router;
    let route = match route {
        Found::One(route) => route,
        Found::Several => return Found::Several,
        Found::None => {
            match request.matched_route().map(|pattern| Route::parse("route", pattern)) {
                Some(Ok(parsed)) => {
                    of_router = parsed;
                    &of_router
                }
                _ => return Found::None,
            }
        }
    };
    let (mut first, mut is_in_doubt) = (None, false);
    path::for_each_reading(request.path(), |segments, reading| {
        is_in_doubt |= reading == Reading::Prefix;
        if !is_in_doubt && let Some(value) = route.param(name, segments) {
            match &first {
                Some(first) => is_in_doubt = *first != value,
                None => first = Some(value),
            }
        }
    });
    if is_in_doubt { Found::Several } else { Found::among(first.into_iter()) }
}
