//! How tensorjack's own crates read and write files. It is not for other programs, and may change
//! in any release.
//!
//! A function that returns an `io::Error` leaves naming the file to its caller. There,
//! `InvalidData` is a fault of the contents.

mod atomic;
mod errors;
mod mapped;
mod text;
#[cfg(not(unix))]
mod windows;

pub use atomic::{replace, write_atomically};
pub use errors::{failed, malformed, open, refuse_lfs_pointer};
pub use mapped::Region;
pub use text::{parse_json, read_json, read_text, read_up_to, utf16_to_utf8};
