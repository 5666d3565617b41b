//! The CPU backend of tensorjack
