//! Following a file by reading it again, which works however it was replaced and on any file system.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::layer::RateLimitLayer;
use crate::config::PolicyReader;
use crate::config::toml::file::text_of;
use crate::error::Error;

const EVERY: Duration = Duration::from_millis(250);

/// Follows a policy file until it is dropped. See [`PolicyReader::follow`].
#[derive(Debug)]
#[must_use = "the file is followed only while this is kept"]
pub struct Follower {
    _stop: mpsc::Sender<()>,
}

impl PolicyReader {
    /// Puts the file's policy in force in `layer`, now and within a second of each change, until the
    /// result is dropped. It copes with editors that rename over the file and with swapped symlinks.
    ///
    /// Fails if the file is bad now. Later, a bad, missing or empty file is logged and counted, and
    /// leaves the old policy in force.
    pub fn follow(
        &self,
        path: impl Into<PathBuf>,
        layer: &RateLimitLayer,
    ) -> Result<Follower, Error> {
        let (reader, path, layer) = (self.clone(), path.into(), Arc::clone(&layer.mode.0));
        let text = text_of(&path)?;
        layer.reload(reader.parse_file(&text, &path))?;
        let (stop, stopped) = mpsc::channel();
        let follow = move || {
            let (mut applied, mut seen) = (Ok(text.clone()), Ok(text));
            while stopped.recv_timeout(EVERY) == Err(RecvTimeoutError::Timeout) {
                let before = std::mem::replace(&mut seen, text_of(&path));
                // Wait for two equal readings: a half-written file could parse, and lack half its rules.
                if seen == before && seen != applied {
                    applied = before;
                    let policy = seen.clone().and_then(|text| reader.parse_file(&text, &path));
                    let _already_logged = layer.reload(policy);
                }
            }
        };
        let thread = std::thread::Builder::new().name("sluice-follow".to_owned()).spawn(follow);
        thread.map_err(|cause| {
            Error::new(format!("cannot start the thread that follows the policy: {cause}"))
        })?;
        Ok(Follower { _stop: stop })
    }
}
