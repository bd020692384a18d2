/// Implements `Debug` for a public type whose fields would tell a user nothing.
macro_rules! opaque_debug {
    ($name:ident $(<$($parameter:ident $(: $bound:path)?),*>)?) => {
        impl $(<$($parameter $(: $bound)?),*>)? std::fmt::Debug for $name $(<$($parameter),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
