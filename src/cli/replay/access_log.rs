//! The common and combined log formats of Apache and nginx:
//! `ADDRESS IDENT USER [TIME] "METHOD PATH PROTOCOL" STATUS BYTES "REFERER" "USER-AGENT"`.

use super::timestamp;
use super::traffic::{Request, Traffic};
use crate::policy::{parse_address, whole_number};
use crate::time::Nanos;

pub(super) struct AccessLog {
    /// The columns of the referrer and the user agent, if the policy reads them.
    trailing_columns: [Option<u16>; 2],
    /// Neighbouring lines mostly share their second.
    last_time: (Vec<u8>, Nanos),
}

impl AccessLog {
    pub(super) fn new(traffic: &Traffic) -> Self {
        Self {
            trailing_columns: ["referer", "user-agent"].map(|name| traffic.column(name)),
            last_time: (Vec::new(), 0),
        }
    }

    /// Problems never quote the line, whose path or query could hold a secret.
    pub(super) fn request<'a>(&mut self, line: &'a [u8]) -> Result<Request<'a>, String> {
        // From the request backwards, since a client chooses its user name. Its quotes are escaped.
        let end = line.windows(3).position(|mark| mark == b"] \"").ok_or("has no [time]")?;
        let start = line[..end].iter().rposition(|byte| *byte == b'[').ok_or("has no [time]")?;
        let (client, time, mut rest) = (&line[..start], &line[start + 1..end], &line[end..]);
        if time != self.last_time.0 || time.is_empty() {
            self.last_time = (
                time.to_vec(),
                timestamp::of_access_log(time)
                    .ok_or("has a [time] unlike [17/May/2015:10:05:03 +0000]")?,
            );
        }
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
        let mut request =
            Request { time: self.last_time.1, address, method, path, status, ..Request::default() };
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

fn cut<'a>(text: &'a [u8], mark: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    text.windows(mark.len())
        .position(|window| window == mark)
        .map(|at| (&text[..at], &text[at + mark.len()..]))
}

/// The next field in quotes. One that is cut off runs to the end of the line.
fn quoted<'a>(text: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (_, inside) = cut(text, b"\"")?;
    let mut is_escaped = false;
    let is_end = |byte: &u8| {
        let is_end = *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        is_end
    };
    let end = inside.iter().position(is_end).unwrap_or(inside.len());
    *text = inside.get(end + 1..).unwrap_or_default();
    Some(&inside[..end])
}
