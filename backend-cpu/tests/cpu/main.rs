//! The CPU backend through its public API.

mod candle;
mod custom;
mod products;

tensorjack_conformance::conformance_tests!(tensorjack_cpu::device());
