//! Weights, layers, models and optimizers on tensorjack
