//! Hierarchical memory contexts.
