//! The whole conformance suite, as one test for each family of ops.

tensorjack_conformance::conformance_tests!(minimal_backend::device());
