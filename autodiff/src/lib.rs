//! Gradients for every tensorjack backend
