//! Escaping for the HTML and XML reports.

use std::fmt;

/// Text that stays text inside HTML or XML, in an element or in a quoted attribute.
pub(crate) struct Escaped<T>(pub T);

impl<T: fmt::Display> fmt::Display for Escaped<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .to_string()
            .chars()
            .try_for_each(|character| match character {
                '<' | '>' | '&' | '"' | '\'' | '\n' | '\t' => {
                    write!(f, "&#{};", u32::from(character))
                }
                // XML has no way to write these.
                '\0'..' ' | '\u{fffe}' | '\u{ffff}' => f.write_str("\u{fffd}"),
                _ => write!(f, "{character}"),
            })
    }
}
