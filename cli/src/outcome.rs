//! Exit statuses.

/// How a command that ran to its end came out. An error is exit status 2.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Success = 0,
    /// The check ran and found a difference.
    Different = 1,
}
