//! Where each kind of utility statement runs.
