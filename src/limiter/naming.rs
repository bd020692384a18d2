//! From what a caller names to the keys that it stands for.

use std::sync::Arc;

use crate::config::client_ip::Prefixes;
use crate::config::{AsKey, KeyId, KeyWriter, ParsedKey, Part, Reading};
use crate::engine::{ActiveRule, Counts};
use crate::error::Error;
use crate::reason::Reason;

/// A name under a rule. It borrows nothing, so a call's future can keep it.
pub(super) struct Name {
    pub rule: Arc<ActiveRule>,
    /// The keys that it stands for as it is.
    readings: Result<Vec<Reading>, Error>,
    /// The name, if it is one text.
    text: Option<String>,
    /// See `ParsedKey::is_opaque`.
    is_opaque: bool,
    is_parsed: bool,
    /// See `CheckedRule::is_in_doubt`.
    is_in_doubt: bool,
}

impl Name {
    pub(super) fn new(rule: &Arc<ActiveRule>, key: &impl AsKey) -> Self {
        let rule = Arc::clone(rule);
        // An address stays whole here, since a key that is text needs all of it.
        let (parts, parsed) = KeyWriter::parts(Prefixes::WHOLE, |writer| key.write_key(writer));
        if let Some(ParsedKey { readings, text, is_opaque }) = parsed {
            return Self {
                rule,
                readings: Ok(readings),
                text: Some(text),
                is_opaque,
                is_parsed: true,
                is_in_doubt: false,
            };
        }
        let text =
            if let [Part::Text(bytes)] = &parts[..] { str::from_utf8(bytes).ok() } else { None };
        let is_in_doubt = text.is_some_and(|text| rule.is_in_doubt(text));
        let (is_opaque, text) =
            (text.is_some_and(|text| rule.is_opaque(text)), text.map(str::to_owned));
        let mut readings = rule.readings_of(&parts);
        if rule.key.is_global() {
            readings = readings.map_err(|_| Error::new(Reason::NeedlessKey.text()));
        }
        Self { rule, readings, text, is_opaque, is_parsed: false, is_in_doubt }
    }

    /// Never empty.
    pub(super) async fn keys(&self) -> Result<Vec<KeyId>, Error> {
        self.check_is_not_in_doubt()?;
        match self.text.as_deref().filter(|_| self.is_opaque) {
            Some(label) => self.keys_shown_as(label).await,
            None => Ok(self.hashed(self.readings.as_ref().map_err(Error::clone)?)),
        }
    }

    /// The keys to ban, and their label. A program's text that is [in doubt](Self::check_is_not_in_doubt) is
    /// taken as it is, so that no client can escape a ban by its choice of name.
    pub(super) async fn keys_to_ban(&self) -> Result<(Vec<KeyId>, String), Error> {
        if let Some(label) = self.text.as_deref().filter(|_| self.is_opaque && self.is_parsed) {
            return Ok((self.keys().await?, label.trim().to_owned()));
        }
        let readings = self.readings.as_ref().map_err(Error::clone)?;
        if readings.iter().all(|reading| self.rule.exempts(reading)) {
            return Err(Error::new("the address is in `exempt_ips`, so a ban would not stop it"));
        }
        if let Some(text) = self.text.as_ref().filter(|_| self.is_in_doubt) {
            // Its label is a digest of its own, so that a look-up of the text never takes this ban for the client.
            return Ok((
                self.hashed(readings),
                KeyWriter::label(Prefixes::WHOLE, false, |writer| text.write_key(writer)),
            ));
        }
        // An address is no secret, so it makes the better label. Digits may be one, and stay a digest.
        let addresses =
            |reading: &&Reading| reading.iter().filter(|it| matches!(it, Part::Address(_))).count();
        let shown = readings.iter().rev().max_by_key(addresses).expect("a name has a reading");
        Ok((self.hashed(readings), self.rule.label(|writer| writer.reading(shown))))
    }

    /// A program's text that looks like another client's label may come from an event, or from a client who has
    /// chosen it for that reason. So it is never looked up, and never passes in silence.
    pub(super) fn check_is_not_in_doubt(&self) -> Result<(), Error> {
        if self.is_in_doubt {
            let problem =
                "the text looks like what an event shows for another client, such as a digest";
            return Err(Error::new(format!(
                "{problem}: to name the client behind it, use `parse_key`"
            )));
        }
        Ok(())
    }

    /// Lifts the blocks of the name as it is, or else of what `parse_key` makes of it, or else of the key with
    /// that label. The last finds a later alternative of a fallback key, or a ban whose rule has another key by now.
    pub(super) async fn unblock(&self) -> Result<bool, Error> {
        let rule = &self.rule;
        let text = self.text.as_deref();
        let parsed = text.filter(|_| !self.is_parsed).and_then(|text| rule.parse_key(text).ok());
        let readings = self.readings.iter().chain(parsed.iter().map(|key| &key.readings));
        let keys = self.hashed(&readings.flatten().cloned().collect::<Vec<_>>());
        if !keys.is_empty() && rule.lift(&keys, Counts::Keep).await? {
            return Ok(true);
        }
        let labelled = match text {
            Some(label) if self.is_opaque => self.keys_shown_as(label).await?,
            Some(label) if rule.key.has_later_alternative() => rule.shown_as(label).await?,
            Some(label) => rule.banned_as(label).await?,
            None => Vec::new(),
        };
        match &self.readings {
            _ if !labelled.is_empty() => rule.lift(&labelled, Counts::Keep).await,
            Err(error) if keys.is_empty() => Err(error.clone()),
            _ => Ok(false),
        }
    }

    async fn keys_shown_as(&self, label: &str) -> Result<Vec<KeyId>, Error> {
        let problem =
            "no blocked key is shown like that. A digest or a shortened key cannot be turned back";
        let keys = Some(self.rule.shown_as(label.trim()).await?).filter(|keys| !keys.is_empty());
        keys.ok_or_else(|| Error::new(format!("{problem}, so give the key itself")))
    }

    /// Without repeats.
    fn hashed(&self, readings: &[Reading]) -> Vec<KeyId> {
        let hash = |reading: &Reading| self.rule.key_id_of(|writer| writer.reading(reading)).0;
        let mut keys: Vec<_> = readings.iter().map(hash).collect();
        keys.sort_unstable();
        keys.dedup();
        keys
    }
}
