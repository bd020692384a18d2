//! The common and combined log formats of Apache and nginx:
//! `ADDRESS IDENT USER [TIME] "METHOD PATH PROTOCOL" STATUS BYTES "REFERER" "USER-AGENT"`.

use memchr::{memchr, memchr_iter};

use super::timestamp;
use super::traffic::{Request, Traffic};
use crate::config::cost::whole_number;
use crate::http::forwarded::parse_address;
use crate::time::{Nanos, SECOND};

pub(super) struct AccessLog {
    /// The columns of the referrer and the user agent, if the policy reads them.
    trailing_columns: [Option<u16>; 2],
    /// Recent minutes, by their last digit. Reading a date costs more than the rest of the line.
    minutes: [([u8; 26], Nanos); 10],
}

impl AccessLog {
    pub(super) fn new(traffic: &Traffic) -> Self {
        Self {
            trailing_columns: ["referer", "user-agent"].map(|name| traffic.column(name)),
            minutes: Default::default(),
        }
    }

    fn time(&mut self, text: &[u8]) -> Option<Nanos> {
        let (Ok(mut minute), Some(&[b':', tens @ b'0'..=b'5', ones @ b'0'..=b'9', b' '])) =
            (<[u8; 26]>::try_from(text), text.get(17..21))
        else {
            return timestamp::of_access_log(text);
        };
        minute[18..20].fill(b'0');
        let known = &mut self.minutes[usize::from(minute[16]) % 10];
        if known.0 != minute {
            *known = (minute, timestamp::of_access_log(&minute)?);
        }
        Some(known.1 + Nanos::from((tens - b'0') * 10 + ones - b'0') * SECOND)
    }

    /// Problems never quote the line, whose path or query could hold a secret.
    pub(super) fn request<'a>(&mut self, line: &'a [u8]) -> Result<Request<'a>, String> {
        // From the request backwards, since a client chooses its user name. Its quotes are escaped.
        let end = memchr_iter(b']', line)
            .find(|at| line[*at..].starts_with(b"] \""))
            .ok_or("has no [time]")?;
        let start = line[..end].iter().rposition(|byte| *byte == b'[').ok_or("has no [time]")?;
        let (client, time, mut rest) = (&line[..start], &line[start + 1..end], &line[end..]);
        let time = self.time(time).ok_or("has a [time] unlike [17/May/2015:10:05:03 +0000]")?;
        let mut words = words(quoted(&mut rest).ok_or("has no request in quotes")?);
        let method = words
            .next()
            .filter(|method| method.iter().all(|byte| byte.is_ascii_alphabetic() || *byte == b'-'));
        let (method, path) =
            method.zip(words.next()).ok_or("has no method and path, so it reached no app")?;
        let status = self::words(rest)
            .next()
            .and_then(whole_number)
            .and_then(|status| status.try_into().ok());
        // A virtual host may come first.
        let address = self::words(client).take(2).find_map(parse_address);
        let mut request = Request { time, address, method, path, status, ..Request::default() };
        if self.trailing_columns != [None; 2] {
            for column in self.trailing_columns {
                request.fields.extend(column.zip(quoted(&mut rest).filter(|value| *value != b"-")));
            }
        }
        Ok(request)
    }
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// The next field in quotes. One that is cut off runs to the end of the line.
fn quoted<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    let inside = &text[memchr(b'"', text)? + 1..];
    let is_escaped =
        |at: &usize| inside[..*at].iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1;
    let end = memchr_iter(b'"', inside).find(|at| !is_escaped(at)).unwrap_or(inside.len());
    *text = inside.get(end + 1..).unwrap_or_default();
    Some(&inside[..end])
}
