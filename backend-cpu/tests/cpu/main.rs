//! The CPU backend through its public API, and those promises of the interface that take a working
//! backend to show.

mod candle;
mod custom;
mod handle;
mod interception;
mod products;
mod views;

tensorjack_conformance::conformance_tests!(tensorjack_cpu::device());
