//! Hashing a key's parts into a [`KeyId`], or listing them.

use std::borrow::Cow;
use std::hash::{BuildHasher, Hasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, LazyLock};

use foldhash::SharedSeed;
use foldhash::fast::FoldHasher;
use sha2::{Digest, Sha256};

use super::client_ip::Prefixes;
use super::key_label::{LOCAL_NAT64, label};
use super::key_parts::{ParsedKey, Part};
use crate::drop_out_of_line::DropOutOfLine;

/// `::ffff:0:0/96`, the prefix of an IPv4 address that is written as IPv6.
const MAPPED: u128 = 0xffff;
/// `64:ff9b::/96`, which translators put before IPv4 clients (RFC 6052).
const NAT64: u128 = 0x64_ff9b << 64;

/// A key's hash: a 64-bit fingerprint in memory, and 128 bits of a SHA-256 digest for all rules of a shared store.
pub(crate) type KeyId = u128;

/// A value that can be counted by: text, bytes, an integer, an address, or a tuple of these.
///
/// Unlike `Hash`, the encoding is the same on every machine and in every release, so instances
/// that share a store agree on it. Text and bytes are one kind, and so are all integer types.
///
/// ```
/// use tower_sluice::{AsKey, KeyWriter};
///
/// struct User { tenant: u32, name: String }
///
/// impl AsKey for User {
///     fn write_key(&self, key: &mut KeyWriter) {
///         (self.tenant, &self.name).write_key(key);
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "implement `tower_sluice::AsKey` for it by calling `write_key` on its fields, or use one of them: text, an integer or an address"
)]
pub trait AsKey {
    /// Writes the value's parts, by calling `write_key` on each.
    fn write_key(&self, key: &mut KeyWriter);
}

/// Receives the parts of a key. See [`AsKey`].
pub struct KeyWriter {
    fingerprint: u64,
    seed: &'static SharedSeed,
    /// If present, the sink receives the parts, and `fingerprint` is not used.
    sink: DropOutOfLine<Box<Sink>>,
    prefixes: Prefixes,
    /// Whether a label may show text, which could otherwise be a secret.
    pub(crate) shows_text: bool,
}

#[derive(Clone)]
enum Sink {
    Digest(Sha256),
    /// With the key that has written the parts, if it was read from text.
    Parts(Vec<Part>, Option<ParsedKey>),
}

/// The values are part of the stored formats.
#[derive(Clone, Copy, PartialEq)]
enum Tag {
    Text = 1,
    Number = 2,
    Address = 3,
    Alternative = 4,
    Missing = 5,
}

/// This process's random seed, from the operating system, so that clients cannot craft hash collisions.
static SEED: LazyLock<(u64, SharedSeed)> = LazyLock::new(|| {
    let random = RandomState::new();
    (random.hash_one(0), SharedSeed::from_u64(random.hash_one(1)))
});

impl KeyWriter {
    #[inline(always)]
    fn new(sink: Option<Box<Sink>>, prefixes: Prefixes) -> Self {
        let (fingerprint, seed) = &*SEED;
        Self {
            fingerprint: *fingerprint,
            seed,
            sink: DropOutOfLine::new(sink),
            prefixes,
            shows_text: false,
        }
    }

    /// The key's hash for the memory store, and the result of `write`.
    #[inline(always)]
    pub(crate) fn fingerprint<T>(
        prefixes: Prefixes,
        write: impl FnOnce(&mut Self) -> T,
    ) -> (KeyId, T) {
        let mut writer = Self::new(None, prefixes);
        let result = write(&mut writer);
        (writer.fingerprint.into(), result)
    }

    /// The key's hash for a shared store, and the result of `write`.
    #[inline(never)]
    pub(crate) fn digest<T>(prefixes: Prefixes, write: impl FnOnce(&mut Self) -> T) -> (KeyId, T) {
        let mut writer = Self::new(Some(Box::new(Sink::Digest(Sha256::new()))), prefixes);
        let result = write(&mut writer);
        let Some(Sink::Digest(digest)) = writer.sink.as_deref_mut() else { unreachable!() };
        let start = *digest.finalize_reset().first_chunk().expect("a digest has 32 bytes");
        (KeyId::from_be_bytes(start), result)
    }

    /// The key as operators see it. With `show_key`, no text becomes a digest.
    pub(crate) fn label(
        prefixes: Prefixes,
        show_key: bool,
        write: impl FnOnce(&mut Self),
    ) -> String {
        label(&Self::parts(prefixes, write).0, prefixes, show_key)
    }

    /// The key's values, and the `ParsedKey` that it is, if it is one.
    pub(crate) fn parts(
        prefixes: Prefixes,
        write: impl FnOnce(&mut Self),
    ) -> (Vec<Part>, Option<ParsedKey>) {
        let mut writer = Self::new(Some(Box::new(Sink::Parts(Vec::new(), None))), prefixes);
        write(&mut writer);
        let Some(Sink::Parts(parts, parsed)) = writer.sink.take().map(|sink| *sink) else {
            unreachable!()
        };
        // It may be only one value of a tuple.
        let parsed = parsed.filter(|key| key.readings[0].len() == parts.len());
        (parts, parsed)
    }

    pub(crate) fn reading(&mut self, parts: &[Part]) {
        for part in parts {
            self.shows_text = matches!(part, Part::ShownText(_));
            match part {
                Part::Text(text) | Part::ShownText(text) => self.text(text),
                Part::Number(number) => self.word(Tag::Number, number.cast_unsigned()),
                Part::Address(address) => address.write_key(self),
                Part::Alternative(number) => self.alternative(*number),
                Part::Missing => self.missing(),
            }
        }
        self.shows_text = false;
    }

    /// A copy, to try an alternative on.
    pub(crate) fn fork(&self) -> Self {
        Self { sink: self.sink.clone(), ..*self }
    }

    /// Writes which alternative of a fallback key follows, so that equal text in two of them makes two keys.
    pub(crate) fn alternative(&mut self, index: usize) {
        if index > 0 {
            self.word(Tag::Alternative, index as u128);
        }
    }

    /// Writes an address, given as IPv6 bits with IPv4 mapped, and cut to its network.
    #[inline]
    pub(crate) fn address(&mut self, bits: u128) {
        let client = match bits >> 32 {
            MAPPED | NAT64 => {
                MAPPED << 32 | bits & u128::from(u32::MAX << (32 - self.prefixes.ipv4))
            }
            _ if bits >> 80 == LOCAL_NAT64 => bits,
            _ => bits & u128::MAX << (128 - self.prefixes.ipv6),
        };
        self.word(Tag::Address, client);
    }

    /// Writes the key that all requests without one share.
    pub(crate) fn missing(&mut self) {
        self.word(Tag::Missing, 0);
    }

    #[inline]
    fn text(&mut self, text: &[u8]) {
        if let Some(sink) = &mut *self.sink {
            return sink.write(Tag::Text, text, self.shows_text);
        }
        let mut hasher = FoldHasher::with_seed(self.fingerprint, self.seed);
        hasher.write(text);
        hasher.write_u64((text.len() as u64) << 8 | Tag::Text as u64);
        self.fingerprint = hasher.finish();
    }

    #[inline]
    fn word(&mut self, tag: Tag, word: u128) {
        if let Some(sink) = &mut *self.sink {
            return sink.write(tag, &word.to_be_bytes(), self.shows_text);
        }
        let mut hasher = FoldHasher::with_seed(self.fingerprint, self.seed);
        hasher.write_u128(word);
        hasher.write_u64(tag as u64);
        self.fingerprint = hasher.finish();
    }
}

impl Sink {
    #[inline(never)]
    fn write(&mut self, tag: Tag, bytes: &[u8], shows_text: bool) {
        let word = || bytes.try_into().map_or(0, u128::from_be_bytes);
        match self {
            Self::Digest(digest) => {
                digest.update([tag as u8]);
                digest.update((bytes.len() as u64).to_be_bytes());
                digest.update(bytes);
            }
            Self::Parts(parts, _) => parts.push(match tag {
                Tag::Text if shows_text => Part::ShownText(bytes.to_vec()),
                Tag::Text => Part::Text(bytes.to_vec()),
                Tag::Number => Part::Number(word().cast_signed()),
                Tag::Address => Part::Address(Ipv6Addr::from_bits(word()).to_canonical()),
                Tag::Alternative => Part::Alternative(word() as usize),
                Tag::Missing => Part::Missing,
            }),
        }
    }
}

impl AsKey for ParsedKey {
    fn write_key(&self, key: &mut KeyWriter) {
        if let Some(Sink::Parts(_, parsed)) = key.sink.as_deref_mut() {
            *parsed = Some(self.clone());
        }
        key.reading(&self.readings[0]);
    }
}

opaque_debug!(KeyWriter);

/// Names the key of a later alternative of a [fallback](crate::Key::or), to look it up or reset it.
///
/// Alternatives are numbered from 0, leaving out [`Key::ip`](crate::Key::ip). The first one and an
/// address need no wrapper.
#[derive(Clone, Copy, Debug)]
pub struct Alternative<K>(usize, K);

impl<K> Alternative<K> {
    /// `key`, as the alternative with this number.
    pub fn new(number: usize, key: K) -> Self {
        Self(number, key)
    }
}

impl<K: AsKey> AsKey for Alternative<K> {
    fn write_key(&self, key: &mut KeyWriter) {
        key.alternative(self.0);
        self.1.write_key(key);
    }
}

impl AsKey for Ipv4Addr {
    #[inline]
    fn write_key(&self, key: &mut KeyWriter) {
        key.address(self.to_ipv6_mapped().to_bits());
    }
}

/// Counted per network: a /56, unless `ipv6_prefix` says otherwise.
impl AsKey for Ipv6Addr {
    #[inline]
    fn write_key(&self, key: &mut KeyWriter) {
        key.address(self.to_bits());
    }
}

impl AsKey for IpAddr {
    #[inline(always)]
    fn write_key(&self, key: &mut KeyWriter) {
        match self {
            Self::V4(address) => address.write_key(key),
            Self::V6(address) => address.write_key(key),
        }
    }
}

/// An address as IPv6, where IPv4 is mapped.
#[inline]
pub(crate) fn address_bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().to_bits(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// One key for everyone.
impl AsKey for () {
    fn write_key(&self, _key: &mut KeyWriter) {}
}

macro_rules! as_key {
    (text: $($type:ty),*) => {$(
        impl AsKey for $type {
            #[inline]
            fn write_key(&self, key: &mut KeyWriter) {
                key.text(self.as_ref());
            }
        }
    )*};
    (numbers: $($type:ty),*) => {$(
        impl AsKey for $type {
            #[inline]
            fn write_key(&self, key: &mut KeyWriter) {
                key.word(Tag::Number, (*self as i128).cast_unsigned());
            }
        }
    )*};
    (pointers: $($type:ty),*) => {$(
        impl<K: AsKey + ?Sized> AsKey for $type {
            #[inline(always)]
            fn write_key(&self, key: &mut KeyWriter) {
                K::write_key(self, key);
            }
        }
    )*};
    (tuples: $(($($part:ident $index:tt),*)),*) => {$(
        impl<$($part: AsKey),*> AsKey for ($($part,)*) {
            fn write_key(&self, key: &mut KeyWriter) {
                $(self.$index.write_key(key);)*
            }
        }
    )*};
}

as_key!(text: str, String, [u8], Vec<u8>, bytes::Bytes, http::HeaderValue);
as_key!(numbers: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, isize);
as_key!(pointers: &K, Box<K>, Arc<K>);
as_key!(tuples: (A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));

impl<const N: usize> AsKey for [u8; N] {
    #[inline]
    fn write_key(&self, key: &mut KeyWriter) {
        key.text(self);
    }
}

impl<K: AsKey + ToOwned + ?Sized> AsKey for Cow<'_, K> {
    fn write_key(&self, key: &mut KeyWriter) {
        K::write_key(self, key);
    }
}
