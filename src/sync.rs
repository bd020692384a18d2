//! The locks and atomics in use. The memory store's model check puts loom's in their place.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Locks, ignoring poison: no user code runs under these locks, and a limiter must keep answering.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Lets a warning through the first time only.
#[derive(Debug, Default)]
pub(crate) struct Once(std::sync::atomic::AtomicBool);

impl Once {
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.0.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(crate) fn is_first(&self) -> bool {
        !self.is_done() && !self.0.swap(true, std::sync::atomic::Ordering::Relaxed)
    }
}
