//! What serde's data model leaves out, and a type's name still says.
//!
//! A type that is not recognised counts in full. That can refuse a retry, and never replays to a
//! different request.

use std::any::type_name;

/// Iterators that keep the order of the one in their first parameter.
const ADAPTERS: [&str; 5] = ["Cloned", "Copied", "Filter", "FilterMap", "Map"];
/// The modules of collections, and of their iterators, whose order the program did not choose.
const UNORDERED: [&str; 4] = [
    "std::collections::hash::",
    "hashbrown::",
    "alloc::collections::btree::set::",
    "alloc::collections::binary_heap::",
];

/// Whether `T` is a set, or goes through one.
pub(super) fn is_unordered<T>() -> bool {
    let mut name = referent::<T>();
    while let Some((path, parameters)) = name.split_once('<')
        && path.starts_with("core::iter::")
        && path.rsplit("::").next().is_some_and(|adapter| ADAPTERS.contains(&adapter))
    {
        name = parameters;
    }
    UNORDERED.iter().any(|module| name.starts_with(module))
}

/// Another type may serialize as `None` to say "clear this", where an absent field says "keep it".
pub(super) fn is_option<T: ?Sized>() -> bool {
    referent::<T>().starts_with("core::option::Option<")
}

/// A struct with a flattened field serializes as a map, and only its own keys have this type.
pub(super) fn is_field_name<T: ?Sized>() -> bool {
    type_name::<T>() == "str"
}

fn referent<T: ?Sized>() -> &'static str {
    type_name::<T>().trim_start_matches('&')
}
