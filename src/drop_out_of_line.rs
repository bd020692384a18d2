//! Keeps a drop small enough to inline, where a rarely used part of the value is large.
//!
//! Most callers drop a `Result<Permit, Refusal>` at once. If the compiler can see that the drop reads almost none of it,
//! it never fills it in, which saves a third of a decision's instructions.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

/// An `Option` whose value is dropped by a function call, and not by code inlined into its owner's drop.
#[derive(Clone)]
pub(crate) struct DropOutOfLine<T>(ManuallyDrop<Option<T>>);

impl<T> DropOutOfLine<T> {
    #[inline(always)]
    pub(crate) const fn new(value: Option<T>) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T> Drop for DropOutOfLine<T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn drop_value<T>(_value: T) {}

        if let Some(value) = self.0.take() {
            drop_value(value);
        }
    }
}

impl<T> Deref for DropOutOfLine<T> {
    type Target = Option<T>;

    fn deref(&self) -> &Option<T> {
        &self.0
    }
}

impl<T> DerefMut for DropOutOfLine<T> {
    fn deref_mut(&mut self) -> &mut Option<T> {
        &mut self.0
    }
}
