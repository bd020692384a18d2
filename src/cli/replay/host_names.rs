//! Clients that a log gives by name, as Apache does with `HostnameLookups`.
//!
//! The layer knows clients only by address, so each name gets one from 0.0.0.0/8, which no real
//! client has. The summary shows the name again.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

const MAX_NAMES: usize = (1 << 24) - 1;

#[derive(Default)]
pub(super) struct HostNames {
    addresses: HashMap<Rc<str>, Ipv4Addr>,
    /// The first has 0.0.0.1, since 0.0.0.0 stands for a missing address.
    names: Vec<Rc<str>>,
}

impl HostNames {
    /// `None` once the addresses have run out.
    pub(super) fn address_of(&mut self, name: &[u8]) -> Option<IpAddr> {
        let name = String::from_utf8_lossy(name).to_lowercase();
        if let Some(address) = self.addresses.get(name.as_str()) {
            return Some((*address).into());
        }
        if self.names.len() == MAX_NAMES {
            return None;
        }
        let name: Rc<str> = name.into();
        self.names.push(Rc::clone(&name));
        let address = Ipv4Addr::from_bits(self.names.len() as u32);
        self.addresses.insert(name, address);
        Some(address.into())
    }

    /// A key's text, with names in place of the addresses that stood for them.
    pub(super) fn restore(&self, key: &str) -> String {
        let words: Vec<_> = key.split(' ').map(|word| self.name_of(word).unwrap_or(word)).collect();
        words.join(" ")
    }

    fn name_of(&self, address: &str) -> Option<&str> {
        let number = address.parse::<Ipv4Addr>().ok()?.to_bits().checked_sub(1)?;
        self.names.get(number as usize).map(|name| &**name)
    }
}
