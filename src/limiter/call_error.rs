use std::any::Any;
use std::error::Error;
use std::fmt;

use crate::engine::Refusal;

/// The error of a service limited by [`for_calls`](crate::RateLimitLayer::for_calls).
///
/// Its `source` is the refusal or the inner error, so a tonic client finds each one's gRPC code.
/// An inner error is a source if it is a `BoxError`, an `io::Error`, one of tonic's or one of this
/// crate's. Rust cannot tell whether any other type is an `Error`, so map it to `BoxError` first.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum CallError<E> {
    /// The call was not made.
    Refused(Refusal),
    /// The inner service failed.
    Inner(E),
}

impl<E: fmt::Display> fmt::Display for CallError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(refusal) => refusal.fmt(f),
            Self::Inner(error) => error.fmt(f),
        }
    }
}

// With no `Error` bound on `E`, so that it also wraps tower's `BoxError`.
impl<E: fmt::Display + fmt::Debug + 'static> Error for CallError<E> {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let inner: &dyn Any = match self {
            Self::Refused(refusal) => return Some(refusal),
            Self::Inner(inner) => inner,
        };
        if let Some(boxed) = inner.downcast_ref::<BoxError>() {
            return Some(&**boxed);
        }
        KNOWN_ERRORS.iter().find_map(|as_error| as_error(inner))
    }
}

type BoxError = Box<dyn Error + Send + Sync>;
type AsError = fn(&dyn Any) -> Option<&(dyn Error + 'static)>;

const KNOWN_ERRORS: &[AsError] = &[
    as_error::<Refusal>,
    as_error::<std::io::Error>,
    #[cfg(feature = "tonic")]
    as_error::<tonic::Status>,
    #[cfg(feature = "tonic")]
    as_error::<tonic::transport::Error>,
];

/// Downcasts to `E`, or to the `CallError<E>` of a limiter further in.
fn as_error<E: Error + 'static>(any: &dyn Any) -> Option<&(dyn Error + 'static)> {
    let nested = || any.downcast_ref::<CallError<E>>().map(|error| error as _);
    any.downcast_ref::<E>().map(|error| error as _).or_else(nested)
}
