//! Clients that a log gives by name, as Apache does with `HostnameLookups`.
//!
//! The layer knows clients only by address, so each name gets a made-up one. The summary shows the
//! name again.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

/// The address made up for the first name. It is in NAT64's local range, where no prefix length in
/// a policy groups two addresses into one key.
const FIRST: u128 = Ipv6Addr::new(0x64, 0xff9b, 1, 0xffff, 0xffff, 0xffff, 0, 0).to_bits();

#[derive(Default)]
pub(super) struct HostNames {
    addresses: HashMap<Rc<str>, Ipv6Addr>,
    names: Vec<Rc<str>>,
}

impl HostNames {
    pub(super) fn address_of(&mut self, name: &[u8]) -> IpAddr {
        let name = String::from_utf8_lossy(name).to_lowercase();
        if let Some(address) = self.addresses.get(name.as_str()) {
            return (*address).into();
        }
        let address = Ipv6Addr::from_bits(FIRST + self.names.len() as u128);
        let name: Rc<str> = name.into();
        self.names.push(Rc::clone(&name));
        self.addresses.insert(name, address);
        address.into()
    }

    /// A key's text, with names in place of the addresses that stood for them.
    pub(super) fn restore(&self, key: &str) -> String {
        let words: Vec<_> = key.split(' ').map(|word| self.name_of(word).unwrap_or(word)).collect();
        words.join(" ")
    }

    fn name_of(&self, address: &str) -> Option<&str> {
        let index = address.parse::<Ipv6Addr>().ok()?.to_bits().checked_sub(FIRST)?;
        self.names.get(usize::try_from(index).ok()?).map(|name| &**name)
    }
}
