//! A policy file's text.

use std::io::Read as _;
use std::path::Path;

use crate::error::Error;

const MAX_FILE: usize = 4 << 20;

pub(crate) fn text_of(path: &Path) -> Result<String, Error> {
    let in_file = |error: Error| error.at(path.display().to_string());
    let mut bytes = Vec::new();
    let reading = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
    reading.map_err(|cause| in_file(Error::new(format!("cannot be read: {cause}"))))?;
    check_size(bytes.len()).map_err(in_file)?;
    let text = String::from_utf8(bytes).map_err(|_| {
        in_file(Error::new("is not UTF-8, as TOML must be: save it with that encoding"))
    })?;
    if text.trim_start_matches('\u{feff}').trim().is_empty() {
        let why = "is empty, as after a failed write: to have no limits, leave a comment in it";
        return Err(in_file(Error::new(why)));
    }
    Ok(text)
}

pub(super) fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_FILE {
        Err(Error::new("the policy is larger than 4 MiB, the most that is read"))
    } else {
        Ok(())
    }
}
