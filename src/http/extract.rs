//! Reading a [`Key`] out of a request.

use super::client_ip::Client;
use super::{grpc, path};
use crate::config::key::{Key, KeyKind};
use crate::config::key_writer::{AsKey, KeyId, KeyWriter};
use crate::config::request::{Found, RequestView};
use crate::config::route::Route;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Missing {
    Absent,
    GivenTwice,
    PeerAddress,
}

impl Key {
    /// The number that a store knows the request's key by. `route` is the rule's route that matched.
    #[inline(always)]
    pub(crate) fn identify(
        &self,
        request: &RequestView<'_>,
        route: Found<&Route>,
        new_writer: impl FnOnce() -> KeyWriter,
    ) -> Result<KeyId, Missing> {
        // The commonest key has a writer of its own, which can then stay in registers.
        if let KeyKind::Ip = self.0 {
            let (client, mut writer) = (request.client(), new_writer());
            write_address(client, &mut writer)?;
            return Ok(writer.finish());
        }
        let mut writer = new_writer();
        self.write(request, route, &mut writer)?;
        Ok(writer.finish())
    }

    pub(crate) fn write(
        &self,
        request: &RequestView<'_>,
        route: Found<&Route>,
        writer: &mut KeyWriter,
    ) -> Result<(), Missing> {
        writer.shows_text = matches!(
            self.0,
            KeyKind::Route | KeyKind::Param(_) | KeyKind::Custom { is_readable: true, .. }
        );
        match &self.0 {
            KeyKind::Global | KeyKind::Manual => Ok(()),
            KeyKind::Ip => write_address(request.client(), writer),
            KeyKind::Route => match route {
                Found::None => write_text(Found::among(own_route(request).into_iter()), writer),
                _ => write_text(route.and_then(|route| Found::One(route.pattern())), writer),
            },
            KeyKind::Bearer => write_text(request.bearer(), writer),
            KeyKind::Header(header) => {
                write_text(Found::among(header.values(request.head)), writer)
            }
            KeyKind::Cookie(name) => write_text(request.cookie(name), writer),
            KeyKind::Query(name) => write_text(request.query(name), writer),
            KeyKind::Param(name) => {
                let of_router = matches!(route, Found::None)
                    .then(|| Route::parse("route", request.matched_route()?).ok())
                    .flatten();
                let route = of_router.as_ref().map_or(route, Found::One);
                write_text(route.and_then(|route| route.param(name, request.path())), writer)
            }
            KeyKind::Custom { write, .. } => {
                write(request.head, writer).then_some(()).ok_or(Missing::Absent)
            }
            KeyKind::All(parts) => {
                // The gravest reason wins, so that a key given twice is never skipped.
                let missing =
                    parts.iter().filter_map(|part| part.write(request, route, writer).err());
                missing.max_by_key(|missing| *missing as u8).map_or(Ok(()), Err)
            }
            KeyKind::First(alternatives) => write_first(alternatives, request, route, writer),
        }
    }
}

fn write_first(
    alternatives: &[Key],
    request: &RequestView<'_>,
    route: Found<&Route>,
    writer: &mut KeyWriter,
) -> Result<(), Missing> {
    let (mut number, mut gravest) = (0, Missing::Absent);
    for key in alternatives {
        let mut attempt = writer.fork();
        // An address has a tag of its own, so it needs no number.
        if !matches!(key.0, KeyKind::Ip) {
            attempt.alternative(number);
            number += 1;
        }
        match key.write(request, route, &mut attempt) {
            Ok(()) => {
                *writer = attempt;
                return Ok(());
            }
            Err(Missing::Absent) => {}
            Err(Missing::PeerAddress) => gravest = Missing::PeerAddress,
            Err(Missing::GivenTwice) => return Err(Missing::GivenTwice),
        }
    }
    Err(gravest)
}

#[inline(always)]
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

/// Any client can claim to speak gRPC, so that is believed only where no router knows better.
fn own_route<'a>(request: &RequestView<'a>) -> Option<&'a str> {
    let matched = request.matched_route();
    let is_service = |name: &str| name.contains(|c: char| c == '.' || c.is_ascii_uppercase());
    let is_method = request.head.method == http::Method::POST
        && matched.is_none_or(|pattern| {
            pattern.split_once("/{*").is_some_and(|(name, _)| is_service(name))
        })
        && grpc::is_grpc(request.head.headers)
        && path::is_grpc_method(request.path());
    if is_method { Some(request.path()) } else { matched }
}
