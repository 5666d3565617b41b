//! The conformance suite for tensorjack backends
